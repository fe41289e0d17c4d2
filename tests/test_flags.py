from pathlib import Path

import pytest

from octavo import _flag_docs, _flags
from octavo._settings import LINK_FIELDS, ServeSettings
from octavo_api.settings import ApiSettings
from octavo_runtime.errors import StartupError


def parse(*arguments):
    return _flags.from_arguments(ServeSettings, "serve", "", [str(word) for word in arguments], LINK_FIELDS)


def test_vllms_spellings():
    settings = parse("m", "--max_model_len=32k", "--kv-cache-memory-bytes", "2G", "--dtype", "half")
    assert (settings.max_model_len, settings.kv_cache_memory_bytes, settings.dtype) == (32000, 2**31, "float16")
    settings = parse(
        "--model", "a_b", "--no-enable-prefix-caching", "--enable-chunked-prefill", "--max-model-len", "auto"
    )
    assert (settings.model, settings.enable_prefix_caching, settings.max_model_len) == ("a_b", False, None)


def test_vllms_flags_that_change_nothing_are_accepted():
    assert parse("--trust-remote-code", "m", "--swap-space", 4, "--kv-cache-dtype", "auto") == parse("m")


def test_flags_beat_the_file_which_beats_variables(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_bytes(b"\xef\xbb\xbfmodel: m\r\n\r\nport: 1\r\nmax_num_seqs: 2\r\nserved-model-name: x\r\n")
    for name in ("PORT", "MAX_NUM_SEQS", "BLOCK_SIZE"):
        monkeypatch.setenv(f"OCTAVO_{name}", "32")
    settings = parse("--config", config, "--port", 3)
    assert (settings.port, settings.max_num_seqs, settings.block_size, settings.served_model_name) == (3, 2, 32, ["x"])


def test_a_kubernetes_service_named_octavo_does_not_set_the_port(monkeypatch):
    monkeypatch.setenv("OCTAVO_PORT", "tcp://127.0.0.1:9")
    assert parse("m").port == 8000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m --max-model-length 5", "did you mean --max-model-len"),
        ("m --block-size 24", "--block-size 24: .*multiple of 16"),
        ("m --dtype int3", "--dtype int3"),
        ("m --port", "--port"),
        ("m --enable-prompt-embeds", "does not support vLLM's --enable-prompt-embeds"),
        ("m --pipeline-parallel-size 2", "does not support vLLM's --pipeline-parallel-size 2"),
        ("m --no-enable-auto-tool-choice", "always does this"),
        ("m --api-key=", "cannot be empty"),
        ("m --max-num-seqs 1G", "--max-num-seqs 1G"),
        ("m --tool-call-parser hermez", "one of apertus, "),
        ('m --speculative-config {"method":"eagle"}', "eagle is not implemented"),
        ("--served-model-name a m", "before any flag"),
        ("m --model n", "two models"),
        ("", "--model is required"),
        ("m --config /nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(StartupError, match=message):
        parse(*arguments.split())


def test_a_child_gets_its_settings_and_no_secret_on_its_command_line():
    settings = parse("m", "--served-model-name", "a", "b", "--api-key", "hush", "--block-size", 32)
    arguments, environment = _flags.to_arguments(dict(settings), ApiSettings)
    assert _flags.from_arguments(ApiSettings, "api", "", arguments).served_model_name == ["a", "b"]
    assert "hush" not in " ".join(arguments)
    assert environment == {"OCTAVO_API_KEY": "hush"}


def test_the_docs_list_todays_flags():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    assert "`--max-model-len`" in page
    assert _flag_docs.refreshed(page) == page, "run make generate"
