"""Every method of speculation gives the tokens and the logprobs' bits of a worker that does not speculate."""

from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import transformers
from tokenizers import Tokenizer

from tests.support import drafts, probes
from tests.support.adapters import save_adapter
from tests.support.guided import END, Run, masks_in_time
from tests.support.methods import METHODS, PATTERN, A, C, save_for
from tests.support.shapes.basic import TOKENIZER_SIZE
from tests.support.tiny_models import save_model

FLAGS = {"max_model_len": 64}
PROMPT = [1, A, C, C, A, A, C, A, 270, A, C, A]
LIKELY = {"logit_bias": {A: 30.0, C: 30.0}}
TEMPERATURES = [
    {"temperature": 0, "frequency_penalty": 0.2},
    {"temperature": 0.7, "top_p": 0.95, "repetition_penalty": 1.01},
    {"temperature": 3.0, "top_k": 3},
]
GRAMMARS = [{"grammar": f"start: /{PATTERN}/", "temperature": temperature} for temperature in (0, 2.0)]
CASES = {"at any temperature": TEMPERATURES, "under a grammar": GRAMMARS, "preempted": [*TEMPERATURES[1:], GRAMMARS[1]]}


def finished(worker, model, case, **capacity):
    """Each request runs to the end of the context."""
    run = Run(worker, model, **capacity)
    for index, style in enumerate(CASES[case]):
        prompt = PROMPT[index:]
        run.add(index, FLAGS["max_model_len"] - len(prompt), prompt=prompt, **LIKELY, **style)
    with masks_in_time():
        return run.finish()


def _case(method):
    return method if method in ("auto", "dspark") else pytest.param(method, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module", params=[_case(method) for method in METHODS])
def saved(request, tmp_path_factory):
    model, config = save_for(request.param, tmp_path_factory.mktemp("method"))
    plain = probes.load(model, **FLAGS)
    return SimpleNamespace(model=model, config=config, expected=cache(lambda case: finished(plain, model, case)))


def test_no_bit_changes(saved, draft_tokens):
    worker = probes.load(saved.model, **FLAGS, speculative_config=saved.config)

    def check(case, **capacity):
        found, expected = finished(worker, saved.model, case, **capacity), saved.expected(case)
        assert (found.tokens, found.logprobs, found.failed) == (expected.tokens, expected.logprobs, {}), case
        assert 0 < found.accepted < found.scheduler._totals.draft_tokens, case
        return found.scheduler._totals

    check("at any temperature")
    check("under a grammar")
    with drafts.at_random():
        assert check("preempted", num_blocks=7).preemptions


@pytest.mark.exhaustive
def test_no_bit_changes_with_an_adapter(saved, draft_tokens, tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(saved.model, experts_implementation="eager")
    save_adapter(reference, tmp_path, target_modules=["q_proj", "o_proj"])
    request = {"prompt": PROMPT, "new_tokens": 24, "allowed": [A, C], "adapters": [tmp_path], "others": [PROMPT[:4]]}
    expected, found = (
        probes.trace(probes.load(saved.model, enable_lora=True, speculative_config=config), **request)
        for config in ("none", saved.config)
    )
    assert found == expected
    drafted, accepted = draft_tokens()
    assert 0 < accepted < drafted


@pytest.mark.parametrize("num_blocks", [64, 14])
def test_long_drafts_in_a_large_batch_stay_within_their_blocks(tiny_llama, draft_tokens, num_blocks):
    """A large batch leaves each request few spare KV slots, and a full pool none."""

    def finish(config):
        worker = probes.load(tiny_llama, max_model_len=128, speculative_config=config)
        run = Run(worker, tiny_llama, num_blocks=num_blocks)
        for index in range(4):
            run.add(index, 100, prompt=[1, 270 + index, *[A] * (20 + index)], logit_bias={A: 6.0}, temperature=0)
        return run.finish()

    expected = finish("none")
    with patch("octavo_engine.scheduling.scheduler._MAX_LOOKAHEAD", 8):
        found = finish({"method": "ngram"})
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
    assert found.accepted > 100


@pytest.mark.parametrize("ids", ["{}", "{0}-{0}"])
def test_a_draft_may_hold_an_ordinary_token_that_the_grammar_names_by_its_id(tmp_path, draft_tokens, ids):
    """As DeepSeek's tool calls do."""
    save_model(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    word = max(range(END + 1, TOKENIZER_SIZE), key=lambda token: len(tokenizer.decode([token]).encode()))
    grammar = f'start: ("a" <[{ids.format(word)}]> /[ac]/)+'

    def finish(config):
        run = Run(probes.load(tmp_path, **FLAGS, speculative_config=config), tmp_path)
        with masks_in_time():
            return run.add(0, 40, grammar=grammar, logit_bias={END: -100.0}).finish()

    expected, found = finish("none"), finish({"method": "ngram"})
    assert (found.tokens, found.logprobs, found.failed) == (expected.tokens, expected.logprobs, {})
    assert found.scheduler._totals.draft_tokens
