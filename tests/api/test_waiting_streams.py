from contextlib import ExitStack

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
# A route, its body, and what its opening event holds.
STREAMS = [
    ("/v1/chat/completions", CHAT, b'"role":"assistant"'),
    ("/v1/chat/completions", CHAT | {"guided_regex": "a+"}, b'"role":"assistant"'),
    ("/v1/responses", {"input": "a", "max_output_tokens": 2}, b"event: response.created"),
    ("/v1/messages", CHAT, b"event: message_start"),
    ("/v1/completions", {"prompt": "a", "max_tokens": 2}, b": keep-alive"),
]


def test_a_stream_opens_and_has_comments_before_its_first_token(tiny):
    (worker,) = tiny.children("worker")
    with ExitStack() as replies:
        worker.suspend()
        try:
            streams = [
                replies.enter_context(tiny.post(path, body | {"stream": True}, stream=True)).iter_lines(chunk_size=None)
                for path, body, _ in STREAMS
            ]
            for lines, (_, _, opening) in zip(streams, STREAMS, strict=True):
                first = next(lines)
                assert opening in first
                assert first == b": keep-alive" or b": keep-alive" in lines
        finally:
            worker.resume()
        for lines, (_, _, opening) in zip(streams, STREAMS, strict=True):
            events = [line for line in lines if line and not line.startswith(b":")]
            assert events[-1] == b"data: [DONE]" or events[-2] in (
                b"event: message_stop",
                b"event: response.incomplete",
                b"event: response.completed",
            )
            assert not any(opening in line for line in events)
