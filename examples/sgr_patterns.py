"""The three patterns of Schema-Guided Reasoning, with Pydantic and the openai package."""

import argparse
import json
import os
from typing import Annotated, Literal, TypeVar

from openai import OpenAI
from pydantic import BaseModel, Field

# Without a length limit, a small model can repeat itself until it reaches `max_tokens`.
Sentence = Annotated[str, Field(max_length=200)]


# Cascade: fields are generated in order, so each step builds on those above it.
class ReviewVerdict(BaseModel):
    summary: Sentence
    sentiment: Literal["positive", "neutral", "negative"]
    stars: int = Field(ge=1, le=5, description="1 is the worst and 5 the best")


# Routing: the model commits to one branch of a union, and fills in that branch's fields.
class TrackOrder(BaseModel):
    tool: Literal["track_order"]
    order_id: str = Field(pattern=r"^[A-Z]-[0-9]{4}$")


class ResetPassword(BaseModel):
    tool: Literal["reset_password"]
    username: str = Field(max_length=32)


class SupportStep(BaseModel):
    summary: Sentence
    action: TrackOrder | ResetPassword = Field(discriminator="tool")


# Cycle: a list with bounds makes the model repeat a step, and then stop.
class Risk(BaseModel):
    problem: Sentence
    severity: Literal["low", "medium", "high"]


class RiskReport(BaseModel):
    risks: list[Risk] = Field(min_length=2, max_length=4)


OutputT = TypeVar("OutputT", bound=BaseModel)


def request_structured_output(
    client: OpenAI, model: str, output_type: type[OutputT], task: str, text: str
) -> OutputT:
    # The server enforces the schema but does not show it to the model.
    system_prompt = (
        f"{task}\n\nReply with JSON that follows this schema:\n{json.dumps(output_type.model_json_schema())}"
    )
    # `parse` raises an error if the output is truncated or invalid.
    completion = client.chat.completions.parse(
        model=model,
        messages=[{"role": "system", "content": system_prompt}, {"role": "user", "content": text}],
        response_format=output_type,
        temperature=0,
        max_tokens=1024,
    )
    message = completion.choices[0].message
    if message.parsed is None:
        raise RuntimeError(f"the response has no parsed output (refusal: {message.refusal!r})")
    return message.parsed


EXAMPLES: dict[str, tuple[type[BaseModel], str, str]] = {
    "Cascade": (
        ReviewVerdict,
        "Rate this product review.",
        "The kettle leaked on the first day and support never answered. Do not buy it.",
    ),
    "Routing": (
        SupportStep,
        "Choose the tool that helps this customer.",
        "Where is my order B-2047? It should have arrived on Monday.",
    ),
    "Cycle": (
        RiskReport,
        "List the risks in this server room.",
        "The door has no lock, a pipe drips above the racks, and the last backup is a year old.",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--url",
        default=os.environ.get("SGR_SERVE_URL", "http://127.0.0.1:8000/v1"),
        help="the server's base URL, also read from SGR_SERVE_URL (default: %(default)s)",
    )
    # The client requires a key. Passing one keeps it from sending OPENAI_API_KEY to this server.
    client = OpenAI(base_url=parser.parse_args().url, api_key="unused")
    model = client.models.list().data[0].id
    for pattern, (output_type, task, text) in EXAMPLES.items():
        print(f"{pattern}: {request_structured_output(client, model, output_type, task, text)!r}")


if __name__ == "__main__":
    main()
