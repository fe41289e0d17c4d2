"""The working tree gives the release's tokens and logprobs, to the bit, or else no stream moves between the two."""

import json
import os
import signal
from pathlib import Path

import pytest

from checks.compat.deployment import Deployment
from checks.compat.trees import Tree, models, on_both, tree
from checks.compat.workload import BRIEF, SAMPLING, answer, assert_same

CASES = json.loads((models() / "cases.json").read_text())
RANKS = {"one_rank": 1, "two_ranks": 2}
INTERPRETED = [("mistral", "one_rank"), ("qwen3-int4", "one_rank"), ("gptq-mixed-with-head", "two_ranks")]
INTERPRETER = ("--device", "interpreter", "--enforce-eager", "--max-num-batched-tokens", "8", "--max-model-len", "64")


def without_token_ranks(value):
    """Two tokens whose logprobs are within the tolerance of each other may change places."""
    if isinstance(value, dict):
        return {key: without_token_ranks(inner) for key, inner in value.items() if key != "rank"}
    return [without_token_ranks(inner) for inner in value] if isinstance(value, list) else value


def compare(
    case: str,
    ranks: str,
    workload: dict[str, dict],
    flags: tuple[str, ...] = (),
    tolerance: float = 0,
    with_token_ranks: bool = True,
) -> None:
    def serve(side: Tree) -> dict:
        with Deployment(models() / CASES[case]["model"]) as deployment:
            worker_flags = [*CASES[case]["flags"], *flags]
            deployment.start_replica(engine=side, worker=side, ranks=RANKS[ranks], worker_flags=worker_flags)
            return answer(deployment.start_gateway(side), workload)

    old, new = on_both(serve)
    assert_same(old if with_token_ranks else without_token_ranks(old), new, tolerance=tolerance)


def has_integer_codes(case: str) -> bool:
    config = json.loads((models() / CASES[case]["model"] / "config.json").read_text())
    is_quantized = "quantization_config" in config or "--quantization" in CASES[case]["flags"]
    return is_quantized and "fp8" not in case


def has_bfloat16_products() -> bool:
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and "avx512_bf16" in cpu.read_text()


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("case", CASES)
def test_cpu(case, ranks):
    flags = ("--no-cpu-bfloat16",)
    if has_integer_codes(case):  # they multiply rounded activations, and the release's did not
        flags += ("--dtype", "float32")  # a bfloat16 cache would round a small difference into a large one
        compare(case=case, ranks=ranks, workload=BRIEF, flags=flags, tolerance=2e-3, with_token_ranks=False)
    else:
        compare(case=case, ranks=ranks, workload=SAMPLING, flags=flags)


@pytest.mark.skipif(not has_bfloat16_products(), reason="this CPU lacks AVX512-BF16")
def test_bfloat16_products():
    compare(case="bfloat16", ranks="one_rank", workload=SAMPLING, flags=("--cpu-bfloat16",))


@pytest.mark.parametrize(("case", "ranks"), INTERPRETED)
def test_interpreter(case, ranks):
    """The Triton kernels add in another order than the release's."""
    compare(case=case, ranks=ranks, workload=BRIEF, flags=INTERPRETER, tolerance=1e-4)


@pytest.mark.parametrize("gateway", ["old", "new"])
@pytest.mark.parametrize(
    ("flags", "tokens"), [(INTERPRETER, 60), (("--quantization", "int8"), 2000)], ids=["triton", "quantized"]
)
def test_no_stream_moves_to_kernels_that_round_differently(gateway, flags, tokens):
    with Deployment(models() / "llama") as deployment:
        doomed = deployment.start_replica(engine=tree("old"), worker=tree("old"), worker_flags=flags)
        client = deployment.start_gateway(tree(gateway), replicas=2, flags=["--hold-timeout", 3])
        chunks = client.stream({"prompt": [5], "max_tokens": tokens, "ignore_eos": True, "logprobs": 0})
        next(chunks)
        os.kill(doomed.ranks[0].pid, signal.SIGSTOP)  # or it would finish while the other replica starts
        deployment.start_replica(engine=tree("new"), worker=tree("new"), index=1, worker_flags=flags)
        deployment.wait_until(lambda: client.metric("octavo_replicas_ready") == 2)
        doomed.engine.kill()
        with pytest.raises(AssertionError, match="has its weights"):
            list(chunks)
