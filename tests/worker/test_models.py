"""Every family, rope type and quantized format against transformers at every position, decoded ones too.

They run on both kinds of kernel, on one rank and two. The interpreter takes seconds for a case, so most of its cases
are left to `make test-exhaustive`. With OCTAVO_TEST_ALL_INTERPRETED set, that interprets every one.
"""

import os
from functools import cache

import numpy as np
import pytest
import torch

from octavo_worker.checkpoint.quantization.rounding import quantize
from octavo_worker.kernels.interface import Code
from tests.support import probes
from tests.support.ranks import on_two_ranks
from tests.support.reference import expanded
from tests.support.shapes.basic import GEMMA4_EXPERTS, GEMMA4_SMALL
from tests.support.tiny_models import (
    EXPERT_FAMILIES,
    EXPERT_SAMPLES,
    NESTED,
    SAMPLE_TOKENS,
    SAMPLES,
    SHAPES,
    random_model,
)

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
TRITON = {"device": "cuda" if ON_GPU else "interpreter", "enforce_eager": not ON_GPU}
TRITON |= {"max_num_batched_tokens": 256 if ON_GPU else 64}
# A prompt, and the tokens to generate. The window is 5, and the ropes' original context 64, which the interpreter is
# too slow to go past. Every prompt crosses a page and hits the cache, for which a state needs 40 tokens.
REQUESTS = {"cpu": (list(range(3, 73)), 5), "triton": (list(range(3, 203)), 20) if ON_GPU else (list(range(3, 21)), 2)}
INTERPRETED_RECURRENT_PROMPT = list(range(3, 43))

_ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 300.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    "yarn": {"rope_type": "yarn", "factor": 64.0, **_ORIGINAL},
    "yarn-tuned": {"rope_type": "yarn", "factor": 64.0, "beta_fast": 4.0, "truncate": False, **_ORIGINAL}
    | {"mscale": 0.7, "mscale_all_dim": 0.3},
}
# A family, changes to its config, and the quantization.
RANDOM = {family: (family, {}, None) for family in (*SHAPES, *NESTED)}
GEMMA4_SIZES = {"gemma4-experts": GEMMA4_EXPERTS, "gemma4-small": GEMMA4_SMALL}
RANDOM |= {name: ("gemma4_text", changes, None) for name, changes in GEMMA4_SIZES.items()}
RANDOM |= {name: ("llama", {"rope_parameters": rope}, None) for name, rope in ROPES.items()}
RANDOM |= {
    f"{family}-{kind}": (family, {}, kind)
    for family in ("qwen3", "gpt2", "qwen2_moe", "granitemoe")
    for kind in ("int8", "int4", "fp8")
}
# The CPU rounds the inputs of integer products to 16 bits. A random delta net has heads whose output is near zero, and
# their norm would magnify that rounding tenfold, were its epsilon small. Rounding transformers' inputs too does not
# make up for it, since the two would not round every input the same way.
_STEADY = {"rms_norm_eps": 1.0, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
RANDOM |= {"qwen3_next-int8": ("qwen3_next", _STEADY, "int8"), "deepseek_v3-fp8": ("deepseek_v3", {}, "fp8")}
FORMATS = {folder.name: folder for samples in (SAMPLES, EXPERT_SAMPLES) for folder in sorted(samples.iterdir())}
CASES = [*RANDOM, *FORMATS]
WITH_EXPERTS = [name for name, (family, _, _) in RANDOM.items() if family in (*EXPERT_FAMILIES, "qwen3_vl_moe")]
WITH_EXPERTS += ["gemma4-experts"]
WITH_EXPERTS += [name for name, folder in FORMATS.items() if folder.parent == EXPERT_SAMPLES]

ONE, TWO, DEALT = "one_rank", "two_ranks", "two_ranks_expert_parallel"
QUICKLY_INTERPRETED = [("mistral", ONE), ("qwen3-int4", ONE), ("compressed-fp8", ONE), ("granitemoe", ONE)]
QUICKLY_INTERPRETED += [("gptq-mixed-with-head", TWO)]
# The other ropes and formats differ from these only before the kernels see them, which the CPU's cases cover.
_DEEP = {"gemma4-small": ONE, "gemma4-experts": TWO, "qwen3_5_text": ONE, "qwen3_next": TWO, "deepseek_v3": DEALT}
_DEEP |= {"minimax_m2": TWO, "ministral3": ONE, "glm4_moe": ONE}  # each takes half a minute, so it runs in one way
_DEEP |= {"nemotron_h": ONE, "glm_moe_dsa": TWO, "deepseek_v4": ONE, "glm5_next": ONE, "qwen4_exp_text": ONE}
_WITH_THEIR_KERNELS = ("gemma4_text", "gemma4_unified_text", "qwen3_5_moe_text", "glm4_moe_lite", "deepseek_v32")
_WITH_THEIR_KERNELS += ("qwen4_text", "qwen4_moe_text")
_SHALLOW = [family for family in SHAPES if family not in (*_DEEP, *_WITH_THEIR_KERNELS)]
EXHAUSTIVELY_INTERPRETED = [(family, ONE) for family in _SHALLOW] + list(_DEEP.items())
# Between them, these divide every kind of layer. The CPU's cases divide every family.
EXHAUSTIVELY_INTERPRETED += [("gpt2", TWO), ("qwen2_moe", TWO), ("gpt_oss", DEALT)]
EXHAUSTIVELY_INTERPRETED += [("granitemoe-int8", ONE), ("compressed-fp8-granite-moe", ONE), ("awq-qwen2-moe", ONE)]
EXHAUSTIVELY_INTERPRETED += [("gptq-act-order-mixtral", TWO), ("qwen2_moe-fp8", TWO), ("modelopt-mixed-qwen3-moe", TWO)]
EXHAUSTIVELY_INTERPRETED += [("mxfp4-gpt-oss", ONE)]
INTERPRETS_ALL = bool(os.environ.get("OCTAVO_TEST_ALL_INTERPRETED"))


def runs_every_way(name, kind):
    return name in (*SHAPES, *GEMMA4_SIZES, *_DEEP) or (kind == "cpu" and name in (*NESTED, *WITH_EXPERTS))


def matrix():
    runs = [(name, ONE) for name in CASES]
    if not ON_GPU:  # one GPU cannot hold two ranks
        # Ranks divide a nested text model as they do the same one alone.
        runs += [(name, TWO) for name in CASES if name not in NESTED or name in ("qwen3_5", "glm5_next")] + [
            (name, DEALT) for name in WITH_EXPERTS
        ]
    for kind in ("cpu", "triton"):
        for name, ranks in runs:
            # Cases that share a run must stay in one process.
            marks = [pytest.mark.xdist_group(name if ranks == ONE else "ranks")]
            if kind == "cpu" or ON_GPU or (name, ranks) in QUICKLY_INTERPRETED:
                yield pytest.param(name, kind, ranks, marks=marks)
            elif INTERPRETS_ALL or (name, ranks) in EXHAUSTIVELY_INTERPRETED:
                yield pytest.param(name, kind, ranks, marks=[*marks, pytest.mark.exhaustive])


@torch.no_grad()
def round_in_place(model, quantization):
    for name, weight in model.named_parameters():
        is_table = any(part in name for part in ("embed_tokens", "wte", "lm_head"))
        stays_dense = name.endswith(("wpe.weight", "gate.weight", "router.weight")) or any(
            part in name for part in ("conv1d", "in_proj_ba", "kv_b_proj")
        )
        code = Code.UINT8 if is_table else {"int8": Code.UINT8, "int4": Code.UINT4, "fp8": Code.FLOAT8}[quantization]
        if weight.dim() >= 2 and not stays_dense:
            weight = weight.T if ".c_" in name else weight.flatten(0, -2)
            weight.copy_(expanded(quantize(weight, code), code))


class Runs:
    """Runs each case once, whichever tests ask. The ranks run all their selected cases in one go."""

    def __init__(self, folders, wanted):
        self._folders = folders
        self._for_two_ranks = [case for case in wanted if case[2] != ONE]
        self._found = {}
        self._saved = cache(self._save)

    def traces(self, name, kind, ranks):
        if ranks == ONE and (name, kind, ranks) not in self._found:
            self._found[name, kind, ranks] = probes.traces(**self._job(name, kind, ranks))
        elif ranks != ONE and self._for_two_ranks:
            cases, self._for_two_ranks = self._for_two_ranks, []
            jobs = {str(case): self._job(*case) for case in cases}
            results = on_two_ranks(jobs, self._folders.mktemp("ranks"), timeout=1200)
            self._found |= {case: results[str(case)] for case in cases}
        return self._found[name, kind, ranks]

    @torch.no_grad()
    def expected(self, name, tokens):
        """The logprobs after each token. For a format, only those after SAMPLE_TOKENS are stored."""
        if name in FORMATS:
            assert tokens[: len(SAMPLE_TOKENS)] == SAMPLE_TOKENS
            return np.load(FORMATS[name] / "logprobs.npy")
        model, _ = self._saved(name)
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    def _job(self, name, kind, ranks):
        flags = (TRITON if kind == "triton" else {}) | {"enable_expert_parallel": ranks == DEALT}
        job = {"every_way": runs_every_way(name, kind)}
        if name in FORMATS:
            if job["every_way"]:  # on past a page, so that it can hit the cache
                job |= {"prompt": SAMPLE_TOKENS + list(range(3, 18)), "new_tokens": 3, "allowed": []}
            else:  # the last of the tokens whose logprobs are stored is decoded, by force
                job |= {"prompt": SAMPLE_TOKENS[:-1], "new_tokens": 2, "allowed": SAMPLE_TOKENS[-1:]}
            return job | {"model": FORMATS[name], "flags": flags}
        prompt, new_tokens = REQUESTS[kind]
        if (
            kind == "triton"
            and not ON_GPU
            and name.startswith(("qwen3_5", "qwen3_next", "nemotron", "glm5", "qwen4", "deepseek_v4"))
        ):
            prompt = INTERPRETED_RECURRENT_PROMPT
        job |= {"prompt": prompt, "new_tokens": new_tokens, "allowed": []}
        return job | {"model": self._saved(name)[1], "flags": flags | {"quantization": RANDOM[name][2]}}

    def _save(self, name):
        family, changes, quantization = RANDOM[name]
        model = random_model(family, **changes)
        folder = self._folders.mktemp(name)
        model.save_pretrained(folder)
        if quantization:
            round_in_place(model, quantization)
        return model, folder


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    items = [item for item in request.session.items if item.path == request.path and "runs" in item.fixturenames]
    selected = [item.callspec.params for item in items]
    return Runs(tmp_path_factory, dict.fromkeys((case["name"], case["kind"], case["ranks"]) for case in selected))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "kind", "ranks"), list(matrix()))
def test_every_position_is_within_1e_3_of_transformers(runs, name, kind, ranks):
    alone = runs.traces(name, kind, ranks)["alone"]
    found = np.array(alone["logprobs"][: len(SAMPLE_TOKENS) if name in FORMATS else None])
    expected = runs.expected(name, alone["tokens"][:-1])
    print(f"{name}, {kind}, {ranks}: logprobs differ by at most {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0, equal_nan=False)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "kind", "ranks"), [case for case in matrix() if runs_every_way(*case.values[:2])])
def test_the_same_bits_alone_batched_chunked_cached_and_resumed(runs, name, kind, ranks):
    assert "cached" in runs.traces(name, kind, ranks)
    probes.assert_same_every_way(runs.traces(name, kind, ranks))
