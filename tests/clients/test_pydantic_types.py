"""Pydantic validates every output generated for its schemas, even by a model with random weights."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import openai
import pytest
from conftest import API_KEY
from pydantic import UUID4, AnyUrl, BaseModel, EmailStr, Field, HttpUrl, create_model

CHOICE_COUNT = 64


class Tree(BaseModel):
    leaf: bool
    children: list["Tree"] = Field(max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


TYPES = [
    HttpUrl,
    AnyUrl,
    UUID4,
    EmailStr,
    date,
    datetime,
    time,
    timedelta,
    Decimal,
    list[Decimal | None],
    bool | Decimal | int,
    Annotated[Decimal, Field(ge=0, le=100)],
    Annotated[set[int], Field(min_length=2)],
    set[Literal["a", "b", "c"]],
    set[str],
    tuple[int, bool, date],
    dict[str, int],
    Annotated[int, Field(multiple_of=7)],
    Annotated[float, Field(multiple_of=0.25)],
    Annotated[float, Field(multiple_of=0.01, ge=0, le=1000)],
    Annotated[str, Field(pattern=r"^[A-Z]+-\d+$", min_length=4, max_length=6)],
    Tree,
    Annotated[Cat | Dog, Field(discriminator="kind")],
]


@pytest.mark.parametrize("annotation", TYPES, ids=str)
def test_outputs_pass_pydantic_validation(random_model_url, annotation):
    client = openai.OpenAI(base_url=f"{random_model_url}/v1", api_key=API_KEY)
    model = create_model("Output", value=annotation)
    # Without a logit bias, a random model would rarely end a string or reach the next part of an address.
    delimiters = [
        client.post(f"{random_model_url}/tokenize", body={"prompt": text}, cast_to=object)
        for text in '":@./}]'
    ]
    response = client.chat.completions.create(
        model="local",
        messages=[{"role": "user", "content": "Go"}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "r", "schema": model.model_json_schema()},
        },
        logit_bias={str(delimiter["tokens"][0]): 7 for delimiter in delimiters},
        extra_body={"structured_outputs": {"disable_any_whitespace": True}},
        max_tokens=200,
        n=CHOICE_COUNT,
        seed=1,
    )
    finished_texts = [choice.message.content for choice in response.choices if choice.finish_reason == "stop"]
    assert len(finished_texts) > CHOICE_COUNT // 4
    for text in finished_texts:
        model.model_validate_json(text)
