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


def compare(
    case: str, ranks: str, workload: dict[str, dict], flags: tuple[str, ...] = (), tolerance: float = 0
) -> None:
    def serve(side: Tree) -> dict:
        with Deployment(models() / CASES[case]["model"]) as deployment:
            worker_flags = [*CASES[case]["flags"], *flags]
            deployment.start_replica(engine=side, worker=side, ranks=RANKS[ranks], worker_flags=worker_flags)
            return answer(deployment.start_gateway(side), workload)

    old, new = on_both(serve)
    assert_same(old, new, tolerance=tolerance)


def has_bfloat16_products() -> bool:
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and "avx512_bf16" in cpu.read_text()


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("case", CASES)
def test_cpu(case, ranks):
    compare(case=case, ranks=ranks, workload=SAMPLING, flags=("--no-cpu-bfloat16",))


@pytest.mark.skipif(not has_bfloat16_products(), reason="this CPU lacks AVX512-BF16")
def test_bfloat16_products():
    compare(case="bfloat16", ranks="one_rank", workload=SAMPLING, flags=("--cpu-bfloat16",))


@pytest.mark.parametrize(("case", "ranks"), INTERPRETED)
def test_interpreter(case, ranks):
    """The Triton kernels add in another order than the release's."""
    compare(case=case, ranks=ranks, workload=BRIEF, flags=INTERPRETER, tolerance=1e-4)


@pytest.mark.parametrize("gateway", ["old", "new"])
def test_no_stream_moves_from_the_releases_worker(gateway):
    """Its Triton kernels round differently, and its hash of the weights only samples them."""
    with Deployment(models() / "llama") as deployment:
        doomed = deployment.start_replica(engine=tree("old"), worker=tree("old"), worker_flags=INTERPRETER)
        client = deployment.start_gateway(tree(gateway), replicas=2, flags=["--hold-timeout", 3])
        chunks = client.stream({"prompt": [5], "max_tokens": 60, "ignore_eos": True, "logprobs": 0})
        next(chunks)
        os.kill(doomed.ranks[0].pid, signal.SIGSTOP)  # or it would finish while the other replica starts
        deployment.start_replica(engine=tree("new"), worker=tree("new"), index=1, worker_flags=INTERPRETER)
        deployment.wait_until(lambda: client.metric("octavo_replicas_ready") == 2)
        doomed.engine.kill()
        with pytest.raises(AssertionError, match="has its weights"):
            list(chunks)
