"""The detokenizer and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo_api.text.tokenization.detokenizer import Detokenizer, StopStrings
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles
from tests.support.servers import SMOL

texts = st.text("Monday,T .\n龘🦜ř", min_size=1, max_size=20)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, tiny_llama):
    return Tokenizer(ModelFiles.open(SMOL if request.param == "byte-level" else tiny_llama))


@given(prompt=texts, continuation=texts)
def test_prompt_and_pieces_join_to_the_whole_decode(tokenizer, prompt, continuation):
    before, after = tokenizer.encode(prompt, True), tokenizer.encode(continuation, False)
    detokenizer = Detokenizer(tokenizer, before, tokenizer.special_ids)
    pieces = "".join(map(detokenizer.add, after))
    assert "\ufffd" not in pieces
    assert detokenizer.flush() == ""
    assert tokenizer.decode(before) + pieces == tokenizer.decode(before + after)
    assert b"".join(map(tokenizer.token_bytes, after)).decode() == pieces


def test_bytes_that_are_never_completed_come_out_at_the_end(tokenizer):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("a", False), ())
    assert "".join(map(detokenizer.add, tokenizer.encode("🦜", False)[:-1])).strip() == ""
    assert set(detokenizer.flush()) == {"\ufffd"}


def test_a_skipped_special_token_does_not_swallow_the_next_space(tokenizer):
    tokens = [*tokenizer.encode("a", False), 2, *tokenizer.encode("a b", False)[1:]]
    for skip, expected in ((tokenizer.special_ids, " b"), ((), tokenizer.token_text(2) + " b")):
        assert "".join(map(Detokenizer(tokenizer, tokens[:1], skip).add, tokens[1:])) == expected


def test_the_output_finishes_a_character_that_the_prompt_began(tokenizer):
    tokens = tokenizer.encode("a🦜", False)
    assert Detokenizer(tokenizer, tokens[:-1], ()).add(tokens[-1]) == "🦜"


words = st.text("ab", min_size=1, max_size=4)


@given(st.lists(words, max_size=8), st.lists(words, min_size=1, max_size=3), st.booleans())
def test_text_ends_at_the_first_stop_string_however_it_is_split(pieces, stops, include_stop):
    text, matcher, sent = "".join(pieces), StopStrings(stops, include_stop), ""
    for piece in pieces:
        sent += "" if matcher.matched else matcher.add(piece)
    sent += matcher.flush()
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    if end is None:
        assert (sent, matcher.matched) == (text, None)
    else:
        assert sent + ("" if include_stop else matcher.matched) == text[:end]
