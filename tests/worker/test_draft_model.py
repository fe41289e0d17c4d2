"""A draft model must change nothing but the number of steps."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_worker.kernels.transfers import Event
from octavo_worker.settings import SpeculativeConfig
from tests.support import in_process, probes
from tests.support.shapes.basic import VOCAB_SIZE
from tests.support.tiny_models import edit_config, edit_tensors, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
STYLES = [
    Sampling(temperature=0),
    Sampling(temperature=0.7, top_k=5, seed=1, logprobs=2),
    Sampling(temperature=1, top_p=0.9, seed=2, frequency_penalty=0.1),
    Sampling(temperature=1, seed=3, bad_words=[[5]]),
]
# The last is longer than one pass of the draft model.
REQUESTS = [(list(range(3, 3 + length)), 40, style) for length, style in zip((1, 17, 9, 5), STYLES, strict=True)]
REQUESTS += [(list(range(3, 200)), 40, STYLES[0])]


def with_draft(model, draft, **flags):
    return probes.load(model, speculative_config={"model": str(draft), "quantization": "int4"}, **flags)


@pytest.mark.parametrize(
    ("family", "draft_family", "device"),
    [("llama", None, "cpu"), ("gemma3_text", None, "cpu"), ("qwen3_next", "llama", "cpu")]
    + [("llama", None, "cuda")] * ON_GPU,
)
def test_the_same_tokens_and_logprobs(tmp_path, draft_tokens, family, draft_family, device):
    model = save_model(tmp_path / "model", family)
    draft = save_model(tmp_path / "draft", draft_family) if draft_family else model
    expected = in_process.generate(probes.load(model, device=device), REQUESTS)
    worker = with_draft(model, draft, device=device)
    assert in_process.generate(worker, REQUESTS) == expected
    drafted, accepted = draft_tokens()
    assert drafted > accepted >= (0 if draft_family else 20)
    worker[0].reset()
    assert len(set(worker[0].readout._speculators[0]._free_pages)) == 2048


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * ON_GPU)
def test_ngram_drafts_leave_the_same_tokens_and_logprobs(tmp_path, draft_tokens, device):
    """With two tokens to choose from, the text repeats itself, and half of the draft tokens are accepted."""
    model = save_model(tmp_path)
    styles = [Sampling(temperature=9, seed=seed, allowed_tokens=[7, 8], logprobs=2) for seed in range(2)]
    requests = [([7, 8, 7, 7], 100, style) for style in styles]
    expected = in_process.generate(probes.load(model, device=device), requests)
    worker = probes.load(model, device=device, speculative_config={"method": "ngram", "prompt_lookup_min": 1})
    assert in_process.generate(worker, requests) == expected
    drafted, accepted = draft_tokens()
    assert drafted > accepted > 10


@pytest.mark.parametrize("kind", ["cpu", pytest.param("triton", marks=pytest.mark.exhaustive)])
def test_a_model_is_always_right_about_itself(tmp_path, draft_tokens, kind):
    triton = {"device": "cuda" if ON_GPU else "interpreter", "enforce_eager": not ON_GPU}
    model = save_model(tmp_path)
    worker = probes.load(model, speculative_config={"model": model}, **triton if kind == "triton" else {})
    in_process.generate(worker, [([3, 4, 5], 60 if kind == "cpu" else 8, STYLES[2])])
    drafted, accepted = draft_tokens()
    assert drafted == accepted > 3


def test_rejected_tokens_leave_nothing_in_the_drafts_cache(tiny_llama, draft_tokens, monkeypatch):
    """The model drafts for itself, and each draft's second token is spoilt. So each first one must be accepted."""
    worker = probes.load(tiny_llama, speculative_config={"model": tiny_llama})
    speculator = worker[0].readout._speculators[0]
    counts, propose = [], speculator.propose

    def spoiling(openings):
        made = propose(openings)
        history, verifier = speculator._history, speculator._verifier
        for (row, opening), count in zip(openings.items(), made, strict=True):
            second = opening.length - int(verifier.num_rejected[row.index]) * verifier.is_ahead + 1
            history[row.index, second : second + count - 1] ^= 1
            counts.append(count)
        return made

    monkeypatch.setattr(speculator, "propose", spoiling)
    requests = [([3, 4, 5], 90, STYLES[2]), ([9], 70, STYLES[1])]
    assert in_process.generate(worker, requests) == in_process.generate(probes.load(tiny_llama), requests)
    assert draft_tokens() == [sum(counts), sum(map(bool, counts))]
    assert sum(count > 1 for count in counts) > 30


@pytest.mark.parametrize("draft_tokens", ["ahead"], indirect=True)
@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_a_step_is_launched_before_the_drafts_of_the_last_are_read(tiny_llama, draft_tokens, monkeypatch, method):
    """An event that is never done stands in for a slow device."""
    request = (list(range(3, 9)), 400, Sampling(temperature=1, seed=1, logprobs=1, allowed_tokens=[7, 8]))
    expected = in_process.generate(probes.load(tiny_llama), [request])
    worker = (
        with_draft(tiny_llama, tiny_llama)
        if method == "draft_model"
        else probes.load(tiny_llama, speculative_config=None)
    )
    launched, waited, launch = [], [], worker[0].launch

    def watching(step):
        launched.append(launch(step))
        if len(launched) > 1 and launched[-2].result.drafted:
            waited.append(not launched[-2].readers)
        return launched[-1]

    monkeypatch.setattr(Event, "is_done", lambda _: False)
    monkeypatch.setattr(worker[0], "launch", watching)
    assert in_process.generate(worker, [request]) == expected
    drafted, accepted = draft_tokens()
    assert drafted > accepted > 20
    assert len(waited) > 20
    assert not any(waited)


def test_a_start_gives_the_cpus_kernels_no_padding_token(tiny_llama):
    speculator = with_draft(tiny_llama, tiny_llama)[0].readout._speculators[0]
    assert speculator._inputs.tokens(1).positions.tolist() == [0]


def test_a_draft_too_large_to_pay_is_warned_of(tiny_llama, caplog):
    probes.load(tiny_llama, speculative_config={"model": str(tiny_llama), "quantization": "int4"})
    assert "will seldom draft" not in caplog.text
    probes.load(tiny_llama, speculative_config={"model": str(tiny_llama)})
    assert "will seldom draft" in caplog.text


def test_a_config_that_is_not_json_is_told_so():
    with pytest.raises(ValueError, match="it must be none or JSON"):
        SpeculativeConfig.model_validate("mtp")


@pytest.mark.parametrize("draft_is_padded", [True, False])
def test_a_draft_may_have_other_padding(tiny_llama, tmp_path, draft_tokens, draft_is_padded):
    padded = shutil.copytree(tiny_llama, tmp_path / "padded")
    tensors = load_file(padded / "model.safetensors")
    tables = ("lm_head.weight", "model.embed_tokens.weight")
    edit_tensors(padded, {name: torch.nn.functional.pad(tensors[name], (0, 0, 0, 64)) for name in tables})
    edit_config(padded, vocab_size=VOCAB_SIZE + 64)
    model, draft = (tiny_llama, padded) if draft_is_padded else (padded, tiny_llama)
    expected = in_process.generate(probes.load(model), REQUESTS[:2])
    assert in_process.generate(with_draft(model, draft), REQUESTS[:2]) == expected
    assert draft_tokens()[1] > 0


def test_a_draft_that_cannot_serve_is_refused_by_name(tiny_llama, tmp_path):
    renumbered = Path(shutil.copytree(tiny_llama, tmp_path / "renumbered"))
    tokenizer = json.loads((renumbered / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["a"] += 1
    (renumbered / "tokenizer.json").write_text(json.dumps(tokenizer))
    for draft, words in [
        (save_model(tmp_path / "smaller", vocab_size=99), "smaller has another vocabulary: it has 99 tokens"),
        (renumbered, "renumbered has another vocabulary: its tokenizer.json"),
        (save_model(tmp_path / "hybrid", "qwen3_next"), "hybrid has a recurrent state"),
        (tmp_path / "absent", "--speculative-config: .*absent"),
    ]:
        with pytest.raises(StartupError, match=words):
            probes.load(tiny_llama, speculative_config={"model": str(draft)})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"method": "eagle"}, "eagle is not implemented"),
        ({"method": "suffix"}, "suffix is not implemented"),
        ({"method": "eagle3"}, 'eagle3 needs a "model"'),
        ({"method": "draft_model"}, 'draft_model needs a "model"'),
        ({"method": "mtp", "rejection_sample_method": "synthetic"}, "rejection_sample_method"),
        ({"method": "ngram", "model": "a"}, 'ngram takes no "model"'),
    ],
)
def test_a_config_names_one_method(fields, words):
    with pytest.raises(ValueError, match=words):
        SpeculativeConfig(**fields)
