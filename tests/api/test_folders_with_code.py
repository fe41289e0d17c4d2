"""Folders whose makers expect their code to run: Kimi's tokenizer, and configs that name classes of their own."""

import json
import math

import pytest

from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from tests.support.kimi import ADDED, RANKS, save_kimi_tokenizer
from tests.support.tiny_models import sentencepiece_tokenizer

REMOTE = {"auto_map": {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}}


def open_files(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('code from the folder ran')")
    return ModelFiles.open(str(folder))


@pytest.fixture(scope="module", params=["kimi_k2", "kimi_k25"])
def kimi(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    save_kimi_tokenizer(folder)
    return Tokenizer(open_files(folder, model_type=request.param, **REMOTE))


@pytest.mark.parametrize("pieces", ["ab's", "a|B", "123|4", "\u4e2d|a", "a|  | |b"])
def test_kimi_splits_at_capitals_after_three_digits_and_around_chinese(kimi, pieces):
    tokens = kimi.encode(pieces.replace("|", ""), add_special_tokens=True)
    assert tokens == [RANKS[piece.encode()] for piece in pieces.split("|")]
    assert kimi.decode(tokens) == pieces.replace("|", "")


def test_kimis_added_tokens_keep_their_ids_among_the_reserved_ones(kimi):
    reserved = len(RANKS) + 5
    assert kimi.encode("".join(ADDED) + f"<|reserved_token_{reserved}|>", False) == [*ADDED.values(), reserved]
    assert kimi.special_ids == set(range(len(RANKS), len(RANKS) + 256)) - {ADDED["<think>"], ADDED["</think>"]}
    assert kimi.transformers.eos_token_id == ADDED["[EOS]"]


def test_a_tiktoken_file_is_in_the_tokenizers_hash(tmp_path):
    save_kimi_tokenizer(tmp_path)
    before = open_files(tmp_path).tokenizer_hash()
    with (tmp_path / "tiktoken.model").open("a") as ranks:
        ranks.write(f"eHk= {len(RANKS)}\n")
    assert open_files(tmp_path).tokenizer_hash() not in ("", before)


def test_a_tiktoken_file_that_is_anothers_or_broken_is_refused(tmp_path):
    save_kimi_tokenizer(tmp_path, tokenizer_class="OtherTokenizer")
    with pytest.raises(StartupError, match=r"tiktoken\.model is read only as Kimi's"):
        Tokenizer(open_files(tmp_path))
    save_kimi_tokenizer(tmp_path)
    (tmp_path / "tiktoken.model").write_text("version 1\noid sha256:0\n")
    with pytest.raises(StartupError, match=r"tiktoken\.model must have a token in base64 and its rank on each line"):
        Tokenizer(open_files(tmp_path))


@pytest.mark.parametrize("kept", [slice(0), slice(-1), slice(1, None)], ids=["empty", "cut off", "with a gap"])
def test_a_tiktoken_file_that_lacks_ranks_is_refused(tmp_path, kept):
    save_kimi_tokenizer(tmp_path)
    path = tmp_path / "tiktoken.model"
    path.write_text("\n".join(path.read_text().splitlines()[kept]))
    with pytest.raises(StartupError, match=f"each rank below {len(RANKS)} once: it may be cut off"):
        Tokenizer(open_files(tmp_path))


@pytest.mark.parametrize("model_type", ["nemotron_h", "unheard_of"])
def test_tokenizer_json_serves_in_place_of_a_class_in_the_folder(tmp_path, model_type):
    original = sentencepiece_tokenizer()
    original.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "OwnTokenizer", **REMOTE}))
    files = open_files(tmp_path, model_type=model_type, time_step_limit=[0.0, math.inf], **REMOTE)
    assert Tokenizer(files).encode("a day", add_special_tokens=True) == original.encode("a day")


def test_both_spellings_of_infinity_are_one_config(tmp_path):
    bare = open_files(tmp_path, time_step_limit=[0.0, math.inf]).config_hash()
    files = open_files(tmp_path, time_step_limit=[0.0, {"__float__": "Infinity"}])
    assert files.config() == {"time_step_limit": [0.0, math.inf]}
    assert files.config_hash() == bare
    assert open_files(tmp_path, time_step_limit=[0.0, 1.0]).config_hash() != bare
