"""`/v1/responses` and `/v1/messages` beside chat completions. `make clients` has the agent frameworks."""

import json

import pydantic
import pytest
import requests
from openai.types.responses import Response, ResponseStreamEvent

from octavo_api.dialects.anthropic.reader import CountBody
from tests.support.dialects import typed_events
from tests.support.reciter import CITY, QUESTION, TOOLS

KEY = {"authorization": "Bearer unused"}
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
RESPONSE = {"input": "oslo", "tools": FUNCTIONS, "temperature": 0, "max_output_tokens": 200}
MESSAGE = {"messages": QUESTION, "temperature": 0, "max_tokens": 200}
MESSAGE |= {"tools": [{"name": "sky", "input_schema": CITY}, {"name": "now"}]}
CALLING = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}


def post(server, path, body):
    reply = server.post(path, body, headers=KEY)
    assert reply.status_code == 200, reply.text
    return reply.json()


def stream(server, path, body):
    return list(typed_events(server.post(path, body | {"stream": True}, headers=KEY, stream=True)))


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


def test_a_response_makes_a_whole_round_trip(reciter):
    first = post(reciter, "/v1/responses", RESPONSE)
    thought, *calls = Response.model_validate(first).output
    assert (thought.content[0].text, first["status"]) == ("look", "completed")
    assert [(call.name, call.arguments) for call in calls] == [("sky", '{"city": "oslo"}'), ("now", "{}")]
    assert first["usage"]["output_tokens_details"] == {"reasoning_tokens": 6}
    outputs = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ("wet", [{"type": "input_text", "text": "nine"}]), strict=True)
    ]
    second = post(reciter, "/v1/responses", RESPONSE | {"input": [*QUESTION, *first["output"], *outputs]})
    assert Response.model_validate(second).output_text == "it rains"


def test_a_responses_events_are_typed_numbered_and_build_the_same_items(reciter):
    events = stream(reciter, "/v1/responses", RESPONSE)
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    assert without_ids(items) == without_ids(post(reciter, "/v1/responses", RESPONSE)["output"])
    deltas = [event["delta"] for event in events if event.get("item_id") == items[1]["id"] and "delta" in event]
    assert "".join(deltas) == items[1]["arguments"]


def test_a_response_that_is_cut_off_says_so(reciter):
    found = post(reciter, "/v1/responses", RESPONSE | {"max_output_tokens": 45})
    assert (found["status"], found["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert found["output"][-1]["status"] == "incomplete"


def test_a_custom_tool_in_a_namespace_gets_plain_text(smol):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /./"},
    }
    body = {
        "input": "Patch it with one word.",
        "tools": [{"type": "namespace", "name": "files", "description": "", "tools": [patch]}],
    }
    body |= {"tool_choice": {"type": "custom", "name": "patch", "namespace": "files"}, "temperature": 0, "store": True}
    events = stream(smol, "/v1/responses", body | {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"})
    (call,) = events[-1]["response"]["output"]
    assert (call["type"], call["namespace"], call["name"], call["status"]) == (
        "custom_tool_call",
        "files",
        "patch",
        "completed",
    )
    assert [event["delta"] for event in events if "delta" in event] == [call["input"]]
    output = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "done"}
    assert post(smol, "/v1/responses", body | {"input": [*QUESTION, call, output], "max_output_tokens": 1})["usage"]


def test_a_message_makes_a_whole_round_trip(reciter):
    first = post(reciter, "/v1/messages", MESSAGE)
    thought, *calls = first["content"]
    assert (thought["thinking"], first["stop_reason"]) == ("look", "tool_use")
    assert [(call["name"], call["input"]) for call in calls] == [("sky", {"city": "oslo"}), ("now", {})]
    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "content": text, "cache_control": {"type": "ephemeral"}}
        for call, text in zip(calls, ("wet", [{"type": "text", "text": "nine"}]), strict=True)
    ]
    turns = [*QUESTION, {"role": "assistant", "content": first["content"]}, {"role": "user", "content": results}]
    second = post(reciter, "/v1/messages", MESSAGE | {"messages": turns})
    assert (second["content"], second["stop_reason"]) == ([{"type": "text", "text": "it rains"}], "end_turn")
    stopped = post(reciter, "/v1/messages", MESSAGE | {"messages": turns, "stop_sequences": ["rai"]})
    assert (stopped["content"][0]["text"], stopped["stop_reason"], stopped["stop_sequence"]) == (
        "it ",
        "stop_sequence",
        "rai",
    )


def test_an_omitted_thought_comes_back_by_its_signature(reciter):
    body = MESSAGE | {"thinking": {"type": "adaptive", "display": "omitted"}}
    thought = post(reciter, "/v1/messages", body)["content"][0]
    assert thought["thinking"] == ""
    events = stream(reciter, "/v1/messages", body)
    deltas = [event["delta"] for event in events if "delta" in event and event.get("index") == 0]
    assert deltas == [{"type": "signature_delta", "signature": thought["signature"]}]
    chat = CountBody(messages=[*QUESTION, {"role": "assistant", "content": [thought]}, *QUESTION]).conversation()
    assert chat.messages[1]["content"] == [{"type": "thinking", "thinking": "look"}]


def test_a_messages_events_come_in_order(reciter):
    events = stream(reciter, "/v1/messages", MESSAGE)
    names = [event["type"] for event in events if event["type"] != "content_block_delta"]
    assert names == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]
    arguments = [event["delta"]["partial_json"] for event in events if "delta" in event and event.get("index") == 1]
    assert json.loads("".join(arguments)) == {"city": "oslo"}
    assert events[-2]["delta"]["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", MESSAGE | {"thinking": {"type": "enabled", "budget_tokens": 2}, "max_tokens": 8}),
        ("/v1/responses", RESPONSE | {"thinking_token_budget": 2, "max_output_tokens": 8}),
    ],
)
def test_a_thinking_budget_in_each_spelling(reciter, path, body):
    found = post(reciter, path, body)
    assert (found["content"][0]["thinking"] if "content" in found else found["output"][0]["content"][0]["text"]) == "lo"


def test_one_conversation_is_the_same_tokens_in_all_three_dialects(smol):
    """The cache shows it: each later one hits all the blocks that the first filled, and gives the same text."""
    system, question, words = "Be brief.", "Is it wet in Oslo today?", "I will look."
    function = {"name": "sky", "description": "The weather.", "parameters": CITY}
    call = {"name": "sky", "arguments": '{"city": "oslo"}'}
    chat = [
        {"role": "system", "content": system},
        {"role": "user", "content": question},
        {"role": "assistant", "content": words, "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "wet"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": question}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": words}]},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "wet"},
    ]
    use = {"type": "tool_use", "id": "c", "name": "sky", "input": {"city": "oslo"}}
    turns = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": words}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "wet"}]},
    ]
    billed = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=8f3a;", system)]
    message = {
        "system": billed,
        "messages": turns,
        "tools": [{"name": "sky", "description": "The weather.", "input_schema": CITY}],
    }
    greedy = {"temperature": 0, "max_tokens": 12, "max_output_tokens": 12}

    first = post(smol, "/v1/chat/completions", greedy | {"messages": chat, "tools": [{"function": function}]})
    length = first["usage"]["prompt_tokens"]
    cached = (length - 1) // 16 * 16
    text = first["choices"][0]["message"]["content"]
    second = post(
        smol,
        "/v1/responses",
        greedy | {"instructions": system, "input": items, "tools": [{"type": "function", **function}]},
    )
    assert (second["usage"]["input_tokens"], second["usage"]["input_tokens_details"]["cached_tokens"]) == (
        length,
        cached,
    )
    third = post(smol, "/v1/messages", greedy | message)
    assert (third["usage"]["input_tokens"], third["usage"]["cache_read_input_tokens"]) == (length - cached, cached)
    assert second["output"][0]["content"][0]["text"] == third["content"][0]["text"] == text
    assert post(smol, "/v1/messages/count_tokens", message) == {"input_tokens": length}


@pytest.mark.parametrize(
    ("changes", "param", "words"),
    [
        ({"previous_response_id": "r"}, "previous_response_id", "send the whole conversation"),
        ({"background": True}, "background", "set stream"),
        ({"tools": [{"type": "web_search"}]}, "tools", "send a function"),
        ({"tools": [{"type": "function", "name": "f", "parameters": 5}]}, "tools", "dictionary"),
        ({"input": [{"type": "item_reference", "id": "i"}]}, "input", "send the whole conversation"),
        ({"input": [{"type": "function_call"}]}, "input", "item 0"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
            "input",
            "only text",
        ),
        ({"input": []}, "input", "at least one"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"n": 2}, "n", "/v1/chat/completions"),
        ({"moderation": {"model": "m"}}, "moderation", "does not support"),
        ({"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, "media_io_kwargs", "no options"),
        ({"tool_choice": {"type": "function", "name": "g"}}, "tool_choice", "not among the tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "nope"}}}, "tools": []}, "text.format", "nope"),
        ({"input": "a" * 9000, "tools": []}, "input", "maximum context length"),
    ],
)
def test_a_bad_response_names_its_field(tiny, changes, param, words):
    reply = tiny.post("/v1/responses", RESPONSE | changes)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages: "),
        ({"messages": [{"role": "user", "content": [{"type": "container_upload"}]}]}, "messages: a user turn takes"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages: a document needs a source"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "prompt is too long"),
        ({"system": "Be brief.", "messages": []}, "messages: List should have at least 1"),
        ({"system": [{"type": "image"}]}, "system: "),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools: Octavo hosts no tools"),
        ({"tool_choice": {"type": "all"}}, "tool_choice: Input should be 'auto', 'any'"),
        ({"messages": [*QUESTION, {"role": "user", "content": []}]}, "messages: the last turn is empty"),
        ({"messages": [*QUESTION, CALLING]}, "messages: the last turn has a tool_use"),
        ({"tools": [{"input_schema": {}}]}, "tools: the name of a tool"),
        ({"thinking_token_budget": -5}, "thinking_token_budget: "),
        ({"stop_sequences": [5]}, "stop_sequences: "),
        ({"chat_template": "{{ messages }}"}, "chat_template: Octavo does not support"),
        ({"add_generation_prompt": False}, "add_generation_prompt: this route does not have it"),
    ],
)
def test_a_bad_message_gets_anthropics_shape(tiny, changes, words):
    reply = tiny.post("/v1/messages", MESSAGE | changes)
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert reply.json()["error"]["message"].startswith(words)


def test_a_budget_and_a_large_max_tokens_suit_any_model_and_a_last_turn_is_continued(tiny):
    body = {"messages": [*QUESTION, {"role": "assistant", "content": "a" * 40}], "max_tokens": 32000}
    found = post(tiny, "/v1/messages", body | {"thinking": {"type": "enabled", "budget_tokens": 9}, "ignore_eos": True})
    assert (found["stop_reason"], sum(found["usage"].values())) == ("model_context_window_exceeded", 128)


@pytest.mark.parametrize(
    "constraint",
    [{"guided_regex": "7"}, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}}],
)
def test_a_chats_constraint_holds_in_the_other_dialects(tiny, constraint):
    response = post(tiny, "/v1/responses", {"input": "a", "max_tokens": 9, "n": 1} | constraint)
    message = post(tiny, "/v1/messages", {"messages": QUESTION, "max_tokens": 9} | constraint)
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == "7"


def test_a_result_that_is_an_error_says_so(smol):
    def count(**fields):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", **fields}]}
        return post(smol, "/v1/messages/count_tokens", {"messages": [*QUESTION, CALLING, result]})

    assert count(is_error=True) == count(content="The tool failed.") != count()


def test_x_api_key_is_a_key(reciter):
    def answer(key):
        return reciter.post("/v1/messages/count_tokens", MESSAGE, headers={"x-api-key": key})

    assert answer("unused").ok
    assert (answer("wrong").status_code, answer("wrong").json()["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/responses/resp_1", "store nothing"),
        ("/v1/audio/speech", "only text"),
        ("/v1/messages/batches", "run-batch"),
    ],
)
def test_a_route_that_we_lack_says_so(tiny, path, words):
    reply = requests.get(tiny.url + path, timeout=30)
    assert reply.status_code == 404
    assert "Octavo does not have the route" in reply.json()["error"]["message"]
    assert words in reply.json()["error"]["message"]
