"""What the check runs, the most telling first. A new family or feature adds its case here."""

from collections.abc import Iterable
from typing import NamedTuple

_PYTEST = ["pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "--confcutdir=tests/worker"]
_KERNEL_TESTS = ("kernels", "long_attention", "fp8_cache", "quantized_kernels", "expert_kernels", "sampler")
_HUGE = "past_32_bits"  # tests that take 8 GiB, and so share one process
_QUANTIZED = "(int8 or int4 or fp8 or gptq or awq or compressed or modelopt or mxfp4)"
_EXPERTS = "(moe or mixtral or oss or gemma4-experts or next or deepseek or minimax)"
_FORMATS = {
    "other formats": "(int8 or int4 or fp8 or modelopt or mxfp4) and not compressed",
    "gptq and awq": "(gptq or awq)",
    "compressed": "compressed",
}


class Job(NamedTuple):
    """One process of a stage."""

    stage: str
    arguments: list[str]  # of `python -m`
    part: str = ""
    peer: str = ""  # a module without which it is left out
    time_share: float = 0.35  # of the whole run, at most, so that a job that hangs leaves some to the rest

    @property
    def title(self) -> str:
        return f"{self.stage}, {self.part}" if self.part else self.stage


def _module(name: str, *arguments: str) -> list[str]:
    return [f"benchmarks.gpu_check.{name}", *arguments]


def _tests(stage: str, part: str, files: Iterable[str], selection: str) -> Job:
    return Job(stage, [*_PYTEST, *(f"tests/worker/test_{file}.py" for file in files), "-k", selection], part=part)


def device_job(device: str) -> Job:
    """It runs before any stage, and alone: the targets are shares of what it measures."""
    return Job("device", _module("limits", device))


def _kernel_jobs(device: str) -> list[Job]:
    dtypes = ["bfloat16", "float16"] if device == "cuda" else ["float16"]
    jobs = [
        _tests("kernels", f"{file} in {dtype}", files=[file], selection=f"triton-{dtype} and not {_HUGE}")
        for dtype in dtypes
        for file in _KERNEL_TESTS
    ]
    return [*jobs, _tests("kernels", "huge offsets", files=_KERNEL_TESTS, selection=f"triton-{dtypes[0]} and {_HUGE}")]


def _family_jobs(device: str) -> list[Job]:
    selections = {"dense": f"not {_QUANTIZED}", "quantized": _QUANTIZED}
    if device == "cuda":  # there it runs every model, which would take one process too long
        kinds = {"dense": selections["dense"]} | _FORMATS
        selections = {name: f"{kind} and not {_EXPERTS}" for name, kind in kinds.items()}
        selections |= {f"{name} experts": f"{kind} and {_EXPERTS}" for name, kind in kinds.items()}
    jobs = [
        _tests("families", name, files=["models"], selection=f"within and triton and not ranks and {selection}")
        for name, selection in selections.items()
    ]
    return jobs + [
        _tests("families", family, files=["gpu_runner"], selection=f"transformers and {family}")
        for family in ("llama", "gpt2", "qwen2_moe")
    ]


def _compiling_jobs(device: str) -> list[Job]:
    """So that Triton's cache is warm when the timings start."""
    return [
        Job(job.stage, [*job.arguments, "--compile-only"], part="compiling")
        for job in timings(device)
        if device == "cuda" and job.arguments[0] == _module("speed")[0]
    ]


def checks(device: str) -> list[Job]:
    """These run side by side."""
    return [
        Job("logits", _module("logits", device)),
        Job("serve", _module("serve", device)),
        Job("nccl", _module("ranks", device), time_share=0.2),  # on one GPU it may well hang
        _tests("graphs", "dense", files=["gpu_runner"], selection="not transformers and not qwen2_moe"),
        _tests("graphs", "experts", files=["gpu_runner"], selection="not transformers and qwen2_moe"),
        *_kernel_jobs(device),
        *_compiling_jobs(device),
        *_family_jobs(device),
    ]


def timings(device: str) -> list[Job]:
    """These run one at a time."""

    def speed(case: str) -> Job:
        return Job(case, _module("speed", device, case))

    return [
        speed("speed"),
        speed("int4"),
        speed("fp8"),
        speed("invariant"),
        speed("experts"),
        Job("transformers", _module("peers", device, "transformers")),
        Job("vllm", _module("peers", device, "vllm"), peer="vllm"),
        speed("int8"),
        Job("flashinfer", _module("attention", device), peer="flashinfer"),
    ]


NAMES = list(dict.fromkeys(job.stage for job in checks("cpu") + timings("cpu")))
