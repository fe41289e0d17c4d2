"""The figures as a table, beside the targets for an H100. A figure below its target is shown, and is no failure."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from benchmarks.gpu_check.record import Figures


class Row(NamedTuple):
    label: str
    value: Callable[[], object]  # raises KeyError if its stage has not run
    form: str
    target: str = ""


def _rows(figures: Figures) -> Iterator[Row]:
    def get(job: str, name: str, unit: float = 1) -> Callable[[], float]:
        return lambda: figures[job][name] / unit

    def ratio(job: str, name: str, to_job: str, to_name: str = "") -> Callable[[], float]:
        return lambda: figures[job][name] / figures[to_job][to_name or name]

    of_bandwidth = partial(ratio, to_job="device", to_name="bandwidth")
    of_matmul = partial(ratio, to_job="device", to_name="matmul_rate")
    of_default = partial(ratio, to_job="speed")
    rate = "{:.1f} tokens/s"

    yield Row("device", lambda: figures["device"]["name"], "{}")
    yield Row("memory bandwidth", get("device", "bandwidth", unit=1e9), "{:.0f} GB/s")
    yield Row("matmul rate", get("device", "matmul_rate", unit=1e12), "{:.3g} TFLOP/s")
    yield Row("logprobs' error", get("logits", "error"), "{:.2g}")
    yield Row("  transformers' own, in 16 bits", get("logits", "transformers_error"), "{:.2g}")
    yield Row("decode", get("speed", "decode_rate"), rate)
    yield Row("  of the bandwidth", of_bandwidth("speed", "decode_bandwidth"), "{:.1%}", target="80%")
    yield Row("  with top-p", get("speed", "top_p_decode_rate"), rate)
    yield Row("  after a long prompt", get("speed", "long_decode_rate"), rate)
    for length, target in (("short", "65%"), ("medium", ""), ("long", "50%")):
        yield Row(f"{length} prompts", get("speed", f"{length}_prompt_rate"), rate)
        yield Row("  of the matmul rate", of_matmul("speed", f"{length}_prompt_flops"), "{:.1%}", target=target)
    yield Row("a short prompt's step", get("speed", "prompt_step_seconds", unit=1e-3), "{:.1f} ms")
    yield Row("  with a long decode", get("speed", "mixed_step_seconds", unit=1e-3), "{:.1f} ms")
    yield Row("throughput", get("speed", "throughput"), rate)
    yield Row("  idle between steps", get("speed", "idle_share"), "{:.1%}", target="under 5%")
    yield Row("transformers' throughput", get("transformers", "throughput"), rate)
    yield Row("  Octavo's over it", ratio("speed", "throughput", "transformers"), "{:.3g}", target="14")
    for name in ("throughput", "one_client_rate", "long_request_rate"):
        yield Row(f"vLLM's {name}", get("vllm", name), rate)
        yield Row("  Octavo's over it", ratio("speed", name, "vllm"), "{:.2f}")
    for job, target in (("int4", "2.2"), ("fp8", "1.5"), ("int8", "")):
        yield Row(f"{job} decode", get(job, "decode_rate"), rate)
        yield Row("  over 16 bits", of_default(job, "decode_rate"), "{:.2f}", target=target)
        yield Row(f"{job} short prompts", get(job, "short_prompt_rate"), rate)
        yield Row("  over 16 bits", of_default(job, "short_prompt_rate"), "{:.2f}")
    for name in ("decode_rate", "short_prompt_rate", "long_prompt_rate", "throughput"):
        yield Row(f"--batch-invariant {name}", get("invariant", name), rate)
        yield Row("  of the default", of_default("invariant", name), "{:.1%}", target="90%")
    yield Row("experts: decode", get("experts", "decode_rate"), rate)
    yield Row("experts: short prompts", get("experts", "short_prompt_rate"), rate)
    yield Row("experts: throughput", get("experts", "throughput"), rate)
    for step in ("prompt", "decode"):
        yield Row(f"attention in a {step}, over flashinfer's", get("flashinfer", f"{step}_speedup"), "{:.2f}")


def lines(figures: Figures) -> Iterator[str]:
    for row in _rows(figures):
        with suppress(KeyError):
            target = f" (target {row.target})" if row.target else ""
            yield f"{row.label:44}{row.form.format(row.value())}{target}"
    for step in ("decode", "prompt"):
        if costliest := figures.get("speed", {}).get(f"costliest_in_{step}"):
            yield f"the costliest kernels in a {step}"
            yield from (f"  {share:6.1%} {name[:100]}" for name, share in costliest.items())
