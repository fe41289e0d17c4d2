"""Models as users have them: on a stand-in Hub, and in the shape of Vicuna's folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece

from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles
from tests.support.hub import NAME, StandInHub, commit_of, hub_environment
from tests.support.servers import Server
from tests.support.services import assert_one_line_error, run_octavo
from tests.support.tiny_models import convert_to_bin, edit_config, reference_logprobs, save_like_vicuna

FETCH = """
import sys
from octavo_runtime.logs import configure_logging
from octavo_runtime.model_files import ModelFiles
configure_logging("worker", "info", "text")
print(*ModelFiles.open(*sys.argv[1:]).fetch_weights().paths)
"""


@pytest.fixture(scope="module")
def vicuna(tmp_path_factory):
    return save_like_vicuna(tmp_path_factory.mktemp("like vicuna"))


def fetch(hub, home, *revision, **variables):
    command = [sys.executable, "-c", FETCH, NAME, *revision]
    return subprocess.run(command, env=hub_environment(hub, home, **variables), capture_output=True, text=True)


def test_a_folder_like_vicunas_is_served(vicuna):
    pieces = sentencepiece.SentencePieceProcessor(f"{vicuna}/tokenizer.model")
    with Server("serve", vicuna, "--dtype", "float32") as server:
        fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "return_token_ids": True}
        (choice,) = server.complete("Monday, Tuesday,", **fields)["choices"]
        reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
    assert choice["prompt_token_ids"] == pieces.encode("Monday, Tuesday,", add_bos=True)
    expected = reference_logprobs(vicuna, [choice["prompt_token_ids"]])[0][-1, choice["token_ids"][0]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected.item()], abs=1e-3)
    assert (reply.status_code, "--chat-template" in reply.text) == (400, True)


@pytest.mark.parametrize("settings", ["as given", {"tokenizer_class": "LlamaTokenizer"}, None], ids=str)
def test_a_sentencepiece_model_alone_tokenizes_as_sentencepiece_does(vicuna, tmp_path, settings):
    folder = shutil.copytree(vicuna, tmp_path / "model")
    if settings != "as given":
        (folder / "tokenizer_config.json").unlink()
    if isinstance(settings, dict):
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer(ModelFiles.open(str(folder)))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    for text in ("Monday, Tuesday,", "the  other\ndays ", "龘🦜ř 12"):
        assert ours.encode(text, add_special_tokens=True) == pieces.encode(text, add_bos=True)
        assert ours.decode(pieces.encode(text)) == text
    # Whether a leading space is doubled depends on the tokenizer's class, and there transformers decides.
    assert ours.encode(" the week", add_special_tokens=True) == ours.transformers.encode(" the week")
    assert ours.encode("the</s>", add_special_tokens=False) == [*pieces.encode("the"), 2]


def test_only_the_needed_files_are_downloaded_once_and_then_serve_offline(tiny_llama, vicuna, tmp_path):
    both = shutil.copytree(tiny_llama, tmp_path / "both")
    convert_to_bin(both)
    shutil.copy(Path(tiny_llama, "model.safetensors"), both)
    (both / "consolidated.safetensors").write_bytes(b"another copy")
    with StandInHub(main=both, old=vicuna) as hub:
        first = fetch(hub, tmp_path)
        assert first.stdout.strip().endswith(f"{commit_of('main')}/model.safetensors"), first.stderr
        assert "(100%)" in first.stderr
        assert sorted(hub.downloads) == sorted(os.listdir(tiny_llama))
        old = fetch(hub, tmp_path, "old")
        assert f"{commit_of('old')}/pytorch_model-00002" in old.stdout, old.stderr
        hub.downloads.clear()
        again = fetch(hub, tmp_path, "old")
        assert (again.stdout, again.stderr, hub.downloads) == (old.stdout, "", [])
        assert "it has no revision 'new'" in fetch(hub, tmp_path, "new").stderr
    assert fetch(hub, tmp_path, "old", HF_HUB_OFFLINE="1").stdout == old.stdout
    assert "HF_HUB_OFFLINE" in fetch(hub, tmp_path / "empty", HF_HUB_OFFLINE="1").stderr.splitlines()[-1]


def test_a_gated_model_needs_its_token(tiny_llama, tmp_path):
    with StandInHub(token="made-up", main=tiny_llama) as hub:
        assert "it is gated; accept its terms on the Hub and set HF_TOKEN" in fetch(hub, tmp_path).stderr
        assert fetch(hub, tmp_path, HF_TOKEN="made-up").stdout.strip().endswith("model.safetensors")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_config(folder, quantization_config={"quant_method": "bitsandbytes"})
    with StandInHub(main=folder) as hub:
        result = run_octavo(
            "worker", NAME, "--worker-address", f"unix:{tmp_path}/w", env=hub_environment(hub, tmp_path)
        )
    assert_one_line_error(result, "bitsandbytes", "gptq", "awq", "compressed-tensors")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads
