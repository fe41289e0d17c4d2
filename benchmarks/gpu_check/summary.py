"""The figures as a table, beside the targets for an H100. A figure below its target is shown, and is no failure."""

from collections.abc import Iterator

from benchmarks.gpu_check.record import Figures
from benchmarks.gpu_check.workload import RACES

_LOADS = {
    "one_client": "one client",
    "medium_prompt": "an 8k prompt",
    "many_clients": "64 clients",
    "long_prompt": "a 32k prompt",
}
# Octavo's rate over vLLM's.
_DENSE_TARGETS = {"one_client": 1.1, "medium_prompt": 1.0, "many_clients": 1.25, "long_prompt": 1.0}
_TARGETS = dict.fromkeys(("fp8", "int4"), dict.fromkeys(_LOADS, 1.1))
_TARGETS |= dict.fromkeys(("30b", "gemma", "gpt-oss"), _DENSE_TARGETS | {"one_client": 1.5})
_DECODES = {"decode": "greedily", "truncated_decode": "with top-k and top-p", "long_decode": "after a long prompt"}
# A job, its figure, the label, the unit and the format.
_SINGLE_FIGURES = [
    ("device", "bandwidth", "memory bandwidth", 1e9, "{:.0f} GB/s"),
    ("device", "matmul_rate", "matmul rate", 1e12, "{:.3g} TFLOP/s"),
    ("logits", "error", "logprobs' error", 1, "{:.2g}"),
    ("logits", "transformers_error", "  transformers' own, in 16 bits", 1, "{:.2g}"),
]


def _race_lines(figures: Figures, race: str) -> Iterator[str]:
    ours = figures.get(f"race-{race}, Octavo", {})
    theirs = figures.get(f"race-{race}, vLLM", {})
    targets = _TARGETS.get(race, _DENSE_TARGETS)
    if loads := [load for load in _LOADS if load in ours]:
        yield f"{f'race-{race}, in tokens/s':34}{'Octavo':>10}{'vLLM':>10}{'ratio':>8}{'target':>8}"
    for load in loads:
        line = f"  {_LOADS[load]:32}{ours[load]:10,.1f}"
        if load in theirs:
            ratio = ours[load] / theirs[load]
            yield f"{line}{theirs[load]:10,.1f}{ratio:8.2f}{targets[load]:8.2f}{'  below' * (ratio < targets[load])}"
        else:
            yield f"{line}{'-':>10}{'-':>8}{targets[load]:8.2f}"


def _profile_lines(figures: Figures, kind: str) -> Iterator[str]:
    found = figures.get(f"profile, {kind}", {})
    for name, label in _DECODES.items():
        if name in found:
            yield f"{kind}, decoding {label}: {found[name]:.1f} tokens/s"
    for step in ("decode", "prompt"):
        if costliest := found.get(f"costliest_in_{step}"):
            yield f"{kind}, the costliest kernels in a {step}"
            yield from (f"  {share:6.1%} {name[:100]}" for name, share in costliest.items())


def lines(figures: Figures) -> Iterator[str]:
    yield f"{'device':34}{figures['device']['name']}"
    for job, name, label, unit, form in _SINGLE_FIGURES:
        if name in figures.get(job, {}):
            yield f"{label:34}{form.format(figures[job][name] / unit)}"
    for race in RACES["cuda"]:
        yield from _race_lines(figures, race)
    for kind in ("dense", "experts"):
        yield from _profile_lines(figures, kind)
