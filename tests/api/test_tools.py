"""Tools and reasoning, through the official client."""

import json

import jsonschema
import openai
import pytest
import requests
from pydantic import BaseModel

from octavo_api.settings import TextSettings
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles
from tests.support.reciter import CITY, QUESTION, TOOLS

ASK = {"model": "", "messages": QUESTION, "tools": TOOLS, "temperature": 0, "max_tokens": 200}


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def test_a_whole_round_trip(reciter):
    (choice,) = reciter.client.chat.completions.create(**ASK).choices
    message = choice.message
    assert (message.reasoning, message.content, choice.finish_reason) == ("look", None, "tool_calls")
    assert calls_of(message) == [("sky", '{"city": "oslo"}'), ("now", "{}")]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ("wet", "nine"), strict=True)
    ]
    (answer,) = reciter.client.chat.completions.create(**ASK | {"messages": [*QUESTION, message, *results]}).choices
    assert (answer.message.content, answer.message.tool_calls, answer.finish_reason) == ("it rains", None, "stop")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "lo"), (4, "look"), (100, "look"), (-1, "look")])
def test_a_thinking_budget_ends_the_thought(reciter, budget, thought, tool_choice):
    ask = ASK | {"max_tokens": 10, "tool_choice": tool_choice, "extra_body": {"thinking_token_budget": budget}}
    (choice,) = reciter.client.chat.completions.create(**ask).choices
    assert (choice.message.model_extra.get("reasoning") or "") == thought


@pytest.mark.parametrize(
    ("changes", "content"),
    [({"max_tokens": 3}, "lo"), ({"max_tokens": 8}, "look"), ({}, ""), ({"tool_choice": "none"}, '{"name": "sky"')],
    ids=["cut off", "blank", "calls", "text"],
)
def test_force_nonempty_content_repeats_reasoning_that_nothing_follows(reciter, changes, content):
    ask = ASK | changes | {"extra_body": {"chat_template_kwargs": {"force_nonempty_content": True}}}
    whole = reciter.client.chat.completions.create(**ask).choices[0].message.content or ""
    chunks = reciter.client.chat.completions.create(**ask, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert whole.partition(",")[0] == content
    assert "look" not in whole.removeprefix(content)


def test_a_thinking_budget_counts_from_a_tag_in_a_plain_prompt(reciter):
    ask = {"model": "", "prompt": "sky now user:oslo</s>ai:<think>", "temperature": 0, "max_tokens": 2}
    (choice,) = reciter.client.completions.create(**ask, extra_body={"thinking_token_budget": 1}).choices
    assert choice.text == "l</think>"


def test_streamed_calls_join_to_the_same(reciter):
    chunks = list(reciter.client.chat.completions.create(**ASK, stream=True))
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.function.name for call in calls if call.id] == ["sky", "now"]
    arguments = ["".join(call.function.arguments for call in calls if call.index == index) for index in (0, 1)]
    assert (arguments, chunks[-1].choices[0].finish_reason) == (['{"city": "oslo"}', "{}"], "tool_calls")


def test_stop_strings_apply_to_the_answer_and_thinking_is_counted(reciter):
    found = reciter.client.chat.completions.create(**ASK, stop=["ook", "now"])
    assert (found.choices[0].message.reasoning, found.choices[0].stop_reason) == ("look", "now")
    assert found.usage.completion_tokens_details.reasoning_tokens == 6


def test_under_auto_a_response_format_leaves_calls_possible(reciter):
    ask = ASK | {"response_format": {"type": "json_object"}, "parallel_tool_calls": False}
    assert calls_of(reciter.client.chat.completions.create(**ask).choices[0].message) == [("sky", '{"city": "oslo"}')]


def test_under_auto_a_strict_tool_is_held_to_its_schema(reciter):
    schema = CITY | {"properties": {"city": {"const": "bergen"}}}
    tools = [{"type": "function", "function": {"name": "sky", "parameters": schema, "strict": True}}, TOOLS[1]]
    message = reciter.client.chat.completions.create(**ASK | {"tools": tools}).choices[0].message
    assert (message.reasoning, json.loads(calls_of(message)[0][1])) == ("look", {"city": "bergen"})


def test_with_tool_choice_none_a_control_token_is_not_content(reciter):
    assert (
        "<tool_call>"
        not in reciter.client.chat.completions.create(**ASK, tool_choice="none").choices[0].message.content
    )


def test_a_format_that_cannot_be_learnt_is_warned_of(tiny_llama, caplog):
    source = "{{ tools|length if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = Tokenizer(ModelFiles.open(tiny_llama))
    assert ChatTemplate(tokenizer, TextSettings(model="m", chat_template=source)).capabilities.tool_format is None
    assert "tool_choice auto is refused" in caplog.text
    assert ChatTemplate(
        tokenizer, TextSettings(model="m", chat_template=source, tool_call_parser="pythonic")
    ).capabilities.tool_format


def test_tool_choice_none_and_no_parallel_calls(reciter):
    create = reciter.client.chat.completions.create
    assert create(**ASK, tool_choice="none").choices[0].message.tool_calls is None
    assert len(create(**ASK, parallel_tool_calls=False).choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("stop", ['"arguments"', "oslo"])
def test_a_call_that_is_cut_off_does_not_pass_for_whole(reciter, stop):
    (choice,) = reciter.client.chat.completions.create(**ASK, stop=stop).choices
    assert choice.finish_reason == "stop"
    assert calls_of(choice.message) != [("sky", "{}")]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("tools and m.tool_calls|length > 1", "user assistant tool assistant tool "),
        ("(m.role == 'user') != (loop.index0 is even)", "user assistant user "),
        ("tools and m.role == 'tool' and m.tool_call_id|length != 9 and '[TOOL_CALLS]'", "user assistant tool tool "),
    ],
    ids=["one call a message", "alternating roles", "ids of nine characters"],
)
def test_strict_templates_take_a_round_trip(tiny_llama, rule, expected):
    source = "{% for m in messages %}{{ raise_exception('no') if " + rule + " }}{{ m.role }} {% endfor %}"
    template = ChatTemplate(Tokenizer(ModelFiles.open(tiny_llama)), TextSettings(model="m", chat_template=source))
    calls = [{"id": f"call_{n}", "function": {"name": "now"}} for n in range(2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "a"} for call in calls]
    assert (
        template.render([*QUESTION, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS).text == expected
    )


def test_a_schema_that_cannot_be_enforced_names_its_strict_tool(tiny):
    function = {"name": "odd", "parameters": {"propertyNames": {"pattern": "a"}}, "strict": True}
    body = {"messages": QUESTION, "tools": [TOOLS[1], {"function": function}], "tool_choice": "required"}
    assert "in odd, " in tiny.post("/v1/chat/completions", body).json()["error"]["message"]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_grammar_applies_after_the_reasoning(reciter, thinking):
    extra = {"structured_outputs": {"json": CITY}, "chat_template_kwargs": {"enable_thinking": thinking}}
    (choice,) = reciter.client.chat.completions.create(**ASK, extra_body=extra).choices
    assert (getattr(choice.message, "reasoning", None), choice.finish_reason) == ("look" if thinking else None, "stop")
    jsonschema.validate(json.loads(choice.message.content), CITY)


class Place(BaseModel):
    coastal: bool


class Weather(BaseModel):
    """Look up the weather."""

    place: Place
    metric: bool


def test_required_and_named_calls_work_on_a_model_that_knows_no_tools(smol):
    ask = ASK | {"tools": [*TOOLS, openai.pydantic_function_tool(Weather)], "temperature": 1, "seed": 1}
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in ask["tools"]}
    for choice in smol.client.chat.completions.create(**ask, tool_choice="required", n=3).choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        for name, arguments in calls_of(choice.message):
            jsonschema.validate(json.loads(arguments), schemas[name])
    named = {"tools": ask["tools"][2:], "tool_choice": {"type": "function", "function": {"name": "Weather"}}}
    with smol.client.chat.completions.stream(**ask | named) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    assert len(deltas) > 2


def test_a_template_without_tools_is_told_of_them_in_words(smol):
    call = {"id": "1", "type": "function", "function": {"name": "sky", "arguments": '{"city": "oslo"}'}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "wet"}]
    tokens = smol.post("/tokenize", {"messages": messages, "tools": TOOLS}).json()["tokens"]
    prompt = smol.post("/detokenize", {"tokens": tokens}).json()["prompt"]
    assert all(part in prompt for part in ('{"name": "now"}', '"arguments": {"city": "oslo"}}</tool_call>', "wet"))


def test_cors_is_by_flag_and_needs_no_key(reciter, tiny):
    def allowed(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return requests.options(f"{server.url}/v1/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(reciter, "https://app.test") == "https://app.test"
    assert allowed(reciter, "https://other.test") is allowed(tiny, "https://app.test") is None


def test_the_openapi_page_tells_the_truth(reciter):
    key = {"authorization": "Bearer unused"}
    spec = requests.get(f"{reciter.url}/openapi.json", headers=key).json()
    everything = {"return_token_ids": True, "prompt_logprobs": 1, "stop": None}
    for path, body in [
        ("/v1/chat/completions", ASK | everything | {"logprobs": True, "top_logprobs": 2}),
        ("/v1/completions", everything | {"prompt": "a", "echo": True, "logprobs": 1}),
        ("/v1/completions", {"prompt": []}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
    ]:
        operation, reply = spec["paths"][path]["post"], reciter.post(path, body, headers=key)
        described = operation["responses"]["200" if reply.ok else "4XX"], operation["requestBody"]
        for value, part in zip((reply.json(), body), described, strict=True):
            jsonschema.validate(
                value, part["content"]["application/json"]["schema"] | {"components": spec["components"]}
            )
        assert operation["security"]
