"""The HTTP API, through the official client where it can send the request."""

import math
import random
from itertools import accumulate

import pytest
import requests

from tests.support.servers import SMOL
from tests.support.shapes.basic import TOKENIZER_SIZE, VOCAB_SIZE

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = {"model": SMOL, "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 20}


def tokens_of(server, prompt="a", **fields):
    reply = server.complete(prompt, return_token_ids=True, **{"ignore_eos": True} | fields)
    return [choice["token_ids"] for choice in reply["choices"]]


def test_chat_streams_a_right_answer(smol):
    whole = smol.client.chat.completions.create(model=SMOL, messages=FRANCE, temperature=0)
    chunks = list(smol.client.chat.completions.create(model=SMOL, messages=FRANCE, temperature=0, stream=True))
    assert whole.choices[0].message.content == "The capital of France is Paris."
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert all(chunk.usage is None for chunk in chunks)


def test_usage_is_one_last_chunk_and_counts_cached_tokens(smol):
    request = COUNTING | {"prompt": random.Random(1).sample(range(1000, 9000), 40), "max_tokens": 3}
    first = smol.client.completions.create(**request).usage
    *chunks, last = smol.client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (40, 3, 43)
    assert [usage.prompt_tokens_details.cached_tokens for usage in (first, last.usage)] == [0, 32]
    assert (last.choices, {chunk.usage for chunk in chunks}) == ([], {None})
    salted = smol.client.completions.create(**request, extra_body={"cache_salt": "mine"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0


def test_continuous_usage_counts_the_tokens_sent_so_far(tiny):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"n": 3, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True, "stream_options": options}
    *chunks, last = filter(None, tiny.stream("a", **fields))
    sent = accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(sent)
    assert last["usage"]["completion_tokens"] == 12


@pytest.mark.parametrize(("include", "text"), [(False, " 4, "), (True, " 4, 5, 6")])
def test_no_part_of_a_stop_string_is_streamed(smol, include, text):
    request = COUNTING | {"stop": "5, 6", "extra_body": {"include_stop_str_in_output": include}}
    (whole,) = smol.client.completions.create(**request).choices
    assert (whole.text, whole.finish_reason, whole.stop_reason) == (text, "stop", "5, 6")
    assert "".join(c.choices[0].text for c in smol.client.completions.create(**request, stream=True)) == text


def test_stop_tokens_min_tokens_and_ignore_eos(smol):
    (five,) = smol.post("/tokenize", {"prompt": "5"}).json()["tokens"]
    (stopped,) = smol.complete(**COUNTING, stop_token_ids=[five])["choices"]
    assert (stopped["text"], stopped["finish_reason"], stopped["stop_reason"]) == (" 4, ", "stop", five)
    eager = {"logit_bias": {2: 100}, "max_tokens": 6}
    assert tokens_of(smol, **eager) == [[2] * 6]
    assert tokens_of(smol, **eager, ignore_eos=False) == [[2]]
    assert tokens_of(smol, **eager, ignore_eos=False, min_tokens=3)[0].index(2) == 3
    assert smol.complete(**COUNTING, stop=",", min_tokens=4)["choices"][0]["text"] == " 4, 5"


def test_chat_logprobs(smol):
    request = {"model": SMOL, "messages": FRANCE, "seed": 3, "max_completion_tokens": 9, "logprobs": True}
    (choice,) = smol.client.chat.completions.create(**request, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode().startswith(choice.message.content)
    for entry in entries:
        top = [other.logprob for other in entry.top_logprobs]
        assert (len(top), top) == (3, sorted(top, reverse=True))
        assert entry.logprob <= top[0]
        assert sum(map(math.exp, top)) <= 1 + 1e-6
    stream = smol.client.chat.completions.create(**request, top_logprobs=3, stream=True)
    assert [e for chunk in stream if chunk.choices[0].logprobs for e in chunk.choices[0].logprobs.content] == entries


def test_completion_logprobs_are_the_models_own(smol):
    plain = smol.client.completions.create(**COUNTING | {"max_tokens": 4}, logprobs=2).choices[0].logprobs
    assert (plain.tokens, plain.text_offset) == ([" ", "4", ",", " "], [0, 1, 2, 3])
    edited = smol.client.completions.create(**COUNTING | {"max_tokens": 1}, logprobs=2, logit_bias={"900": 100})
    (top,) = edited.choices[0].logprobs.top_logprobs
    assert len(top) == 3
    assert plain.top_logprobs[0].items() < top.items()


def test_seeds_and_choices(tiny):
    assert tokens_of(tiny, seed=0) == tokens_of(tiny, seed=0) != tokens_of(tiny, seed=9)
    assert tokens_of(tiny) != tokens_of(tiny)
    three = tokens_of(tiny, seed=0, n=3)
    assert three[:1] == tokens_of(tiny, seed=0)
    assert len(set(map(tuple, three))) == 3
    assert tokens_of(tiny, ["a", "b"], seed=0, n=3) == three + tokens_of(tiny, "b", seed=0, n=3)


def test_streamed_choices_join_to_the_unstreamed_ones(tiny):
    request = {
        "model": "alias",
        "prompt": [[1, 270], [1, 300]],
        "n": 4,
        "seed": 5,
        "max_tokens": 60,
        "stop": ["e", " a"],
    }
    texts = [""] * 8
    for chunk in tiny.client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in tiny.client.completions.create(**request).choices]


@pytest.mark.parametrize(
    "fields",
    [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-6}, {"temperature": 0, "top_k": 5_000_000_000}],
    ids=str,
)
def test_filters_reach_the_sampler(tiny, fields):
    assert tokens_of(tiny, **fields) == tokens_of(tiny, temperature=0)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_penalties_reach_the_sampler(tiny, penalty):
    (plain,), (penalized,) = (tokens_of(tiny, temperature=0, max_tokens=80, **f) for f in ({}, {penalty: 2}))
    assert len(set(penalized)) > len(set(plain))


def test_embedding_padding_is_never_sampled(tiny):
    (tokens,) = tokens_of(tiny, logit_bias={VOCAB_SIZE - 1: 100}, temperature=5, max_tokens=120)
    assert max(tokens) < TOKENIZER_SIZE


def test_a_sentencepiece_continuation_keeps_its_leading_space(tiny):
    space_t = tiny.post("/tokenize", {"prompt": "T"}).json()["tokens"][-1]
    assert tiny.complete("Monday,", logit_bias={space_t: 100}, max_tokens=2)["choices"][0]["text"] == " T T"


def test_chat_has_one_bos_joins_text_parts_and_reads_developer_as_system(tiny):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}]
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
    tokens = tiny.post("/v1/chat/completions", body).json()["prompt_token_ids"]
    assert tiny.post("/detokenize", {"tokens": tokens}).json() == {"prompt": "<s> system: a\nb\nassistant:"}
    counted = tiny.post("/tokenize", {"messages": messages}).json()
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (tokens, len(tokens), 128)


def test_models(tiny, smol):
    assert [(model.id, model.max_model_len) for model in tiny.client.models.list()] == [("tiny", 128), ("alias", 128)]
    assert smol.client.models.retrieve(SMOL).max_model_len == 2000


def test_a_stream_tells_proxies_not_to_buffer_and_ends_with_done(tiny):
    reply = tiny.post("/v1/completions", {"prompt": "a", "stream": True})
    assert reply.headers["x-accel-buffering"] == "no"
    assert reply.text.endswith("\n\ndata: [DONE]\n\n")


def test_the_openapi_page_lists_the_fields(tiny):
    schemas = requests.get(f"{tiny.url}/openapi.json").json()["components"]["schemas"]
    assert {"messages", "top_k"} <= schemas["ChatBody"]["properties"].keys()
