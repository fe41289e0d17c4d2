"""Requests that reach the end of the context, which is 128 tokens."""

import pytest

CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 32000}),
        ("/v1/chat/completions", CHAT | {"max_tokens": 32000}),
        ("/v1/chat/completions", CHAT | {"max_completion_tokens": 32000}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 32000}),
    ],
)
def test_an_output_is_capped_at_what_is_left(tiny, path, body):
    reply = tiny.post(path, body | {"ignore_eos": True})
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["total_tokens"] == 128


def test_an_output_that_can_never_fit_does_not_truncate_the_prompt(tiny):
    assert tiny.complete([5] * 100, max_tokens=32000, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 100


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": [5] * 128}),
        ("/v1/completions", {"prompt": "a" * 200_000}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 900}], "stream": True}),
        ("/v1/responses", {"input": "a" * 900}),
    ],
)
def test_an_overflow_has_openais_code(tiny, path, body):
    reply = tiny.post(path, body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_conversation_that_is_too_long_is_told_so(tiny):
    reply = tiny.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * 200}]})
    assert reply.json()["error"]["message"].startswith("messages: this model's maximum context length is 128 tokens")


def test_a_message_says_which_limit_ended_it(tiny):
    def reason(max_tokens):
        return tiny.post("/v1/messages", CHAT | {"max_tokens": max_tokens, "ignore_eos": True}).json()["stop_reason"]

    room = 128 - tiny.post("/v1/messages/count_tokens", CHAT).json()["input_tokens"]
    assert (reason(room), reason(room + 1)) == ("max_tokens", "model_context_window_exceeded")
