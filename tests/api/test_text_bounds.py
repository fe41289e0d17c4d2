"""Work on text whose size a request controls is bounded, and the bounds change no result."""

import json
import re
from unittest.mock import Mock

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers, processors

from octavo_api.errors import InvalidRequestError
from octavo_api.settings import TextSettings
from octavo_api.text.templates import control_tokens, sandbox
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.tokenization import tokenizer as tokenizing
from octavo_api.text.tokenization.detokenizer import Detokenizer
from octavo_api.text.tokenization.tokenizer import MAX_DECODED_TOKENS, Tokenizer
from octavo_runtime.model_files import ModelFiles
from tests.support.servers import SMOL

MESSAGES = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def tokenizers(tiny_llama, tmp_path_factory):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", "ab", ".", ".▁"]
    core = Core(models.Unigram([(piece, -1.0 - index / 8) for index, piece in enumerate(pieces)], unk_id=0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    core.decoder = decoders.Metaspace()
    core.add_tokens(["▁▁▁▁"])
    metaspace = tmp_path_factory.mktemp("metaspace")
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(metaspace)
    folders = {"byte-level": SMOL, "sentencepiece": tiny_llama, "metaspace": str(metaspace)}
    return {kind: Tokenizer(ModelFiles.open(folder)) for kind, folder in folders.items()}


@pytest.fixture
def template_of(tokenizers):
    return lambda source: ChatTemplate(tokenizers["sentencepiece"], TextSettings(model="m", chat_template=source))


@given(st.lists(st.sampled_from(["▁▁▁▁", "▁a", "b", "▁", "</s>"]), min_size=1, max_size=5))
def test_added_tokens_are_decoded_as_a_metaspace_decoder_does_it(tokenizers, pieces):
    tokenizer = tokenizers["metaspace"]
    tokens = tokenizer.transformers.convert_tokens_to_ids(pieces)
    text = "".join(map(Detokenizer(tokenizer, prompt=[], hidden=()).add, tokens))
    assert text == tokenizer.transformers.decode(tokens)
    assert "▁" not in text


def test_a_detokenizer_looks_at_little_of_a_long_prompt(tokenizers):
    class CountingSet(set):
        asked = 0

        def __contains__(self, token):
            self.asked += 1
            return super().__contains__(token)

    hidden = CountingSet({1})
    Detokenizer(tokenizers["byte-level"], prompt=[1] * 100_000, hidden=hidden)
    assert hidden.asked < 300


def test_a_run_of_unfinished_characters_is_not_held_back(tokenizers):
    tokenizer = tokenizers["sentencepiece"]
    lead_byte = tokenizer.transformers.convert_tokens_to_ids("<0xF0>")
    detokenizer = Detokenizer(tokenizer, prompt=[5], hidden=())
    assert [detokenizer.add(lead_byte) for _ in range(100)] == ["", *["\ufffd"] * 99]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "metaspace"])
def test_a_long_text_that_is_counted_first_gives_the_same_tokens(tokenizers, kind, monkeypatch):
    monkeypatch.setattr(tokenizing, "_COUNTED_AT_ONCE", 600)
    monkeypatch.setattr(tokenizing, "MAX_ENCODED_TOKENS", 11_000)
    text = "ab" * 300 + " a" * 6000 + "=" * 900 + "_. 龘"
    tokenizer = tokenizers[kind]
    for special in (False, True):
        assert tokenizer.encode(text, special) == tokenizer.transformers.encode(text, add_special_tokens=special)


def test_a_text_that_is_too_large_is_refused_before_it_is_tokenized_whole(tokenizers):
    with pytest.raises(InvalidRequestError, match="at most 12582912 bytes"):
        tokenizers["byte-level"].encode("🦜" * (4 << 20), False)
    core = Mock(wraps=tokenizers["byte-level"].transformers.backend_tokenizer)
    with pytest.raises(InvalidRequestError, match="at most 2097152 tokens"):
        tokenizing.encode_within_limits(core, "𓀀" * (3 << 20), False)
    assert sum(len(call.args[0][0]) for call in core.encode_batch_fast.call_args_list) < 1 << 20


def test_too_much_to_decode_is_refused(tokenizers):
    tokenizer = tokenizers["byte-level"]
    longest = max(range(tokenizer.vocab_size), key=lambda token: len(tokenizer.token_bytes(token)))
    with pytest.raises(InvalidRequestError, match="bytes"):
        tokenizer.decode([longest] * 500_000)
    with pytest.raises(InvalidRequestError, match="the most is"):
        tokenizer.decode([5] * (MAX_DECODED_TOKENS + 1))


@pytest.mark.parametrize(
    ("source", "n", "words"),
    [
        ("{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}", 99_999, "0.25 s"),
        ("{% macro f(k) %}{% if k %}{{ f(k - 1) }}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(n) }}", 50, "0.25 s"),
        ("{% for a in range(n) %}{{ 'x' * 100000 }}{% endfor %}", 999, "characters"),
    ],
)
def test_a_variable_cannot_make_a_template_run_or_grow_without_end(template_of, source, n, words):
    template = template_of(source)
    with pytest.raises(InvalidRequestError, match=f"the chat template was stopped.*{words}"):
        template.render(MESSAGES, variables={"n": n})
    template.render(MESSAGES, variables={"n": 2})


def test_the_checks_leave_a_templates_text_as_it_is(template_of, tokenizers):
    source = (
        "{% macro twice(x) %}{{ x * 2 }}{{ caller() if caller }}{% endmacro %}"
        "{% for m in messages if m.role %}{{ loop.length ** 2 ~ nothing }}{% generation %}{{ twice(m.content) }}"
        "{% endgeneration %}{% set block %}{{ m | tojson(indent=2) | indent(3) }}{% endset %}{{ block }}"
        "{% call twice([1]) %}<{% endcall %}{% break %}{% else %}none{% endfor %}"
        "{{ " + " + ".join(["bos_token"] * 120) + " }}"
    )
    expected = tokenizers["sentencepiece"].transformers.apply_chat_template(
        MESSAGES, chat_template=source + "{# a copy with no checks #}", tokenize=False
    )
    assert template_of(source).render(MESSAGES).text == expected


def call_with(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


TOO_MANY = sandbox.MAX_VALUES + 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda: {"messages": [call_with("[" + "1," * TOO_MANY + "1]")]}, "JSON values"),
        (lambda: {"tools": [{"function": {"enum": [1] * TOO_MANY}}]}, "JSON values"),
        (lambda: {"variables": {"a": "x" * sandbox.MAX_CHARACTERS}}, "characters"),
        (lambda: {"variables": {"a": json.loads("[" * 150 + "1," * 150_000 + "1" + "]" * 150)}}, "characters"),
        (lambda: {"messages": [{"role": "user", "content": "<s>" * 150_000}] * 2}, "control tokens"),
    ],
)
def test_a_conversation_that_is_too_large_is_refused_unrendered(template_of, arguments, words):
    template = template_of("{{ raise_exception('rendered') }}")
    with pytest.raises(InvalidRequestError, match=words):
        template.render(**{"messages": MESSAGES} | arguments())


@given(st.sets(st.text("<a.", min_size=1, max_size=4), min_size=1), st.text("<a.", max_size=12))
def test_the_tree_of_control_tokens_finds_the_longest_at_each_place(words, text):
    plain = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    assert re.findall(control_tokens._longest_of(words), text) == re.findall(plain, text)


def test_control_tokens_are_found_across_the_edges_of_searches(template_of, monkeypatch):
    controls = template_of("{{ messages }}").control_tokens
    text = "a</s><s>bb<unk><</s>" * 9
    expected = controls.hide(text)
    assert "s>" not in expected
    for window in range(1, 8):
        monkeypatch.setattr(control_tokens, "_WINDOW", window)
        assert controls.hide(text) == expected
