"""A grammar's text comes out as it is written, even where it spells an added token."""

import json
import random
import zlib

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

from octavo_proto.steps import GrammarSource
from octavo_runtime.model_files import ModelFiles
from octavo_worker.readouts.grammars import GrammarCompiler, Parser
from tests.support.servers import SMOL
from tests.support.tiny_models import sentencepiece_tokenizer

END = 2


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def generate(request):
    """From a grammar to the text and the tokens of a random way through it."""
    if request.param == "byte level":
        tokenizer = Tokenizer.from_file(f"{ModelFiles.open(SMOL).folder}/tokenizer.json")
    else:
        tokenizer = sentencepiece_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(["<filename>", "<|im_end|>", "[INST]"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>", "<\uff5cend\uff5c>")])
    packed = zlib.compress(tokenizer.to_str().encode(), level=1)
    compiler = GrammarCompiler(tokenizer.get_vocab_size())
    chance = random.Random(0)

    def generate(lark):
        source = GrammarSource(json.dumps({"grammars": [{"lark_grammar": lark}]}), b"key", packed, [END])
        parser = Parser(compiler.start(source), tokenizer.get_vocab_size())
        tokens = []
        while not parser.is_complete():
            allowed = np.unpackbits(parser.next_mask().view(np.uint8), bitorder="little").nonzero()[0]
            tokens.append(int(chance.choice(allowed)))
            parser.add(tokens[-1])
        text = tokenizer.decode([END, *tokens], skip_special_tokens=False).removeprefix(tokenizer.id_to_token(END))
        added = tokenizer.get_added_tokens_decoder()
        return text, [added[token].content for token in tokens if token in added]

    return generate


@pytest.mark.parametrize(
    "text", ["<think>ok</think>yes", "see <filename>", "a<|im_end|></s>b", "[INST][INST]", "\u00e9<\uff5cend\uff5c>"]
)
def test_text_that_spells_an_added_token_comes_in_ordinary_ones(generate, text):
    assert generate(f"start: {json.dumps(text)}") == (text, [])
    either, added = generate(f"start: /[xy]/ {json.dumps(text)} /[xy]/")
    assert (either[1:-1], added) == (text, [])


def test_a_token_that_the_grammar_names_is_still_that_token(generate):
    assert generate('start: "a" <filename> "<filename>" <think>') == (
        "a<filename><filename><think>",
        ["<filename>", "<think>"],
    )
