"""Common client libraries, each in its default mode, against real weights."""

import subprocess
from pathlib import Path
from typing import Annotated, Literal

import instructor
import openai
import pytest
from conftest import API_KEY
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
GREEDY_PARAMS = {"model": "local", "temperature": 0}


class Answer(BaseModel):
    kind: Literal["answer"] = "answer"
    capital: Literal["Tokyo", "Paris", "Rome"]


class Refusal(BaseModel):
    kind: Literal["refusal"] = "refusal"
    is_final: bool


class Reasoned(BaseModel):
    """The tag has a default, and the field that comes last sorts first."""

    thought: str = Field(max_length=40)
    step: Annotated[Answer | Refusal, Field(discriminator="kind")]
    certainty: int = Field(ge=1, le=5)


@pytest.fixture
def client(real_model_url):
    return openai.OpenAI(base_url=f"{real_model_url}/v1", api_key=API_KEY, max_retries=0)


def test_chat_parse_and_stream_return_same_output(client):
    parsed = client.chat.completions.parse(**GREEDY_PARAMS, messages=MESSAGES, response_format=Answer)
    assert parsed.choices[0].message.parsed.capital == "Paris"
    usage = {"include_usage": True}
    with client.chat.completions.stream(
        **GREEDY_PARAMS, messages=MESSAGES, response_format=Answer, stream_options=usage
    ) as stream:
        deltas = "".join(event.delta for event in stream if event.type == "content.delta")
        final = stream.get_final_completion()
    assert deltas == final.choices[0].message.content == parsed.choices[0].message.content
    assert final.usage.total_tokens == parsed.usage.total_tokens
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            **GREEDY_PARAMS, messages=MESSAGES, response_format=Answer, max_tokens=2
        )


def test_chat_tool_call_round_trips(client):
    tools = [openai.pydantic_function_tool(Answer)]
    request = GREEDY_PARAMS | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    message = client.chat.completions.parse(**request, messages=MESSAGES).choices[0].message
    with client.chat.completions.stream(**request, messages=MESSAGES) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = message.tool_calls
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
    assert isinstance(call.function.parsed_arguments, Answer)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Correct."}
    for echoed in [message, message.model_dump()]:
        final_result = client.chat.completions.parse(
            **GREEDY_PARAMS,
            messages=[*MESSAGES, echoed, result],
            tools=tools,
            tool_choice="none",
            response_format=Answer,
        )
        assert isinstance(final_result.choices[0].message.parsed, Answer)


def test_responses_api_parses_streams_and_calls_tools(client):
    parsed = client.responses.parse(**GREEDY_PARAMS, input=QUESTION, text_format=Answer)
    assert parsed.output_parsed.capital == "Paris"
    with client.responses.stream(**GREEDY_PARAMS, input=QUESTION, text_format=Answer) as stream:
        deltas = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert deltas == parsed.output_text

    choice = {
        "tools": [openai.pydantic_function_tool(Answer)],
        "tool_choice": {"type": "function", "name": "Answer"},
    }
    with client.responses.stream(**GREEDY_PARAMS, input=MESSAGES, **choice) as stream:
        [call] = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Answer)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Correct."}
    final_result = client.responses.parse(
        **GREEDY_PARAMS, input=[*MESSAGES, call, result], text_format=Answer
    )
    assert isinstance(final_result.output_parsed, Answer)


def test_responses_pass_strict_client_validation(real_model_url):
    strict_client = openai.OpenAI(
        base_url=f"{real_model_url}/v1", api_key=API_KEY, _strict_response_validation=True
    )
    tool = openai.pydantic_function_tool(Answer)
    chat = GREEDY_PARAMS | {
        "messages": MESSAGES,
        "tools": [tool],
        "tool_choice": "required",
        "max_tokens": 40,
    }
    responses_tool = {"type": "function", **tool["function"]}
    for create, request in [
        (strict_client.chat.completions.create, chat | {"logprobs": True}),
        (
            strict_client.responses.create,
            GREEDY_PARAMS | {"input": QUESTION, "top_logprobs": 1, "max_output_tokens": 4},
        ),
        (
            strict_client.responses.create,
            GREEDY_PARAMS
            | {
                "input": QUESTION,
                "tools": [responses_tool],
                "tool_choice": "required",
                "max_output_tokens": 40,
            },
        ),
    ]:
        assert create(**request).usage.total_tokens > 0
        assert len(list(create(**request, stream=True))) > 2
    assert [model.id for model in strict_client.models.list()] == ["local"]


def test_error_statuses_raise_matching_exceptions(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError) as error_info:
        client.responses.create(**GREEDY_PARAMS, input=QUESTION, previous_response_id="resp_1", stream=True)
    assert error_info.value.param == "previous_response_id"


def test_instructor_output_keeps_declared_field_order(client):
    _, completion = instructor.from_openai(client).chat.completions.create_with_completion(
        **GREEDY_PARAMS, messages=MESSAGES, response_model=Reasoned, max_retries=0
    )
    arguments = completion.choices[0].message.tool_calls[0].function.arguments
    assert arguments.index('"thought"') < arguments.index('"step"') < arguments.index('"certainty"')


@pytest.mark.parametrize("method", [{}, {"method": "function_calling"}])
def test_langchain_parses_structured_output(real_model_url, method):
    model = ChatOpenAI(**GREEDY_PARAMS, base_url=f"{real_model_url}/v1", api_key=API_KEY, max_retries=0)
    assert isinstance(model.with_structured_output(Reasoned, **method).invoke(QUESTION), Reasoned)
    *_, final_result = model.with_structured_output(Answer, **method).stream(QUESTION)
    assert isinstance(final_result, Answer)


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("output", [Reasoned, NativeOutput(Reasoned)])
def test_pydantic_ai_parses_structured_output(real_model_url, api, output):
    model = api("local", provider=OpenAIProvider(base_url=f"{real_model_url}/v1", api_key=API_KEY))
    result = Agent(model, output_type=output, retries=0).run_sync(QUESTION, model_settings={"temperature": 0})
    assert isinstance(result.output, Reasoned)


def test_node_client_parses_structured_output(real_model_url):
    subprocess.run(
        ["node", Path(__file__).with_name("openai.mjs"), f"{real_model_url}/v1", API_KEY], check=True
    )
