"""Reading a list of models, choosing by an alias's weights, and dividing memory. No process runs."""

import asyncio
import json
from collections import Counter

import pytest

from octavo import _flags
from octavo._gateway import read_catalog
from octavo._launcher import models_of
from octavo._settings import LINK_FIELDS, ServeSettings
from octavo_api.catalog import WrongEntry
from octavo_api.errors import EngineUnavailableError
from octavo_api.generation.aliases import choose, conversation_key
from octavo_api.generation.router import Router, ServedModel
from octavo_api.settings import ApiSettings, ModelSettings
from octavo_api.tenants import Tenant
from octavo_api.watched_files import watched
from octavo_runtime.errors import StartupError
from octavo_runtime.memory_ledger import Claim, divide


def served(*arguments):
    return models_of(_flags.from_arguments(ServeSettings, "serve", "", list(map(str, arguments)), LINK_FIELDS))


def catalog(path, text, *flags):
    path.write_text(text)
    settings = _flags.from_arguments(ApiSettings, "api", "", ["--models-file", str(path), *flags])
    return read_catalog(settings, watched(str(path)))


def test_an_entry_beats_the_commands_flags(tmp_path):
    (tmp_path / "c.yaml").write_text(
        """
        dtype: half
        port: 1
        models:
          - a
          - {model: b, revision: 12345e6, max_num_seqs: 3, no-enable-prefix-caching: true, trust-remote-code: true}
          - {model: b, served-model-name: [c, d], hf-overrides.rope_theta: 1e6, dtype: float32}
        """
    )
    a, b, c = served("--config", tmp_path / "c.yaml", "--max-num-seqs", 7)
    assert [(each.names, each.dtype, each.max_num_seqs) for each in (a, b, c)] == [
        (["a"], "float16", 7),
        (["b"], "float16", 3),
        (["c", "d"], "float32", 7),
    ]
    assert (b.revision, b.enable_prefix_caching, c.hf_overrides) == ("12345e6", False, {"rope_theta": 1e6})
    assert [(each.model, each.seed) for each in served("a", "b", "--seed", 1)] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("models: [a, b, a]", "models 1 and 3 both have the name 'a'"),
        ("{models: [a, b], served-model-name: x}", "both have the name 'x'"),
        ("models: [a, {model: b, enable-lora: true, lora-modules: [a=path]}]", "both have the name 'a'"),
        ("{models: [a, b], aliases: {a: {b: 1}}}", "the alias 'a' is also a name"),
        ("{models: [a, b], aliases: {x: {c: 1}}}", "stands for 'c', but the models are 'a', 'b'"),
        ("{models: [a, b], aliases: {x: {a: 0}}}", "a weight above 0"),
        ("{models: [a, b], aliases: {x: {a: -1}}}", "x.a: .*greater than or equal to 0"),
        ("models: [a, {model: b, port: 1}]", "model 2 of the list: --port is for the whole server"),
        ("models: [a, {model: b, max-model-length: 1}]", "model 2 in --config .* did you mean max-model-len"),
        ("models: [a, {model: b, block-size: 24}]", "model 2 of the list: --block-size 24"),
        ("models: [a, {model: b, enable-prompt-embeds: true}]", "does not support vLLM's --enable-prompt-embeds"),
        ("models: [a, {revision: main}]", "model 2 of the list: `model` is required"),
        ("models:\n- model: a\n  dtype: half\n  model: b", "lines 2 and 4 have the same key"),
        ("models: [a]\nmodels: [b]", "lines 1 and 2 have the same key"),
        ('{"models": ["a"],\n"models": ["b"]}', "has the same key twice"),
        ("model: a\ntenants:\n  s: {api_key: k}\n  s: {api_key: l}", "lines 3 and 4 have the same key"),
        ("""{model: a, tenants: '{"s": {"api_key": "k"}, "s": {"api_key": "l"}}'}""", "has the same key twice"),
        ("model: a\ntenants:\n  s:\n    api_key: k\n    models:", "tenant 1 has a wrong models"),
        ("{model: a, tenants: {s: {api_key: k, model: a}}}", "tenant 1 has an unknown field"),
        ("models:\n  - model: a\n  dtype: half", "line 3: .* Check the indentation"),
        ("models: [{model: a, max-num-seqs: 1, max_num_seqs: 2}]", "has both max-num-seqs and max_num_seqs"),
        ("""{model: a, hf-overrides: '{"a": 1, "a": 2}', hf-overrides.b: 1}""", "has the same key twice"),
        ("models: {a: {dtype: half}}", "must be a list"),
        ("{model: c, models: [a, b]}", "c was given beside a list"),
    ],
)
def test_mistakes_in_a_list_are_named(tmp_path, config, message):
    (tmp_path / "c.yaml").write_text(config)
    with pytest.raises(StartupError, match=message):
        served("--config", tmp_path / "c.yaml")


def test_a_key_may_override_a_merged_one(tmp_path):
    text = "models:\n- &a {model: a, seed: 1}\n- &b {<<: *a, model: b}\n- {<<: *b, model: c}\naliases: {x: c}"
    found = catalog(tmp_path / "m", text)
    assert [(each.model, each.seed) for each in found.models] == [("a", 1), ("b", 1), ("c", 1)]
    assert found.aliases == {"x": {"c": 1}}


def test_a_gateways_file_may_be_any_json(tmp_path):
    entries = [{"model": "a", "chat-template": "😀 {{ x }}", "hold-timeout": 9}, {"model": "b", "failover": False}]
    text = json.dumps({"models": entries, "aliases": {"1": {"a": 1, "b": 0.5}}}, indent="\t")
    found = catalog(tmp_path / "m", text, "--hold-timeout", "3")
    assert [(each.chat_template, each.hold_timeout, each.failover) for each in found.models] == [
        ("😀 {{ x }}", 9, True),
        (None, 3, False),
    ]
    assert found.aliases == {"1": {"a": 1, "b": 0.5}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have `models`"),
        ("models: []", "must have `models`"),
        ("{models: [a], port: 1}", "only `aliases`"),
        ("models: [{model: a", "cannot read --models-file .* line 1"),
        ("models: [{model: a, dtype: half}]", "unknown key dtype"),
        ("models: [a, {hold-timeout: 1}]", "model 2 of the list: `model` is required"),
        ("models: [a, {model: b, served-model-name: {c: d}}]", "model 2 of the list: --served-model-name"),
        ("{models: [a], aliases: {x: [a]}}", "aliases .*x: "),
    ],
)
def test_mistakes_in_a_gateways_file_are_named(tmp_path, text, message):
    with pytest.raises(StartupError, match=message):
        catalog(tmp_path / "m", text)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("hold-timeout: soon", "--hold-timeout soon: "),
        ("api-key: hush", "--api-key is for the whole server"),
        ("enable-prompt-embeds: true", "Octavo does not support vLLM's --enable-prompt-embeds"),
    ],
)
def test_a_wrong_value_in_a_gateways_file_fails_only_its_model(tmp_path, value, message):
    text = "{models: [a, {model: b, served-model-name: c, VALUE}], aliases: {x: {c: 1}}}".replace("VALUE", value)
    right, wrong = catalog(tmp_path / "m", text).models
    assert (right.names, wrong.names) == (["a"], ["c"])
    assert isinstance(wrong, WrongEntry) and not isinstance(right, WrongEntry)
    assert wrong.mistake.startswith(message)


def test_the_wait_for_an_adapter_names_no_other_model():
    loading = [ServedModel(ModelSettings(model=name, hold_timeout=0.01)) for name in ("a", "b")]
    tenant = Tenant(name="t", max_bytes=0, models=frozenset({"tuned"}))
    with pytest.raises(EngineUnavailableError, match=r"^'tuned' is unknown, but may be an adapter [a-z ]+$"):
        asyncio.run(Router(loading, loads_adapters=True).find("tuned", tenant))


def test_an_alias_splits_by_weight_and_a_raised_weight_only_gains():
    keys = [str(number).encode() for number in range(4000)]
    before = [choose({"a": 7, "b": 2, "c": 1, "d": 0}, key) for key in keys]
    shares = {name: count / len(keys) for name, count in Counter(before).items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1}, abs=0.02)
    after = [choose({"c": 1, "b": 6, "a": 7}, key) for key in keys]
    assert {(old, new) for old, new in zip(before, after, strict=True) if old != new} == {("a", "b"), ("c", "b")}


def test_a_conversations_key_is_the_same_in_every_turn_and_dialect():
    def key(**fields):
        return conversation_key(fields, json.dumps(fields).encode())

    first = {"role": "user", "content": "Hi"}
    marked = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}
    later = [{"role": "assistant", "content": "Hello"}, {"role": "user", "content": "More"}]
    same = [
        key(messages=[first]),
        key(messages=[{"role": "system", "content": "It is noon."}, first, *later], temperature=1),
        key(messages=[marked, *later], system="It is one."),
        key(input="Hi"),
        key(input=[{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, *later]),
    ]
    assert len(set(same)) == 1
    assert key(prompt="a", prompt_cache_key="k") == key(messages=later, prompt_cache_key="k")
    others = [key(messages=later), key(messages=[first], user="ann"), key(prompt="a"), key(prompt="b"), key(input=[1])]
    assert len({same[0], *others}) == 6


def test_memory_goes_to_the_weights_first_and_none_to_a_model_that_does_not_fit():
    chat, embedder, huge = Claim("cpu", 400, 8), Claim("cpu", 60, 1), Claim("cpu", 700, 8)
    assert divide(1000, [chat, embedder]) == [880, 120]
    assert divide(1000, [chat, huge, embedder]) == [880, 600, 120]
    assert divide(1000, [chat, Claim("cpu", 500, 0)]) == [500, 500]
