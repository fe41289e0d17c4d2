"""Whole models through the GPU's path: on a GPU if asked, and otherwise interpreted, with stand-in graphs."""

import os
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from octavo_proto.steps import Sampling
from tests.support.in_process import generate, load
from tests.support.shapes.basic import GEMMA4_EXPERTS
from tests.support.tiny_models import EXPERT_FAMILIES, SHAPES, reference_logprobs, save_model

ON_GPU = bool(os.environ.get("OCTAVO_TEST_CUDA"))
FLAGS = {"device": "cuda" if ON_GPU else "interpreter", "kv_cache_memory_bytes": "16M", "max_num_seqs": 5}
FLAGS["max_num_batched_tokens"] = 600 if ON_GPU else 12
# Three and then five running requests are padded, and the longest prompt is chunked.
PROMPTS = [[7], [9, 8, 7], list(range(10, 30))] + [list(range(5, 300)), list(range(300, 0, -1))] * ON_GPU
NEW_TOKENS = 40 if ON_GPU else 3
FAMILIES = ["llama", "gpt2", "qwen2_moe"]
if ON_GPU:
    CASES = [(family, dtype) for family in FAMILIES for dtype in ("float32", "float16", "bfloat16")]
else:
    CASES = [("llama", "float16"), ("gpt2", "bfloat16"), ("qwen2_moe", "float32")]

# The interpreter warns of arithmetic on the experts' rows for padding, which hold anything.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_against_transformers(tmp_path, family, dtype):
    # In 16 bits a near tie may pick another expert, which no tolerance covers. So there a token takes them all.
    takes_all_experts = family in EXPERT_FAMILIES and dtype != "float32"
    changes = {"num_experts_per_tok": SHAPES[family]["num_experts"]} if takes_all_experts else {}
    model = save_model(tmp_path, family, **changes)
    tolerance = {"float32": 1e-3, "float16": 5e-2, "bfloat16": 0.4}[dtype]
    results = generate(load(model, dtype=dtype, **FLAGS), [(p, NEW_TOKENS, Sampling(logprobs=5)) for p in PROMPTS])
    sequences = [
        prompt + [output.token for output in outputs] for prompt, outputs in zip(PROMPTS, results, strict=True)
    ]
    for outputs, reference in zip(results, reference_logprobs(model, sequences), strict=True):
        for output, expected in zip(outputs, reference[-NEW_TOKENS - 1 : -1], strict=True):
            assert output.token == output.logprobs.top_tokens[0]
            assert expected[output.token] >= expected.max() - 2 * tolerance
            assert output.logprobs.top_logprobs == pytest.approx(
                expected[output.logprobs.top_tokens].tolist(), abs=tolerance
            )


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_padded_graphs_in_a_batch_give_the_bits_of_eager_steps_alone(tmp_path, family):
    flags = FLAGS | {"dtype": "bfloat16" if ON_GPU else "float16"}
    sampling = Sampling(seed=1, temperature=1.0, top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=2)
    model = save_model(tmp_path, family, **{} if ON_GPU else {"num_hidden_layers": 1})
    requests = [(prompt, NEW_TOKENS, sampling) for prompt in PROMPTS]
    together = generate(load(model, **flags), requests)
    eager = load(model, enforce_eager=True, **flags)
    for outputs, request in zip(together, requests, strict=True):
        (alone,) = generate(eager, [request])
        assert [(o.token, o.logprobs) for o in outputs] == [(o.token, o.logprobs) for o in alone]


@pytest.mark.parametrize(
    ("family", "changes", "most"),
    [("llama", {}, 8), ("gpt2", {}, 8), ("qwen3_moe", {}, 9), ("gpt_oss", {}, 9), ("gemma4_text", GEMMA4_EXPERTS, 11)],
)
def test_the_launches_of_a_layer_for_one_token(tmp_path, monkeypatch, family, changes, most):
    from octavo_worker.kernels.triton.launch import Kernel

    model = save_model(tmp_path, family, **changes)
    runner, _ = load(model, **FLAGS | {"dtype": "bfloat16", "enforce_eager": True, "max_num_batched_tokens": 1})
    launched = []
    monkeypatch.setattr(Kernel, "_launch", lambda kernel, grid, **_: launched.append(kernel._name))
    with RecordingTorch(launched):
        runner._forward(1)
    once_a_step = ("plan_attention", "new_zeros")
    launched = [name for name in launched if name not in once_a_step]
    starts = [index for index, name in enumerate(launched) if name == "attend"]
    print(launched[starts[0] : starts[1]])
    assert max(end - start for start, end in pairwise(starts)) == most


class RecordingTorch(TorchDispatchMode):
    """Lists the operations that would launch a kernel."""

    def __init__(self, launched):
        super().__init__()
        self._launched = launched

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name):
            self._launched.append(name)
        return function(*arguments, **options or {})


if ON_GPU:

    @pytest.mark.parametrize("family", FAMILIES)
    def test_launching_steps_never_waits_for_the_device(tmp_path, family):
        worker = load(save_model(tmp_path, family), **FLAGS)
        launch = worker[0].launch

        def strict_launch(step):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(step)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        worker[0].launch = strict_launch
        sampling = Sampling(temperature=1.0, logit_bias={3: 1.0}, logprobs=2)
        assert all(len(outputs) == 20 for outputs in generate(worker, [(prompt, 20, sampling) for prompt in PROMPTS]))
