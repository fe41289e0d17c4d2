"""Each field of OpenAI's and vLLM's is honoured, harmless or refused."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
from openai.types import CompletionCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from pydantic import ValidationError

from octavo import SamplingParams
from octavo_api.dialects.openai.reader import ChatBody, CompletionBody
from octavo_api.errors import InvalidRequestError
from octavo_api.requests.foreign_fields import FOREIGN_FIELDS
from octavo_api.requests.sampling_params import StructuredOutputsParams
from octavo_api.text.structured_output import grammars, json_schemas

HELLO = [{"role": "user", "content": "hi"}]
DOCS = Path(__file__).parents[2] / "docs"

# The names in vLLM 0.32, less those that OpenAI has too.
VLLM_COMPLETION = """
    add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params ignore_eos include_stop_str_in_output
    kv_transfer_params length_penalty logprob_token_ids min_p min_tokens mm_payload priority prompt_embeds
    prompt_logprobs repetition_detection repetition_penalty request_id response_format return_mm_kwargs
    return_token_ids return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids stream_interval structured_outputs
    thinking_token_budget top_k truncate_prompt_tokens truncation_side use_beam_search vllm_xargs watermarking
"""
VLLM_CHAT = f"""
    {VLLM_COMPLETION} add_generation_prompt chat_template chat_template_kwargs continue_final_message documents echo
    include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text
"""
VLLM_SAMPLING_PARAMS = """
    allowed_token_ids bad_words detokenize extra_args flat_logprobs frequency_penalty ignore_eos
    include_stop_str_in_output logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n output_kind
    output_text_buffer_length presence_penalty prompt_logprob_start prompt_logprob_token_ids prompt_logprobs
    repetition_detection repetition_penalty routed_experts_prompt_start seed skip_clone skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream_interval structured_outputs
    temperature thinking_token_budget top_k top_p trace_decode_token_ids watermarking
"""
HARMLESS = [name for name, neutral in FOREIGN_FIELDS.items() if neutral is None]
REFUSED = [name for name in FOREIGN_FIELDS if name not in HARMLESS]


def openai_fields(union):
    return {name for kind in union.__args__ for name in kind.__annotations__}


def token_ids(server, prompt="a", **fields):
    reply = server.complete(prompt, **{"seed": 1, "return_token_ids": True} | fields)
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (CompletionBody, openai_fields(CompletionCreateParams) | set(VLLM_COMPLETION.split())),
        (ChatBody, openai_fields(ChatCreateParams) | set(VLLM_CHAT.split())),
        (SamplingParams, set(VLLM_SAMPLING_PARAMS.split())),
    ],
    ids=["completions", "chat", "SamplingParams"],
)
def test_no_field_of_theirs_is_passed_over_unseen(ours, theirs):
    assert not theirs - ours.model_fields.keys() - FOREIGN_FIELDS.keys()
    assert not ours.model_fields.keys() & FOREIGN_FIELDS.keys()


def test_the_docs_name_every_field():
    pages = [(DOCS / name).read_text() for name in ("fields.md", "structured-output.md")]
    named = set(re.findall(r"`(\w+)[`:]", "".join(pages)))
    assert not {*ChatBody.model_fields, *CompletionBody.model_fields, *FOREIGN_FIELDS} - named


def test_harmless_fields_and_neutral_values_change_nothing(tiny):
    fields = dict.fromkeys(HARMLESS, "x") | {name: (FOREIGN_FIELDS[name] or [None])[0] for name in REFUSED}
    assert token_ids(tiny, **fields | {"n": 2, "best_of": 2}) == token_ids(tiny, n=2)


@pytest.mark.parametrize(
    ("field", "value"), [("verbosity", "low"), ("web_search_options", {}), *((name, ["x"]) for name in REFUSED)]
)
def test_what_would_change_the_output_is_refused(tiny, field, value):
    error = tiny.post("/v1/chat/completions", {"messages": HELLO, field: value}).json()["error"]
    assert (error["code"], error["param"]) == (400, field)


def test_best_of_in_python():
    assert SamplingParams(best_of=1) == SamplingParams()
    assert SamplingParams(n=3, best_of=3).n == 3
    with pytest.raises(ValidationError, match="only when it equals n"):
        SamplingParams(best_of=2)


def test_top_p_of_0_is_greedy(tiny):
    assert token_ids(tiny, top_p=0, temperature=2) == token_ids(tiny, temperature=0) != token_ids(tiny, temperature=2)


@pytest.mark.parametrize(("side", "kept"), [(None, [12, 13]), ("left", [12, 13]), ("right", [10, 11])])
def test_truncation_side(tiny, side, kept):
    reply = tiny.complete([10, 11, 12, 13], truncate_prompt_tokens=2, truncation_side=side, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == kept


def test_a_bad_word_is_avoided_with_or_without_a_space(smol):
    def text(prompt, **fields):
        return smol.complete(prompt, temperature=0, max_tokens=4, **fields)["choices"][0]["text"]

    for prompt, word in (("The capital of France is", "Paris"), ("One, two, three,", "four, five"), ("abcde", "_100")):
        assert word in text(prompt)
        assert not text(prompt, bad_words=[word]).lstrip().startswith(word)
    assert text("One, two, three,", bad_words=["four, five"]).startswith(" four,")


def test_bad_words_that_leave_no_token_are_named(smol):
    allowed = smol.post("/tokenize", {"prompt": "a"}).json()["tokens"]
    error = smol.post("/v1/completions", {"prompt": "a", "bad_words": ["a"], "allowed_token_ids": allowed}).json()
    assert (error["error"]["code"], error["error"]["param"]) == (400, "bad_words")


FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


def answer(server, response_format):
    (choice,) = server.complete("a", response_format=response_format, seed=1, max_tokens=100)["choices"]
    assert choice["finish_reason"] == "stop"
    return json.loads(choice["text"])


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_object", "schema": FLAG},
        {"type": "json_object", "json_schema": {"schema": FLAG}},
        {"type": "json_schema", "schema": FLAG},
        {"type": "json_schema", "json_schema": FLAG},
    ],
    ids=["beside json_object", "under json_object", "beside json_schema", "not wrapped"],
)
def test_a_schema_in_another_place_is_enforced(tiny, response_format):
    jsonschema.validate(answer(tiny, response_format), FLAG)


@pytest.mark.parametrize(
    "response_format",
    [{"type": "json_object", "properties": {}}, {"type": "json_schema", "json_schema": {"parameters": FLAG}}],
)
def test_a_schema_in_an_unknown_place_is_refused(tiny, response_format):
    error = tiny.post("/v1/completions", {"prompt": "a", "response_format": response_format}).json()["error"]
    assert error["message"] == "response_format: a schema belongs in json_schema.schema"


def test_the_white_space_pattern_applies_to_a_response_format(tiny):
    response_format = {"type": "json_schema", "json_schema": {"schema": FLAG}}
    fields = {"guided_whitespace_pattern": "\n", "logit_bias": {3 + ord("\n"): 100}}
    assert "\n" in tiny.complete("a", response_format=response_format, **fields)["choices"][0]["text"]


def with_text(**keywords):
    return FLAG | {"properties": {"a": {"type": "string", "maxLength": 2, **keywords}}}


@pytest.mark.parametrize(
    "schema",
    [
        with_text(format="url"),
        FLAG | {"propertyNames": {"type": "string"}},
        FLAG | {"uniqueItems": False, "if": {"required": ["a"]}, "minProperties": 0, "enum": None},
    ],
    ids=["format", "propertyNames", "others"],
)
def test_what_forbids_nothing_is_ignored(tiny, schema):
    assert answer(tiny, {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}).keys() == {"a"}


@pytest.mark.parametrize("schema", [with_text(pattern=r"^(?!\.)"), FLAG | {"propertyNames": {"maxLength": 3}}])
def test_what_cannot_be_enforced_is_skipped_only_if_strict_is_false(tiny, schema):
    for strict in (True, None):
        response_format = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
        assert tiny.post("/v1/completions", {"prompt": "a", "response_format": response_format}).status_code == 400
    assert answer(tiny, {"type": "json_schema", "json_schema": {"schema": schema, "strict": False}}).keys() == {"a"}


def test_a_property_is_not_taken_for_the_keyword_of_its_name():
    schema = {"properties": {"format": {"const": {"format": "url"}}, "if": {"enum": [{"uniqueItems": False}]}}}
    assert json_schemas.Simplifier(is_loose=True).simplified(schema) == schema


def test_the_patterns_that_are_tried_one_by_one_are_limited(monkeypatch):
    monkeypatch.setattr(json_schemas, "MAX_TRIALS", 3)
    params = StructuredOutputsParams(json={"anyOf": [{"pattern": letter} for letter in "abcd"]})
    with pytest.raises(InvalidRequestError, match="more than 3 different patterns and formats"):
        grammars.for_output(params, field="response_format", is_loose=True)


@pytest.mark.parametrize("parameters", [with_text(pattern=r"^(?!\.)"), FLAG | {"required": None}], ids=["(?!", "null"])
def test_a_loose_tool_can_be_required(smol, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    (choice,) = smol.post("/v1/chat/completions", body).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() <= {"a"}
