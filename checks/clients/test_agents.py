"""Agent frameworks and SDKs, given nothing but the URL."""

import json
from typing import Literal

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.servers import GRANITE, Server

QUESTION = "What is the weather in Oslo right now?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": PARAMETERS}
TOOL = {"name": "get_weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}
WEATHER = "It is snowing, and 17 degrees below zero."


class Report(BaseModel):
    sky: Literal["sunny", "raining", "snowing"]


@pytest.fixture(scope="module")
def granite():
    with Server("serve", GRANITE, "--max-model-len", "4k", "--kv-cache-memory-bytes", "1G") as server:
        yield server


@pytest.fixture
def asked():
    return []


@pytest.fixture
def get_weather(asked):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return WEATHER

    return get_weather


def test_a_tool_loop_in_chat_completions(granite):
    ask = {"model": GRANITE, "tools": [{"type": "function", "function": FUNCTION}], "temperature": 0, "max_tokens": 80}
    messages = [{"role": "user", "content": QUESTION}]
    message = granite.client.chat.completions.create(messages=messages, **ask).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
    assert "17" in granite.client.chat.completions.create(messages=messages, **ask).choices[0].message.content


def test_a_tool_loop_with_the_responses_stream_helper(granite):
    ask = {"model": GRANITE, "tools": [{"type": "function", **FUNCTION}], "temperature": 0, "max_output_tokens": 80}
    with granite.client.responses.stream(input=QUESTION, **ask) as stream:
        (call,) = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}
    with granite.client.responses.stream(input=[{"role": "user", "content": QUESTION}, call, result], **ask) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_text == text
    assert "17" in text


def test_the_responses_parse_helper(granite):
    found = granite.client.responses.parse(
        model=GRANITE, input=f"{WEATHER} Report it.", text_format=Report, temperature=0
    )
    assert found.output_parsed == Report(sky="snowing")


def test_a_tool_loop_with_the_anthropic_sdk(granite):
    client = anthropic.Anthropic(base_url=granite.url, api_key="unused", max_retries=0)
    ask = {"model": GRANITE, "tools": [TOOL], "max_tokens": 80, "extra_body": {"temperature": 0}}
    messages = [{"role": "user", "content": QUESTION}]
    with client.messages.stream(messages=messages, **ask) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
    counted = client.messages.count_tokens(model=GRANITE, messages=messages, tools=[TOOL]).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert "17" in client.messages.create(messages=messages, **ask).content[0].text
    with pytest.raises(anthropic.NotFoundError, match="does not exist"):
        client.messages.create(messages=messages, **ask | {"model": "another"})


def test_openai_agents_run_a_tool_and_give_a_typed_output(granite, get_weather, asked):
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="unused", max_retries=0)
    agent = agents.Agent(
        name="forecaster",
        model=agents.OpenAIResponsesModel(GRANITE, client),
        model_settings=agents.ModelSettings(temperature=0),
        tools=[agents.function_tool(get_weather)],
        output_type=Report,
    )
    assert agents.Runner.run_sync(agent, QUESTION).final_output == Report(sky="snowing")
    assert set(asked) == {"Oslo"}


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_pydantic_ai_runs_a_tool(granite, get_weather, asked, dialect):
    if dialect == "responses":
        model = OpenAIResponsesModel(GRANITE, provider=OpenAIProvider(base_url=f"{granite.url}/v1", api_key="unused"))
    else:
        model = AnthropicModel(GRANITE, provider=AnthropicProvider(base_url=granite.url, api_key="unused"))
    settings = {"max_tokens": 80, "extra_body": {"temperature": 0}}
    agent = pydantic_ai.Agent(model, tools=[pydantic_ai.Tool(get_weather)], model_settings=settings)
    assert "17" in agent.run_sync(QUESTION).output
    assert asked == ["Oslo"]
