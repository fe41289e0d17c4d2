"""Echo and prompt logprobs, as evaluation harnesses read them."""

import pytest

from tests.support.servers import SMOL
from tests.support.tiny_models import reference_logprobs

PROMPTS = [[1, *range(200, 310)], [1, 7, 9], [5]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_entry_for_each_token_and_the_first_null(tiny, tiny_llama, max_tokens):
    tables = reference_logprobs(tiny_llama, PROMPTS)
    for _ in range(2):  # the second time, the prompts are in the prefix cache
        reply = tiny.client.completions.create(
            model="tiny", prompt=PROMPTS, echo=True, logprobs=1, max_tokens=max_tokens
        )
        assert reply.usage.completion_tokens == len(PROMPTS) * max_tokens
        for choice, prompt, table in zip(reply.choices, PROMPTS, tables, strict=True):
            scores = choice.logprobs
            assert {len(scores.tokens), len(scores.token_logprobs), len(scores.text_offset)} == {
                len(prompt) + max_tokens
            }
            assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
            expected = [float(table[position, token]) for position, token in enumerate(prompt[1:])]
            assert scores.token_logprobs[1 : len(prompt)] == pytest.approx(expected, abs=1e-3)
            best = [max(top.values()) for top in scores.top_logprobs[1 : len(prompt)]]
            assert best == pytest.approx(table.max(-1).values[:-1].tolist(), abs=1e-3)


def test_echo_streams_as_it_reads_whole_and_offsets_point_at_the_tokens(smol):
    ask = {"model": SMOL, "prompt": "Tea, then toast", "echo": True, "logprobs": 0, "seed": 1, "n": 2, "max_tokens": 5}
    chunks = [chunk.choices[0] for chunk in smol.client.completions.create(**ask, stream=True)]
    for choice in smol.client.completions.create(**ask).choices:
        scores, own = choice.logprobs, [chunk for chunk in chunks if chunk.index == choice.index]
        assert choice.text.startswith(ask["prompt"])
        assert "".join(chunk.text for chunk in own) == choice.text == "".join(scores.tokens)
        assert [value for chunk in own for value in chunk.logprobs.token_logprobs] == scores.token_logprobs
        assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))


def test_prompt_logprobs_of_a_prompt_are_those_that_it_was_generated_with(tiny):
    (made,) = tiny.complete([5], logprobs=0, seed=1, ignore_eos=True, return_token_ids=True)["choices"]
    (scored,) = tiny.complete([5, *made["token_ids"]], prompt_logprobs=2, max_tokens=0)["choices"]
    entries = zip(made["token_ids"], scored["prompt_logprobs"][1:], strict=True)
    assert [entry[str(token)]["logprob"] for token, entry in entries] == made["logprobs"]["token_logprobs"]
    assert (scored["text"], scored["finish_reason"], scored["prompt_logprobs"][0]) == ("", "length", None)


@pytest.mark.parametrize(("keep", "kept"), [(3, 3), (-1, 120)])
def test_truncation_keeps_the_end(tiny, keep, kept):
    prompt = list(range(3, 300))
    (choice,) = tiny.complete(prompt, truncate_prompt_tokens=keep, max_tokens=8, return_token_ids=True)["choices"]
    assert choice["prompt_token_ids"] == prompt[-kept:]
