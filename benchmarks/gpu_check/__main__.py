"""Checks the GPU path and measures it, with no network: `python -m benchmarks.gpu_check cuda|cpu`.

Each stage is a process of its own, so that a fault on the device ends only that stage. The exit status says whether all
stages ran; a figure below its target is shown, and is not a failure.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTEST = ["pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "--confcutdir=tests/worker"]
SECONDS = {"cuda": 465, "cpu": 3600}


@dataclass
class Outcome:
    passed: bool
    figures: dict[str, float]


def run_stage(name: str, module: list[str], device: str, deadline: float) -> Outcome:
    packages = [ROOT, ROOT / "proto", ROOT / "runtime", ROOT / "sdk", *ROOT.glob("services/*")]
    path = os.pathsep.join([*map(str, packages), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OCTAVO_TEST_CUDA": "1" * (device == "cuda")}
    start, command = time.monotonic(), [sys.executable, "-u", "-m", *module]
    stage = subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    )
    try:
        output = stage.communicate(timeout=max(deadline - start, 0))[0]
    except subprocess.TimeoutExpired:
        os.killpg(stage.pid, signal.SIGKILL)
        output = stage.communicate()[0] + "\nout of time"
    lines, passed = output.splitlines(), stage.returncode == 0
    detail = ([f"  {lines[-1]}"] if module[0] == "pytest" else []) if passed else [f"  {line}" for line in lines[-40:]]
    print(f"{'ok' if passed else 'FAILED':7}{name} ({time.monotonic() - start:.0f} s)", *detail, sep="\n", flush=True)
    return Outcome(passed, {k: v for line in lines if line.startswith('{"') for k, v in json.loads(line).items()})


def correctness_stages(device: str) -> dict[str, list[str]]:
    types = ["bfloat16", "float16"] if device == "cuda" else ["float16"]
    stages = {
        f"{part} in {dtype}": [*PYTEST, f"tests/worker/test_{part}.py", "-k", f"triton-{dtype}"]
        for part in ("kernels", "quantized_kernels", "expert_kernels", "sampler")
        for dtype in types
    }
    models = [*PYTEST, "tests/worker/test_gpu_runner.py", "-k"]
    stages |= {
        f"{family} against transformers": [*models, f"transformers and {family}"]
        for family in ("llama", "gpt2", "qwen2_moe")
    }
    families = [*PYTEST, "tests/worker/test_models.py", "-k"]
    on_one_rank = "within and triton and not ranks"
    quantized = "(int8 or int4 or gptq or awq or compressed)"
    stages["families and ropes against transformers"] = [*families, f"{on_one_rank} and not {quantized}"]
    stages["quantized models against transformers"] = [*families, f"{on_one_rank} and {quantized}"]
    for name, selection in (("dense", "not qwen2_moe"), ("experts", "qwen2_moe")):
        stages[f"graphs against eager, {name}"] = [*models, f"not transformers and {selection}"]
    return stages


def summarize(
    ours: dict[str, float], invariant: dict[str, float], quantized: dict[str, float], baseline: dict[str, float]
) -> None:
    def share(used: str, limit: str) -> str:
        return f"{ours[used] / ours[limit]:.1%}"

    def cost(figure: str) -> str:
        return f"{1 - invariant[figure] / ours[figure]:.1%} less"

    def gain(name: str, figure: str) -> str:
        return f"{quantized[f'{name}_{figure}'] / ours[figure]:.2f} times the 16-bit rate"

    def after(context: str) -> str:
        return f"{ours[f'{context}_decode_rate']:.1f} tokens/s after {ours[f'{context}_context']} tokens"

    rows: dict[str, Callable[[], str]] = {
        "memory bandwidth": lambda: f"{ours['bandwidth'] / 1e9:.0f} GB/s",
        "matmul rate": lambda: f"{ours['matmul_rate'] / 1e12:.3g} TFLOP/s",
        "decode at batch 1": lambda: f"{ours['decode_rate']:.1f} tokens/s",
        "  of the bandwidth": lambda: f"{share('decode_bandwidth', 'bandwidth')} (target 75%)",
        "  with top-p": lambda: f"{ours['top_p_decode_rate']:.1f} tokens/s",
        "  at a medium context": lambda: after("medium"),
        "  at a long context": lambda: after("long"),
        "prefill": lambda: f"{ours['prefill_rate']:.0f} tokens/s",
        "  of the matmul rate": lambda: f"{share('prefill_matmul_rate', 'matmul_rate')} (target 55%)",
        "throughput": lambda: f"{ours['throughput']:.1f} output tokens/s",
        "  transformers": lambda: f"{baseline['throughput']:.1f} output tokens/s",
        "  ratio": lambda: f"{ours['throughput'] / baseline['throughput']:.3g} (target 14)",
        "idle between steps": lambda: f"{ours['idle_share']:.1%} (target under 5%)",
        "--batch-invariant decode": lambda: cost("decode_rate"),
        "--batch-invariant prefill": lambda: cost("prefill_rate"),
        "--batch-invariant throughput": lambda: cost("throughput"),
        **{
            f"{name} {figure}": partial(gain, name, f"{figure}_rate")
            for name in ("int8", "int4")
            for figure in ("decode", "prefill")
        },
    }
    for name, describe in rows.items():
        try:
            print(f"{name:30}{describe()}")
        except KeyError:
            print(f"{name:30}not measured")


def main(device: str) -> int:
    import torch

    if device not in SECONDS or (device == "cuda" and not torch.cuda.is_available()):
        raise SystemExit(f"torch has no device {device!r} here; DEVICE=cpu runs this check through the interpreter")
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the interpreter, at toy size: not GPU figures"
    print(f"torch {torch.__version__}, triton {version('triton')}, on {hardware}", flush=True)
    start = time.monotonic()

    def stage(name: str, module: list[str], share: float) -> Outcome:
        """`share` of the time may have gone by its end, so that a stage that hangs leaves some to the rest."""
        return run_stage(name, module, device, start + share * SECONDS[device])

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # mostly compiling
        checks = list(pool.map(lambda item: stage(*item, 0.33), correctness_stages(device).items()))
    timings = [
        stage("speed", ["benchmarks.gpu_check.speed", device, "default"], 0.56),
        stage("speed with --batch-invariant", ["benchmarks.gpu_check.speed", device, "invariant"], 0.76),
        stage("speed with int8 and int4", ["benchmarks.gpu_check.speed", device, "quantized"], 0.9),
        stage("transformers", ["benchmarks.gpu_check.baseline", device], 1.0),
    ]
    print()
    summarize(*(outcome.figures for outcome in timings))
    return not all(outcome.passed for outcome in checks + timings)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
