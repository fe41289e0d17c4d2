"""The working tree gives the release's tokens and logprobs, to the bit."""

import json
from pathlib import Path

import pytest

from checks.compat.deployment import Deployment
from checks.compat.trees import Tree, models, on_both
from checks.compat.workload import BRIEF, SAMPLING, answer, assert_same

CASES = json.loads((models() / "cases.json").read_text())
RANKS = {"one_rank": 1, "two_ranks": 2}
INTERPRETED = [("mistral", "one_rank"), ("qwen3-int4", "one_rank"), ("gptq-mixed-with-head", "two_ranks")]


def compare(case: str, ranks: str, workload: dict[str, dict], flags: tuple[str, ...] = ()) -> None:
    def serve(tree: Tree) -> dict:
        with Deployment(models() / CASES[case]["model"]) as deployment:
            worker_flags = [*CASES[case]["flags"], *flags]
            deployment.start_replica(engine=tree, worker=tree, ranks=RANKS[ranks], worker_flags=worker_flags)
            return answer(deployment.start_gateway(tree), workload)

    assert_same(*on_both(serve))


def has_bfloat16_products() -> bool:
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and "avx512_bf16" in cpu.read_text()


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("case", CASES)
def test_cpu(case, ranks):
    compare(case=case, ranks=ranks, workload=SAMPLING)


@pytest.mark.skipif(not has_bfloat16_products(), reason="this CPU lacks AVX512-BF16")
def test_bfloat16_products():
    compare(case="bfloat16", ranks="one_rank", workload=SAMPLING, flags=("--cpu-bfloat16",))


@pytest.mark.parametrize(("case", "ranks"), INTERPRETED)
def test_interpreter(case, ranks):
    flags = ("--device", "interpreter", "--enforce-eager", "--max-num-batched-tokens", "8", "--max-model-len", "64")
    compare(case=case, ranks=ranks, workload=BRIEF, flags=flags)
