"""Tokenizers whose files transformers does not take as their models were trained."""

import base64
import json

import pytest
import transformers
from tokenizers import Regex, models, pre_tokenizers
from tokenizers import Tokenizer as Core

from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import ModelSource
from tests.support.tiny_models import sentencepiece_tokenizer

BOS, EOS = 1, 2


def open_tokenizer(folder, config, **flags):
    (folder / "config.json").write_text(json.dumps(config))
    return Tokenizer(ModelFiles.of_model(ModelSource(model=str(folder), **flags)))


def save_tokenizer(folder, adds_bos, **stated):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_bos_token = adds_bos
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))


@pytest.mark.parametrize("adds_bos", [True, False])
def test_an_embedder_gets_the_eos_that_only_its_settings_ask_for(tmp_path, adds_bos):
    save_tokenizer(tmp_path, adds_bos, add_eos_token=True)
    opening = [BOS] * adds_bos
    embedder = open_tokenizer(tmp_path, {"model_type": "mistral"}, runner="pooling")
    text = embedder.encode("a day", add_special_tokens=False)
    assert embedder.input_template(1).around([text])[0] == [*opening, *text, EOS]
    assert embedder.input_template(2).around([[7], [8]])[0] == [*opening, 7, EOS, *opening, 8, EOS]
    assert open_tokenizer(tmp_path, {"model_type": "mistral"}).encode("a day", True) == [*opening, *text]


@pytest.mark.parametrize(
    ("model_type", "stated", "opening"),
    [
        ("gemma4", {}, [BOS]),
        ("gemma4_unified", {}, [BOS]),
        ("llama", {"add_bos_token": True}, [BOS]),
        ("llama", {}, []),
    ],
)
def test_a_raw_prompt_gets_one_bos_if_its_model_needs_it(tmp_path, model_type, stated, opening):
    save_tokenizer(tmp_path, adds_bos=False, **stated)
    tokenizer = open_tokenizer(tmp_path, {"model_type": model_type})
    text = tokenizer.encode("a day", add_special_tokens=False)
    assert BOS not in text
    assert tokenizer.encode("a day", add_special_tokens=True) == [*opening, *text]
    assert tokenizer.encode("<s>a day", add_special_tokens=True).count(BOS) == 1


def test_only_mistrals_tokenizers_split_words_as_tekken_does(tmp_path):
    words = ["'T", "he", "'The", *map(str, range(100_000))]  # the library repairs only a large vocabulary
    core = Core(models.WordLevel({word: index for index, word in enumerate(words)}))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+"), behavior="isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.model.unk_token = "0"
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    assert open_tokenizer(tmp_path, {"model_type": "mistral3"}).encode("'The", False) == [2]
    assert open_tokenizer(tmp_path, {"model_type": "llama"}).encode("'The", False) == [0, 1]


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    special = ["<unk>", "<s>", "</s>", "<pad>"]
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    tekken = {
        "config": {"pattern": r"\S+|\s", "default_vocab_size": 261, "default_num_special_tokens": 4, "version": "v7"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = open_tokenizer(tmp_path, {"model_type": "mistral"})
    assert tokenizer.encode("ab", add_special_tokens=True) == [BOS, 260]
    assert tokenizer.transformers.eos_token_id == EOS
