"""LangChain's ChatOpenAI, given nothing but the URL."""

from typing import Literal

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.reciter import QUESTION, save_reciter
from tests.support.servers import SMOL, Server


@tool
def sky(city: Literal["oslo", "bergen"]) -> str:
    """Look up the weather in a city."""
    return {"oslo": "wet", "bergen": "wetter"}[city]


@tool
def now() -> str:
    """Look up the time."""
    return "nine"


class Capital(BaseModel):
    """The capital of a country."""

    city: Literal["Berlin", "Paris", "Rome"]
    is_in_europe: bool


def chat_with(server, model=SMOL):
    return ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="unused", model=model, temperature=0, max_tokens=100, max_retries=0
    )


def streamed(chat, messages, **options):
    first, *others = chat.stream(messages, **options)
    assert len(others) > 2
    return sum(others, first)


def whole(chat, messages):
    return chat.invoke(messages)


def calls_of(message):
    assert not message.invalid_tool_calls
    return [(call["name"], call["args"]) for call in message.tool_calls]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """SmolLM2-135M calls a tool only when it is forced to, and this model does so by itself."""
    folder = save_reciter(tmp_path_factory.mktemp("reciter"))
    with Server("serve", folder, "--served-model-name", "reciter", "--cpu-threads", 1) as server:
        yield chat_with(server, "reciter")


def test_a_stream_joins_to_the_whole_answer(smol):
    chat, question = chat_with(smol), "What is the capital of France?"
    answer, joined = chat.invoke(question), streamed(chat, question, stream_usage=True)
    assert "Paris" in answer.content
    assert joined.content == answer.content
    assert joined.response_metadata["finish_reason"] == answer.response_metadata["finish_reason"]
    assert joined.usage_metadata["total_tokens"] == answer.usage_metadata["total_tokens"]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_round_trip_of_calls_that_the_model_chooses(reciter, ask):
    chat = reciter.bind_tools([sky, now])
    calling = ask(chat, QUESTION)
    assert calls_of(calling) == [("sky", {"city": "oslo"}), ("now", {})]
    assert calling.response_metadata["finish_reason"] == "tool_calls"
    results = [each.invoke(call) for each, call in zip((sky, now), calling.tool_calls, strict=True)]
    answer = ask(chat, [*QUESTION, calling, *results])
    assert (answer.content, calls_of(answer)) == ("it rains", [])


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("choice", ["sky", "any"])
def test_a_round_trip_of_a_forced_call(smol, choice, ask):
    chat, question = chat_with(smol), HumanMessage("What is the weather in oslo?")
    calling = ask(chat.bind_tools([sky], tool_choice=choice, parallel_tool_calls=False), [question])
    assert calls_of(calling) == [("sky", {"city": "oslo"})]
    answer = ask(chat.bind_tools([sky], tool_choice="none"), [question, calling, sky.invoke(calling.tool_calls[0])])
    assert answer.content
    assert calls_of(answer) == []


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(smol, method):
    chat = chat_with(smol).with_structured_output(Capital, method=method)
    question = "What is the capital of France, and is it in Europe? Answer in JSON."
    answer = chat.invoke(question)
    assert isinstance(answer, Capital)
    assert answer.city == "Paris"
    assert list(chat.stream(question))[-1] == answer


def test_json_mode(smol):
    chat = chat_with(smol).with_structured_output(method="json_mode")
    answer = chat.invoke('What is the capital of France? Answer in JSON, with the one key "city".')
    assert isinstance(answer, dict)
    assert "Paris" in answer.values()
