"""A launch line, a config file and an environment that were written for vLLM."""

import json
import logging
import os
import re
import shlex
from pathlib import Path

import pytest

from octavo import _flags
from octavo._cli import COMMANDS
from octavo._flags.topics import by_topic
from octavo._flags.vllm_serve import SERVE
from octavo._launcher import ROLES
from octavo._settings import LINK_FIELDS, LocalSettings, ServeSettings
from octavo_runtime.errors import StartupError
from tests.support.servers import Server
from tests.support.services import wait_until

VLLM_FLAGS = (Path(__file__).parent / "support/vllm_serve_flags.txt").read_text().splitlines()[1:]


def parse(line, report=None):
    return _flags.from_arguments(ServeSettings, "serve", "", shlex.split(line), LINK_FIELDS, report)


def refusal(line):
    with pytest.raises(StartupError) as caught:
        parse(line)
    return str(caught.value)


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.yaml").write_text(text)
        return f"m --config {tmp_path / 'config.yaml'}"

    return write


def test_every_flag_of_vllms_is_known():
    names = {flag[2:].replace("-", "_") for flag in VLLM_FLAGS}
    assert len(names) > 300
    assert names - ServeSettings.model_fields.keys() - SERVE.keys() == {"config"}


def test_flags_for_vllms_insides_change_nothing_and_share_a_line(caplog):
    report = _flags.Report()
    line = """m -O3 -cc.mode 3 --attention-backend FLASHINFER --moe-backend=triton -pp 1 --cudagraph-capture-sizes 1 2
        --structured-outputs-config.backend xgrammar --no-enable-chunked-prefill"""
    assert parse(line, report) == parse("m")
    with caplog.at_level(logging.INFO):
        report.log()
    (message,) = caplog.messages
    assert set(re.findall(r"--[\w-]+", message)) == {
        *("--optimization-level", "--compilation-config", "--attention-backend", "--moe-backend"),
        *("--pipeline-parallel-size", "--cudagraph-capture-sizes", "--structured-outputs-config"),
        "--no-enable-chunked-prefill",
    }


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("--middleware auth.check", "--middleware"),
        ("--fingerprint-mode custom", "--fingerprint-mode custom"),
        ("--tokenizer-revision other", "--tokenizer-revision other"),
        ("--tokenizer-mode slow", "--tokenizer-mode slow"),
        ("--device-ids 0", "--device-ids ['0']"),
        ("--headless", "--headless"),
        ("--masked-token-ids 0", "--masked-token-ids"),
        ("--max-tokenize-tokens 100", "--max-tokenize-tokens 100"),
        ("--reasoning-effort-map.medium low", "--reasoning-effort-map"),
        ("--lora-target-modules a b", "--lora-target-modules"),
        ("--attention-config.use_non_causal true", "--attention-config.use_non_causal"),
    ],
)
def test_a_flag_that_would_change_results_or_safety_is_refused(given, named):
    assert refusal(f"m {given}") == f"Octavo does not support vLLM's {named}"


def test_the_tuning_of_vllms_later_releases_changes_nothing():
    line = "m --monokernel --async-scheduling-depth 3 --watchdog-config.timeout 9 --sleep-mode-backend cumem"
    assert parse(f"{line} --max-tokenize-tokens -1") == parse("m")
    assert parse("m --spec-method ngram -sc.draft_enable_eplb false") == parse("m --spec-method ngram")


def test_deepseeks_tokenizer_modes_name_a_chat_template():
    assert parse("m --tokenizer-mode deepseek_v32").chat_template == "deepseek_v32"
    assert parse("m --tokenizer-mode deepseek_v4 --chat-template own.jinja").chat_template == "own.jinja"
    assert parse("m --tokenizer-mode hf") == parse("m")


def test_a_near_miss_gets_the_right_flag():
    assert refusal("m --tp 2") == "unknown argument --tp; did you mean -tp (--tensor-parallel-size)?"


def test_all_bad_flags_are_named_at_once():
    message = refusal(
        "m --max-model-length 5 --enable-prompt-embeds --dtype int3 --block-size 24 --kv-cache-dtype fp8_e5m2 --tp 2"
    )
    for part in ("--max-model-len?", "--enable-prompt-embeds", "--dtype int3", "--block-size 24", "fp8", "-tp"):
        assert part in message


def test_dotted_keys_amend_a_json_flag(config):
    settings = parse(
        config("hf-overrides:\n  rope_theta: 1e6\n  rope_scaling: {rope_type: yarn}\n")
        + " --hf-overrides.rope_scaling.factor 4 --default-chat-template-kwargs.enable_thinking=false"
        + " --speculative-config.method ngram --spec-tokens 3"
    )
    assert settings.hf_overrides == {"rope_theta": 1e6, "rope_scaling": {"rope_type": "yarn", "factor": 4}}
    assert settings.default_chat_template_kwargs == {"enable_thinking": False}
    assert settings.speculative_config.num_speculative_tokens == 3
    assert "not a JSON flag" in refusal("m --port.a 1")


def test_json_flags_reach_a_child_whole():
    settings = parse("""m --hf-overrides '{"a": {"b": [null, "c d"]}}' --speculative-config '{"method": "ngram"}'""")
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    arguments, _ = _flags.to_arguments(given, ROLES["worker"])
    child = _flags.from_arguments(ROLES["worker"], "worker", "", arguments)
    assert (child.hf_overrides, child.speculative_config) == (settings.hf_overrides, settings.speculative_config)


def test_yaml_text_stays_as_typed(config):
    settings = parse(config("api-key: 123456\nrevision: 0123456\nserved-model-name: [1.10, no]\nmax-model-len: 4096"))
    assert (settings.api_key, settings.revision) == (["123456"], "0123456")
    assert (settings.served_model_name, settings.max_model_len) == (["1.10", "no"], 4096)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("", True), ("--disable-log-requests", False), ("--no-enable-log-requests", False)],
)
def test_log_switches(given, expected):
    assert parse(f"m {given}").enable_log_requests is expected


def test_vllms_variables_stand_below_ours(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "WARNING")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "2")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    settings = parse("m")
    assert (settings.api_key, settings.log_level) == (["theirs"], "warning")
    assert (settings.kv_cache_memory_bytes, settings.batch_invariant) == (2 << 30, True)
    assert _flags.from_arguments(COMMANDS["chat"].settings, "chat", "", []).api_key is None
    assert _flags.from_arguments(COMMANDS["engine"].settings, "engine", "", []).log_level == "warning"
    monkeypatch.setenv("OCTAVO_API_KEY", "ours")
    assert parse("m").api_key == ["ours"]


def test_variables_that_are_not_obeyed_are_named(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    parse("m", report := _flags.Report())
    assert report.unheeded == ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"]
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert "VLLM_USE_MODELSCOPE" in refusal("m")


@pytest.mark.parametrize("variable", ["OCTAVO_API_KEY", "VLLM_API_KEY", "OCTAVO_TENANTS"])
def test_a_blank_variable_for_keys_refuses_the_start(variable, monkeypatch):
    monkeypatch.setenv(variable, "")
    assert f"{variable} is blank" in refusal("m")


def test_a_blank_key_in_a_file_needs_a_key_from_elsewhere(config, monkeypatch):
    monkeypatch.setenv("OCTAVO_API_KEY", "")
    assert "--api-key is blank" in refusal(config("api-key:\n"))
    monkeypatch.setenv("OCTAVO_API_KEY", "k")
    assert parse(config("api-key:\n")).api_key == ["k"]


def test_no_refusal_shows_a_secret(config):
    assert "hush" not in refusal("m --api-key 'hush hush'")
    assert "hush" not in refusal("m --api-key --hush")
    assert "hush" not in refusal("m --hf-token a hush")
    assert "hush" not in refusal(config("api-key: *hush"))
    assert "hush" not in refusal(config("api-key: 'hush\nport: 1"))


def test_keywords_are_sorted_as_flags_are():
    given = {"model": "m", "compilation_config": {"mode": 3}, "use_tqdm_on_load": True, "enable_prompt_embeds": False}
    assert _flags.from_keywords(LocalSettings, given, LINK_FIELDS) == LocalSettings(model="m")
    with pytest.raises(StartupError, match="--enable-prompt-embeds"):
        _flags.from_keywords(LocalSettings, given | {"enable_prompt_embeds": True}, LINK_FIELDS)


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS.keys())
def test_each_flag_stands_under_one_topic(command):
    shown = [name for fields in by_topic(command.settings, command.hidden).values() for name in fields]
    assert sorted(shown) == sorted(command.settings.model_fields.keys() - set(command.hidden))


def test_help_has_topics_and_names_choices(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    page = capsys.readouterr().out
    assert page.index("\nHTTP and keys:\n") < page.index("  --api-key") < page.index("\nMemory and scheduling:\n")
    assert "--dtype auto|bfloat16|float16|float32" in page


def test_a_server_takes_vllms_key_and_keeps_secrets_where_they_are_needed(tiny_llama):
    secrets = {"VLLM_API_KEY": "key-hush", "HF_TOKEN": "hub-hush"}
    flags = "--disable-log-requests", "--moe-backend", "triton", "--log-format", "json"
    with Server("serve", tiny_llama, *flags, env=os.environ | secrets) as server:
        assert server.post("/v1/completions", {"prompt": "a"}).status_code == 401
        answer = server.post("/v1/completions", {"prompt": "a"}, headers={"authorization": "Bearer key-hush"})
        assert answer.status_code == 200
        held = {}
        for role in ROLES:
            (child,) = server.children(role)
            assert "hush" not in " ".join(child.cmdline())
            held[role] = set(child.environ().values()) & set(secrets.values())
        assert held == {"api": {"key-hush", "hub-hush"}, "engine": set(), "worker": {"hub-hush"}}
    messages = [json.loads(line)["message"] for line in server.log().splitlines()]
    assert sum("--moe-backend" in message for message in messages) == 1
    assert any(message.startswith("an API key is required") for message in messages)
    assert not [
        message for message in messages if re.search(r"hush|tokens in,|\b401\b", message)
    ]  # not a port's digits


def test_a_text_log_says_that_it_is_open_and_escapes_a_request_id(tiny):
    tiny.complete("a", request_id="left\u009b2J\u202eright")
    wait_until(lambda: r"left\x9b2J\u202eright" in tiny.log())
    assert not {"\u009b", "\u202e"} & set(tiny.log())
    assert "no API key is required" in tiny.log()
