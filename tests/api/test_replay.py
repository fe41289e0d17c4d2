"""A reply's seed and fingerprint, and vLLM's route for token ids."""

import asyncio
import json
import shutil
import time

import pytest
import requests

from octavo_api.dialects.openai.reply_schemas import Generated
from octavo_api.generation.processor import Processor, RouteOptions
from octavo_api.requests.prepared import Limits
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_api.text.templates.control_tokens import RenderedChat
from octavo_proto import engine_pb2 as pb
from tests.support.dialects import typed_events
from tests.support.servers import events

GENERATE = "/inference/v1/generate"
HELLO = [{"role": "user", "content": "hi"}]
LONG = {"max_tokens": 12, "ignore_eos": True}


def token_ids(reply):
    return [tuple(choice["token_ids"]) for choice in reply["choices"]]


def test_a_drawn_seed_gives_every_choice_of_every_prompt_again(tiny):
    request = {"prompt": ["a", "a", "b"], "n": 2, "return_token_ids": True, **LONG}
    first, other = tiny.complete(**request), tiny.complete(**request, seed=-1)
    again = tiny.complete(**request, seed=int(float(first["seed"])))  # as JavaScript reads it
    assert len({*token_ids(first), *token_ids(other)}) == 12
    assert (token_ids(again), again["seed"]) == (token_ids(first), first["seed"])
    assert first["system_fingerprint"] == other["system_fingerprint"] == again["system_fingerprint"]
    assert first["system_fingerprint"].startswith("fp_")


def test_a_chosen_seed_gives_a_prompt_the_same_tokens_at_any_place(tiny):
    reply = tiny.complete(["a", "a"], seed=-7, return_token_ids=True, **LONG)
    assert reply["seed"] == -7
    assert len(set(token_ids(reply))) == 1


def test_a_stream_that_was_cut_off_is_had_again_from_its_first_chunks(tiny):
    body = {"messages": HELLO, "stream": True, "max_tokens": 60, "ignore_eos": True, "logprobs": True}
    with tiny.post("/v1/chat/completions", body, stream=True) as reply:
        chunks = filter(None, events(reply))
        opening, first = next(chunks), next(chunks)
    again = tiny.post("/v1/chat/completions", body | {"stream": False, "seed": opening["seed"]}).json()
    seen = first["choices"][0]["logprobs"]["content"]
    assert again["choices"][0]["logprobs"]["content"][: len(seen)] == seen != []
    assert (first["seed"], first["system_fingerprint"]) == (again["seed"], again["system_fingerprint"])


@pytest.mark.parametrize(
    ("path", "body", "texts"),
    [
        ("/v1/responses", {"input": "hi", "max_output_tokens": 12}, lambda reply: reply["output"][0]["content"]),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 12}, lambda reply: reply["content"]),
    ],
    ids=["responses", "messages"],
)
def test_the_other_dialects_replay_too(tiny, path, body, texts):
    body = body | {"ignore_eos": True, "allowed_token_ids": list(range(260, 280))}
    whole = tiny.post(path, body).json()
    stream = list(typed_events(tiny.post(path, body | {"stream": True, "seed": whole["seed"]}, stream=True)))
    first = stream[0].get("response") or stream[0]["message"]
    last = stream[-1].get("response") or stream[-2]
    deltas = [each["delta"] for each in stream if each["type"] in ("response.output_text.delta", "content_block_delta")]
    assert "".join(each if isinstance(each, str) else each["text"] for each in deltas) == texts(whole)[0]["text"]
    assert first["seed"] == last["seed"] == whole["seed"]
    assert last["system_fingerprint"] == whole["system_fingerprint"] == tiny.complete("a")["system_fingerprint"]


def conditions(model, adapter=None, max_model_len=99, truncate=None, **flags):
    processor = Processor(TextSettings(model=str(model), **flags))
    limits = Limits(max_model_len, vocab_size=1000, max_requests=1, schedules_by_priority=False)
    options = RouteOptions(adapter=adapter, output_syntax=processor.chat_template.output_syntax(RenderedChat("a")))
    return asyncio.run(
        processor.prepare("a", SamplingParams(truncate_prompt_tokens=truncate), limits, options)
    ).conditions


def test_the_gateways_part_of_a_fingerprint_has_what_shapes_a_request_and_no_more(tiny_llama, tmp_path):
    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    usual = conditions(tiny_llama)
    assert conditions(copy, max_model_len=50, seed=3, max_logprobs=1) == usual
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].pop()
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    changes = [
        {"tokenizer": str(copy)},
        {"chat_template": "{{ messages[0].content }}"},
        {"default_chat_template_kwargs": {"enable_thinking": False}},
        {"override_generation_config": {"top_k": 5}},
        {"override_generation_config": {"max_new_tokens": 5}},
        {"parse_control_tokens": True},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"adapter": pb.Adapter(digest=b"1")},
        {"adapter": pb.Adapter(digest=b"2")},
        {"truncate": -1},
        {"truncate": -1, "max_model_len": 50},
    ]
    assert len({usual, *(conditions(tiny_llama, **change) for change in changes)}) == 1 + len(changes)


def test_the_date_counts_only_if_the_template_reads_it(tiny_llama, monkeypatch):
    templates = [None, "{{ strftime_now('%d %b') }}{{ messages[0].content }}"]
    today = [conditions(tiny_llama, chat_template=each) for each in templates]
    strftime = time.strftime
    monkeypatch.setattr(time, "strftime", lambda form, *_: strftime(form, time.localtime(time.time() + 2 * 86400)))
    later = [conditions(tiny_llama, chat_template=each) for each in templates]
    assert today[0] == later[0]
    assert today[1] != later[1]


def generate(server, sampling_params, **fields):
    return server.post(GENERATE, {"token_ids": [1, 260, 261], "sampling_params": sampling_params} | fields)


def test_tokens_in_and_out_are_those_of_a_completion(tiny):
    sampling = {"n": 2, "temperature": 0.8, "logprobs": 2, "prompt_logprobs": 0, **LONG}
    reply = generate(tiny, sampling, model="alias", request_id="7", return_token_ids=True).json()
    Generated.model_validate(reply)
    completion = tiny.complete([1, 260, 261], seed=reply["seed"], return_token_ids=True, **sampling)
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("generate-tokens-7", [1, 260, 261])
    assert reply["prompt_logprobs"] == completion["choices"][0]["prompt_logprobs"]
    assert token_ids(reply) == token_ids(completion)
    for choice, expected in zip(reply["choices"], completion["choices"], strict=True):
        content = choice["logprobs"]["content"]
        assert [each["logprob"] for each in content] == expected["logprobs"]["token_logprobs"]
        assert [each["top_logprobs"][0]["token_id"] for each in content] == choice["token_ids"]
        assert {len(each["top_logprobs"]) for each in content} == {2}

    body = {"stream": True, "output_mode": "text", "stream_options": {"include_usage": True}}
    *chunks, last = filter(None, events(generate(tiny, sampling | {"seed": reply["seed"]}, **body)))
    pieces = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == 1]
    assert tuple(token for piece in pieces for token in piece["token_ids"]) == token_ids(reply)[1]
    assert "".join(piece["text"] for piece in pieces) == completion["choices"][1]["text"]
    assert (last["usage"]["completion_tokens"], last["system_fingerprint"]) == (24, reply["system_fingerprint"])


def test_with_no_max_tokens_it_goes_on_to_the_end_of_the_context(tiny):
    assert generate(tiny, {"ignore_eos": True, "max_tokens": None}).json()["usage"]["total_tokens"] == 128


@pytest.mark.parametrize(
    ("sampling", "fields", "param"),
    [
        ({}, {"token_ids": []}, "token_ids"),
        ({}, {"token_ids": [-1]}, "token_ids"),
        ({}, {"token_ids": [1] * 128}, "token_ids"),
        (None, {}, "sampling_params"),
        ([], {}, "sampling_params"),
        ({"temperature": -1}, {}, "sampling_params"),
        ({"logprobs": 21}, {}, "logprobs"),
        ({"use_beam_search": True}, {}, "use_beam_search"),
        ({"detokenize": False}, {"output_mode": "text"}, "output_mode"),
        ({}, {"content_parts": [{"type": "image_url"}]}, "content_parts"),
        ({}, {"priority": 1}, "priority"),
        ({"priority": 1}, {}, "priority"),
    ],
    ids=str,
)
def test_a_bad_request_for_tokens_names_its_field(tiny, sampling, fields, param):
    reply = generate(tiny, sampling, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_get_shows_that_the_route_exists(tiny):
    assert requests.get(tiny.url + GENERATE, timeout=30).status_code == 405
