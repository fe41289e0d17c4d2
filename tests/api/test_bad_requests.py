from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support.shapes.basic import VOCAB_SIZE

HELLO = [{"role": "user", "content": "hello"}]

COMPLETIONS = [
    *(("prompt", value) for value in ([], [[]], None, 7, [1.5], [True], ["a", 1], [-1], [VOCAB_SIZE], [[2**70]])),
    *(("max_tokens", value) for value in (-1, "many", 1.5, 2**40)),
    *(("temperature", value) for value in (-1, "hot", 1e300, 10**400)),
    *(("logit_bias", value) for value in ({"x": 1}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"1": "a"}, [1])),
    *(("stop_token_ids", value) for value in ([-1], [VOCAB_SIZE], [1] * 2000)),
    *(("stop", value) for value in ("", [""], [1])),
    *(("n", value) for value in (0, 10**6)),
    *(("logprobs", value) for value in (-2, 21)),
    ("top_p", -0.1),
    ("top_p", 1.1),
    ("top_k", -2),
    ("top_k", 2**70),
    ("min_p", 2),
    ("seed", 2**64),
    ("min_tokens", 17),
    ("repetition_penalty", 0),
    ("frequency_penalty", 3),
    ("presence_penalty", -3),
    ("stream_options", {"include_usage": "maybe"}),
    *(("allowed_token_ids", value) for value in ([], [-1], [VOCAB_SIZE])),
    *(
        ("guided_json", value)
        for value in ({"properties": {"a": 7}}, "{", "[]", {"$ref": "#/no"}, {"enum": ["a" * 2**20]})
    ),
    *(("structured_outputs", value) for value in ({}, {"regex": "a", "choice": ["a"]}, {"regex": "("}, {"x": 1})),
    *(("guided_grammar", value) for value in ("start: missing", "root ::= (", "start: <|no_such_token|>", "{}")),
    *(("response_format", value) for value in ({"type": "xml"}, {"type": "json_schema"})),
    ("response_format", {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": 7}}}}),
    ("guided_choice", []),
    ("prompt_logprobs", 21),
    ("truncate_prompt_tokens", 0),
    ("truncation_side", "middle"),
    *(("bad_words", value) for value in ("a", [""], ["a"] * 1025, ["a" * 257], ["\U0001f99c" * 256] * 9)),
    *(("thinking_token_budget", value) for value in (-2, 5)),  # the model has no think tags
    ("cache_salt", "a" * 1025),
    ("best_of", 2),
    ("stop", ["a"] * 257),
    ("prompt", ["a"] * 16385),
    ("suffix", "x"),
    ("use_beam_search", True),
]
CHATS = [
    *(("messages", value) for value in ([], "hello", [{"content": "a"}], [{"role": "user"}], [7])),
    *(("messages", [{"role": "user", "content": value}]) for value in (7, [7], [{"type": "text"}], "a" * 200)),
    ("top_logprobs", 2),
    ("max_completion_tokens", 0),
    ("continue_final_message", True),
    ("chat_template_kwargs", {"tokenize": True}),
    ("echo", True),
    ("thinking_token_budget", 5),
    *(("tool_choice", value) for value in ("required", "any", {"function": {"name": "missing"}})),
    *(("tools", value) for value in ([{}], [{"type": "retrieval"}], [{"function": {"name": "f"}}] * 2049)),
    *(("messages", [{"role": "assistant", "tool_calls": value}]) for value in ("x", [{}], [{"function": 7}])),
]


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    code = "context_length_exceeded" if "maximum context length" in error["message"] else status
    assert (error.keys(), error["code"]) == ({"message", "type", "param", "code"}, code)
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "field", "value"),
    [("completions", *case) for case in COMPLETIONS] + [("chat/completions", *case) for case in CHATS],
    ids=lambda value: str(value)[:30],
)
def test_the_field_is_named(tiny, path, field, value, stream):
    error = error_of(tiny.post(f"/v1/{path}", {"prompt": "a", "messages": HELLO, "stream": stream, field: value}))
    assert error["param"] == field
    assert field in error["message"]


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
@pytest.mark.parametrize(("field", "shape"), [("temperature", "%s"), ("seed", "%s"), ("logit_bias", '{"1": %s}')])
def test_numbers_that_are_not_finite(tiny, number, field, shape):
    reply = requests.post(f"{tiny.url}/v1/completions", f'{{"prompt": "a", "{field}": {shape % number}}}')
    assert error_of(reply)["param"] == field


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', rb'{"prompt": "\ud800"}', b"[" * 9999]
)
def test_bodies_that_are_not_json_objects(tiny, body):
    assert "JSON" in error_of(requests.post(f"{tiny.url}/v1/completions", body))["message"]


def test_the_edge_of_the_context(tiny):
    assert tiny.complete([5] * 127)["usage"]["completion_tokens"] == 1
    for length in (128, 200):
        message = error_of(tiny.post("/v1/completions", {"prompt": [5] * length}))["message"]
        assert "128 tokens" in message
        assert f"{length} tokens" in message


def test_other_errors_have_the_same_shape(tiny, smol):
    assert error_of(tiny.post("/v1/completions", {"model": "other", "prompt": "a"}), 404)["param"] == "model"
    assert error_of(tiny.post("/v1/nothing", {}), 404)["type"] == "NotFoundError"
    assert error_of(requests.get(f"{tiny.url}/v1/completions"), 405)
    assert error_of(tiny.post("/detokenize", {"tokens": [-1]}))["param"] == "tokens"
    assert error_of(tiny.post("/tokenize", {}))["param"] == "prompt"
    assert error_of(smol.post("/v1/completions", {"prompt": ""}))["param"] == "prompt"
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    assert "an image, and only text" in error_of(tiny.post("/v1/chat/completions", {"messages": image}))["message"]


def test_bodies_as_real_clients_send_them(tiny):
    clean = tiny.complete("a", seed=1)["choices"]
    body = (
        b'\xef\xbb\xbf{"prompt": "a", "seed": 1, "request_id": "same", "stop": null, "max_tokens": null, "user": "x"}'
    )

    def send(content_type):
        return requests.post(f"{tiny.url}/v1/completions", body, headers={"content-type": content_type}).json()

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(send, ["text/plain", "application/x-www-form-urlencoded", None]))
    assert [reply["choices"] for reply in replies] == [clean] * 3


def test_bad_requests_harm_no_other(smol):
    request = {"prompt": "Once", "seed": 1, "max_tokens": 12}
    alone = smol.complete(**request)["choices"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(smol.complete, **request)
        while not running.done():
            error_of(smol.post("/v1/completions", {"prompt": [[5], [10**6]]}))
    assert running.result()["choices"] == alone
