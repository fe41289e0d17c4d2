"""Latency against throughput, with a colour for each run and a marker for each load."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby
from operator import itemgetter
from typing import Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator
from matplotlib.typing import ColorType

from octavo._bench.measure import Result
from octavo._bench.report import load_name

_GENERATING = {"ttft": "Time to first token, ms", "tpot": "Time per token, ms", "itl": "Gap between tokens, ms"}
_STYLES: dict[str, Literal["solid", "dotted"]] = {"median": "solid", "p99": "dotted"}
_MARKERS = "os^DvP*X<>ph"


def _weight(load: Result) -> tuple[float, float]:
    return load["max_concurrency"] or math.inf, float(load["request_rate"])


def _runs(results: Sequence[Result], names_models: bool) -> dict[str, list[Result]]:
    """By their names in the legend."""
    runs: dict[str, list[Result]] = {}
    for result in results:
        name = result["label"] or "this run"
        runs.setdefault(f"{name} ({result['model_id']})" if names_models else name, []).append(result)
    return runs


def _curves(loads: Sequence[Result]) -> list[Sequence[Result]]:
    """Where the rate varies, each concurrency has a curve, since one through all loads would zigzag."""
    if len({load["request_rate"] for load in loads}) == 1:
        return [loads]
    return [list(curve) for _, curve in groupby(loads, key=itemgetter("max_concurrency"))]


def _failures(runs: Mapping[str, Sequence[Result]]) -> list[str]:
    """A load's times are those of its successes, so one that was mostly refused would pass for fast."""
    return [
        f"{name}, {load_name(load)}: {load['failed']} failed"
        for name, loads in runs.items()
        for load in loads
        if load.get("failed")
    ]


def _draw_run(
    axes: Axes, loads: Sequence[Result], speed: str, metric: str, colour: ColorType, markers: Mapping[str, str]
) -> None:
    for statistic, style in _STYLES.items():
        key = f"{statistic}_{metric}_ms"
        shown = sorted((load for load in loads if load.get(key)), key=_weight)  # 0 stands for no samples
        for curve in _curves(shown):
            axes.plot([load[speed] for load in curve], [load[key] for load in curve], color=colour, linestyle=style)
        fill = "full" if statistic == "median" else "none"
        for load in shown:
            axes.plot(load[speed], load[key], color=colour, marker=markers[load_name(load)], fillstyle=fill)


@matplotlib.rc_context({"text.parse_math": False})  # a $ in a label is text
def draw(results: Sequence[Result], path: str) -> None:
    if all("output_throughput" in result for result in results):
        speed, speed_label, panels = "output_throughput", "Output tokens per second", _GENERATING
    else:
        speed, speed_label, panels = "total_token_throughput", "Tokens per second", {"e2el": "Latency, ms"}
    models = dict.fromkeys(result["model_id"] for result in results)
    runs = _runs(results, names_models=len(models) > 1)
    markers = dict(zip(dict.fromkeys(map(load_name, sorted(results, key=_weight))), cycle(_MARKERS)))
    palette = matplotlib.colormaps["tab10"] if len(runs) <= 10 else matplotlib.colormaps["turbo"].resampled(len(runs))
    figure = Figure(figsize=(2 + 3.5 * len(panels), 4.5), layout="constrained")
    figure.suptitle(", ".join(models), wrap=True)
    for axes, (metric, label) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for number, loads in enumerate(runs.values()):
            _draw_run(axes, loads, speed, metric, palette(number), markers)
        axes.update_datalim([(0, 1)], updatey=False)
        if axes.dataLim.ymax > 10 * axes.dataLim.ymin > 0:  # a long tail would flatten the medians
            axes.set_yscale("log")
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
            axes.yaxis.set_major_formatter("{x:g}")
        else:
            axes.update_datalim([(0, 0)])
            axes.set_ylim(0, None)
        axes.set(xlabel=speed_label, ylabel=label, xlim=(0, None))
        axes.grid(alpha=0.3)
    keys = [(name, Line2D([], [], color=palette(number), linewidth=4)) for number, name in enumerate(runs)]
    keys += [(name, Line2D([], [], color="grey", linestyle=style)) for name, style in _STYLES.items()]
    keys += [(name, Line2D([], [], color="grey", linestyle="", marker=marker)) for name, marker in markers.items()]
    keys += [(note, Line2D([], [], color="red", linestyle="", marker="x")) for note in _failures(runs)]
    figure.legend([line for _, line in keys], [name for name, _ in keys], loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, bbox_inches="tight")  # it grows to hold the legend
