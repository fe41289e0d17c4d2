"""What the check runs, the most telling first. A new family or feature adds its case here."""

from typing import NamedTuple

_PYTEST = ["pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "--confcutdir=tests/worker"]
_KERNEL_TESTS = ("kernels", "long_attention", "quantized_kernels", "expert_kernels", "sampler")
_QUANTIZED = "(int8 or int4 or fp8 or gptq or awq or compressed)"


class Job(NamedTuple):
    """One process of a stage."""

    stage: str
    arguments: list[str]  # of `python -m`
    part: str = ""
    peer: str = ""  # a module without which it is left out

    @property
    def title(self) -> str:
        return f"{self.stage}, {self.part}" if self.part else self.stage


def _module(name: str, *arguments: str) -> list[str]:
    return [f"benchmarks.gpu_check.{name}", *arguments]


def _tests(stage: str, part: str, file: str, selection: str) -> Job:
    return Job(stage, [*_PYTEST, f"tests/worker/test_{file}.py", "-k", selection], part=part)


def device_job(device: str) -> Job:
    """It runs before any stage, and alone: the targets are shares of what it measures."""
    return Job("device", _module("limits", device))


def checks(device: str) -> list[Job]:
    """These run side by side."""
    jobs = [
        Job("logits", _module("logits", device)),
        Job("serve", _module("serve", device)),
        Job("nccl", _module("ranks", device)),
    ]
    if device == "cuda":  # so that Triton's cache is warm when the timings start
        jobs += [
            Job(job.stage, [*job.arguments, "--compile-only"], part="compiling")
            for job in timings(device)
            if job.arguments[0] == _module("speed")[0]
        ]
    for dtype in ["bfloat16", "float16"] if device == "cuda" else ["float16"]:
        jobs += [
            _tests("kernels", part=f"{file} in {dtype}", file=file, selection=f"triton-{dtype}")
            for file in _KERNEL_TESTS
        ]
    for family in ("llama", "gpt2", "qwen2_moe"):
        jobs.append(_tests("families", part=family, file="gpu_runner", selection=f"transformers and {family}"))
    on_one_rank = "within and triton and not ranks"
    return [
        *jobs,
        _tests("families", part="dense", file="models", selection=f"{on_one_rank} and not {_QUANTIZED}"),
        _tests("families", part="quantized", file="models", selection=f"{on_one_rank} and {_QUANTIZED}"),
        _tests("graphs", part="dense", file="gpu_runner", selection="not transformers and not qwen2_moe"),
        _tests("graphs", part="experts", file="gpu_runner", selection="not transformers and qwen2_moe"),
    ]


def timings(device: str) -> list[Job]:
    """These run one at a time."""

    def speed(case: str) -> Job:
        return Job(case, _module("speed", device, case))

    return [
        speed("speed"),
        speed("int4"),
        speed("fp8"),
        Job("vllm", _module("peers", device, "vllm"), peer="vllm"),
        speed("experts"),
        speed("invariant"),
        speed("int8"),
        Job("transformers", _module("peers", device, "transformers")),
        Job("flashinfer", _module("attention", device), peer="flashinfer"),
    ]


NAMES = list(dict.fromkeys(job.stage for job in checks("cpu") + timings("cpu")))
