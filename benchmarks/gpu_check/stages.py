"""What the check runs, the most telling first. A new family or feature adds its case here."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.gpu_check.cut_models import CUT_MODELS
from benchmarks.gpu_check.workload import RACES, RULE_CASES

_PYTEST = ["pytest", "-v", "--tb=short", "--no-summary", "--confcutdir=tests/worker", "-p", "no:cacheprovider"]
_PYTEST += ["-p", "benchmarks.gpu_check.pytest_plugin"]  # which shows the failures
# Each file of kernel tests, and the jobs that share it on a GPU. Compiling takes nearly all of their time.
_KERNEL_TESTS = {
    "products": 2,
    "quantized_kernels": 4,
    "expert_kernels": 4,
    "delta_net_kernels": 3,  # with Mamba2 and KDA
    "sparse_kernels": 2,
    "streams": 1,
    "kernels": 1,
    "long_attention": 1,
    "sampler": 1,
    "processed_logprobs": 1,
    "fp8_cache": 1,
}
_HUGE = "past_32_bits"  # tests that take 8 GiB, and so share one process
# Each small model compiles kernels of its own. Between them, these have every kind of layer and of code.
_FAMILIES = (
    *("qwen3_5_text", "gemma4-experts", "deepseek_v3", "gpt_oss", "gpt2"),
    *("nemotron_h", "deepseek_v4", "glm5_next", "qwen4_exp_text"),
    *("qwen3-int8", "gptq-8-act-order-v2", "gptq-qwen3-moe", "fp8-block-qwen3-moe", "mxfp4-gpt-oss"),
)
# There is time for only two by default. These have Mamba2, sparse attention, compressed KV and several streams.
_USUAL_CUT_MODELS = ("nemotron-3-nano", "deepseek-v4-flash")
_EXHAUSTIVE_TOO = ("-m", "")
# Each feature's files, and its tests there: those that take a GPU if there is one.
_FEATURES = {
    "images": (["images_and_adapters"], "test_in_triton and (gemma3 or qwen3_vl)"),
    "adapters": (["images_and_adapters"], "test_in_triton and (layers or llama or fused)"),
    "pooling": (["pooling"], "in_triton"),
    "drafts": (["draft_model", "recurrent_drafts"], "cuda or triton"),
    "mtp": (["mtp"], "cuda or triton"),
    "dflash": (["dflash"], "cuda or triton"),
    "chains": (["chains"], "cuda or triton"),
    "rollouts": (["processed_logprobs", "routed_experts"], "(transformers and triton) or preempted or host_memory"),
    "offload": (["offload"], ""),
    "new-weights": (["new_weights"], "in_triton"),
    "sleep": (["sleep"], ""),
}


class Job(NamedTuple):
    """One process of a stage."""

    stage: str
    arguments: list[str]  # of `python -m`
    part: str = ""
    peer: str = ""  # a module without which it is left out
    gib: float = 1.5  # of the GPU's memory, at its peak and with its CUDA context
    max_seconds: float = math.inf

    @property
    def title(self) -> str:
        return f"{self.stage}, {self.part}" if self.part else self.stage


def _module(name: str, *arguments: str) -> list[str]:
    return [f"benchmarks.gpu_check.{name}", *arguments]


def _tests(stage: str, part: str, files: Iterable[str], selection: str, *options: str, jobs: int = 1) -> list[Job]:
    arguments = [*_PYTEST, *(f"tests/worker/test_{file}.py" for file in files), "-k", selection, *options]
    if jobs == 1:
        return [Job(stage, arguments, part=part)]
    shares = (f"{index + 1}/{jobs}" for index in range(jobs))
    return [Job(stage, [*arguments, f"--part={share}"], part=f"{part} {share}".strip()) for share in shares]


def device_job(device: str) -> Job:
    """It runs before any stage, and alone: the others are planned by what it measures."""
    return Job("device", _module("limits", device))


def _rule_jobs(device: str) -> list[Job]:
    jobs = []
    for name, case in RULE_CASES[device].items():
        is_optional = name in CUT_MODELS and name not in _USUAL_CUT_MODELS
        jobs.append(Job("rule-more" if is_optional else "rule", _module("rule", device, name), part=name, gib=case.gib))
    return jobs


def _kernel_jobs(stage: str, device: str, dtype: str) -> list[Job]:
    # The interpreter runs each test in only one of the two 16-bit types.
    selection = f"triton-{dtype}" if device == "cuda" else "(triton-bfloat16 or triton-float16)"
    jobs = []
    for file, count in _KERNEL_TESTS.items():
        shares = count if device == "cuda" else 1
        jobs += _tests(stage, file, [file], f"{selection} and not {_HUGE}", *_EXHAUSTIVE_TOO, jobs=shares)
    (huge,) = _tests(stage, "huge offsets", _KERNEL_TESTS, f"{selection} and {_HUGE}")
    return [*jobs, huge._replace(gib=12)]


def _family_jobs(device: str) -> list[Job]:
    if device == "cpu":
        return _tests("families", "", ["models"], "triton and not ranks")
    return _tests("families", "", ["models"], " or ".join(f"[{name}-triton" for name in _FAMILIES), jobs=7)


def _feature_jobs() -> list[Job]:
    return [job for name, tests in _FEATURES.items() for job in _tests(name, "", *tests, *_EXHAUSTIVE_TOO)]


def _optional_jobs(device: str) -> list[Job]:
    return [
        *_tests("all-families", "in float32", ["models"], "triton and not ranks", jobs=14 if device == "cuda" else 1),
        *_tests("all-families", "in each type", ["gpu_runner"], "transformers", jobs=3),
        *_kernel_jobs("float16", device, dtype="float16"),
    ]


def checks(device: str) -> list[Job]:
    """These run side by side."""
    large = [
        *_rule_jobs(device),
        Job("logits", _module("logits", device), gib=22),
        Job("serve", _module("serve", device), gib=5),
    ]
    small = _kernel_jobs("kernels", device, dtype="bfloat16")
    # In turns, or the large ones would fill the GPU's memory and leave half of the cores idle.
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(large, small[::2], small[1::2]))
    return [
        *filter(None, in_turns),
        *_family_jobs(device),
        *_feature_jobs(),
        *_tests("graphs", "dense", ["gpu_runner"], "not transformers and not qwen2_moe and not launches_of"),
        *_tests("graphs", "experts", ["gpu_runner"], "not transformers and qwen2_moe"),
        *_tests("rounding", "", ["rounding"], "a_gpu_arrives"),
        Job("nccl", _module("ranks", device), gib=4, max_seconds=150),  # on one GPU it may well hang
        *_optional_jobs(device),
    ]


def timings(device: str) -> list[Job]:
    """These run one at a time."""
    jobs = []
    for name in RACES[device]:
        jobs.append(Job(f"race-{name}", _module("race", device, name, "octavo"), part="Octavo"))
        if device == "cuda":
            jobs.append(Job(f"race-{name}", _module("race", device, name, "vllm"), part="vLLM", peer="vllm"))
    return jobs + [Job("profile", _module("profile", device, kind), part=kind) for kind in ("dense", "experts")]


_RACES = [f"race-{name}" for name in RACES["cuda"]]
_OPTIONAL = {"rule-more", "all-families", "float16", "profile", *_RACES[1:]}
NAMES = [*dict.fromkeys(job.stage for job in checks("cuda") + timings("cuda")), "races"]


def chosen(named: list[str]) -> set[str]:
    """By default, the stages that fit in 8 minutes on an H100."""
    if not named:
        return set(NAMES) - _OPTIONAL
    return {*named, *(_RACES if "races" in named else ())}
