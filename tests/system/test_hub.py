"""Downloads from a stand-in Hub that falters."""

import logging
import shutil
import sys

import huggingface_hub
import pytest

from octavo_api.settings import TextSettings
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime import hub as downloads
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.status import probe
from tests.support.hub import NAME, StandInHub, commit_of, hub_environment
from tests.support.kimi import RANKS, save_kimi_tokenizer
from tests.support.servers import Server
from tests.support.services import Service, wait_until
from tests.support.tiny_models import edit_config

LISTING = f"models/{NAME}/revision/main"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def hub(folder, monkeypatch):
    """The Hub's client in this process talks to the stand-in alone, and pauses are cut to nothing."""
    with StandInHub(main=folder) as hub:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(downloads, "_RETRY_SECONDS", (0, 0))
        yield hub


@pytest.fixture
def settings(tmp_path):
    return TextSettings(model=NAME, download_dir=str(tmp_path / "cache"))


@pytest.mark.parametrize(("where", "status"), [(LISTING, 503), (LISTING, 429), (LISTING, 0), ("/config.json", 503)])
def test_one_failure_of_the_hub_is_retried(hub, settings, where, status, caplog):
    hub.faults[where] = [status]
    assert ModelFiles.of_model(settings).config()["model_type"] == "llama"
    assert hub.faults[where] == []
    assert "trying again" in caplog.text


@pytest.mark.parametrize(
    ("trouble", "tries"),
    [
        ("HTTP status server error (503 Service Unavailable)", 3),
        ("HTTP status client error (429 Too Many Requests)", 3),
        ("error decoding response body", 3),
        ("HTTP status client error (403 Forbidden)", 1),
    ],
)
def test_a_passing_failure_of_xet_is_retried(monkeypatch, trouble, tries):
    calls = []

    def download(*arguments, **_):
        calls.append(arguments)
        raise RuntimeError(f"Task error: File reconstruction error: CAS Client Error: Request error: {trouble}")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(downloads, "_RETRY_SECONDS", (0, 0))
    with pytest.raises(StartupError, match="CAS Client Error"):
        downloads.Hub().download(NAME, None, ["model.safetensors"])
    assert len(calls) == tries


def test_a_hub_that_stays_down_is_given_up(hub, settings):
    hub.faults[LISTING] = [503] * 4
    with pytest.raises(StartupError, match="503"):
        ModelFiles.of_model(settings)
    assert hub.faults[LISTING] == [503]


def test_a_half_failed_download_is_refused_by_name_until_the_hub_is_back(hub, settings):
    hub.faults["/chat_template.jinja"] = [503] * 3
    with pytest.raises(StartupError, match="503"):
        ModelFiles.of_model(settings)
    hub.faults[LISTING] = [503] * 3
    with pytest.raises(StartupError, match=r"the cache lacks .*chat_template\.jinja"):
        ModelFiles.of_model(settings)
    assert (ModelFiles.of_model(settings).folder / "chat_template.jinja").exists()


def test_a_cache_that_lacks_only_files_of_no_use_serves_offline(hub, folder, settings, monkeypatch):
    for name in ("vocab.json", "pytorch_model.bin.index.json"):
        (folder / name).write_text("{}")
    huggingface_hub.snapshot_download(
        NAME, cache_dir=settings.download_dir, ignore_patterns=["vocab.json", "*.index.json"]
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    files = ModelFiles.of_model(settings)
    assert files.commit == commit_of("main")
    assert files.fetch_weights().are_here()


def test_weights_that_the_hub_does_not_supply_are_named(hub, settings):
    files = ModelFiles.of_model(settings)
    hub.faults["/model.safetensors"] = [503] * 3
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        files.fetch_weights()


def test_a_tiktoken_file_comes_by_hub_id_and_the_folders_code_does_not(hub, folder, settings):
    (folder / "tokenizer.json").unlink()
    save_kimi_tokenizer(folder)
    files = ModelFiles.of_model(settings)
    assert Tokenizer(files).encode("ab", add_special_tokens=True) == [RANKS[b"ab"]]
    assert not list(files.folder.glob("*.py"))


def test_additional_chat_templates_come_by_hub_id_as_from_a_folder(hub, folder, settings):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.name }} <tool_call>")
    template = ChatTemplate(Tokenizer(ModelFiles.of_model(settings)), settings)
    messages = [{"role": "user", "content": "a"}]
    assert template.render(messages, tools=[{"function": {"name": "weather"}}]).text == "weather <tool_call>"
    assert template.render(messages).text == "<s>user: a\nassistant:"


def test_hf_token_opens_a_gated_model_and_its_neighbours_and_is_never_shown(hub, settings):
    hub.token = "made-up"
    with pytest.raises(StartupError, match="gated"):
        ModelFiles.of_model(settings.model_copy(update={"hf_token": "wrong"}))
    settings = settings.model_copy(update={"hf_token": "made-up"})
    assert ModelFiles.beside_model(NAME, settings).tokenizer_hash()
    files = ModelFiles.of_model(settings)
    assert files.fetch_weights().are_here()
    assert "made-up" not in repr(files)


def test_a_token_pasted_with_its_line_end_works(hub, settings):
    hub.token = "made-up"
    assert ModelFiles.of_model(settings.model_copy(update={"hf_token": "made-up\r\n"})).tokenizer_hash()


def test_a_download_writes_plain_lines_to_a_log_file(hub, settings, monkeypatch, caplog, capfd):
    monkeypatch.setattr(downloads, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 1 << 16)
    assert not sys.stderr.isatty()
    with caplog.at_level(logging.INFO, "octavo_runtime"):
        ModelFiles.of_model(settings).fetch_weights()
    lines = [record.getMessage() for record in caplog.records if record.name == downloads.__name__]
    assert not lines[0].endswith("(100%)")
    assert lines[-1] == f"downloading {NAME}: 0.6 of 0.6 MiB (100%)"
    assert "\r" not in capfd.readouterr().err


def test_a_gateway_that_starts_after_the_config_has_changed_is_unready_and_says_why(tiny_llama, folder, tmp_path):
    edit_config(folder, max_position_embeddings=99)
    with StandInHub(main=tiny_llama, newer=folder) as hub:
        links = {"OCTAVO_WORKER_ADDRESS": f"unix:{tmp_path}/w", "OCTAVO_ENGINE_ADDRESS": f"unix:{tmp_path}/e"}
        env = hub_environment(hub, tmp_path / "home", **links)
        with Service("worker", NAME, env=env), Service("engine", env=env):
            wait_until(lambda: "model.safetensors" in hub.downloads, 240)
            hub.moved["main"] = "newer"
            with Server("api", NAME, "--status-address", f"unix:{tmp_path}/s", env=env, wait=False) as late:
                wait_until(lambda: "refus" in late.log(), 240)
                wait_until(lambda: late.status("/readyz") == 503)
                assert probe(f"{tmp_path}/s", "/livez", timeout=30)
                assert not probe(f"{tmp_path}/s", "/readyz", timeout=30)
                reply = late.post("/v1/completions", {"prompt": "a"})
            assert reply.status_code == 503
            assert "another config.json" in reply.text
            assert f"--revision {commit_of('main')}" in reply.text
            with Server("api", NAME, "--revision", commit_of("main"), env=env) as pinned:
                assert pinned.complete("a", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_a_whole_cache_serves_while_the_hub_is_down(hub, settings):
    ModelFiles.of_model(settings).fetch_weights()
    hub.faults[LISTING] = [503] * 9
    assert ModelFiles.of_model(settings).fetch_weights().are_here()
