from collections.abc import Sequence

from octavo._bench.measure import Percentiles, Result

_ROW = "{:>16}{:>7}{:>8}{:>10}{:>26}{:>26}"
HEADER = "\n".join(
    [
        _ROW.format("", "", "", "output", "first token, ms", "per token, ms"),
        _ROW.format("load", "done", "failed", "tokens/s", "p50 / p90 / p99", "p50 / p90 / p99"),
    ]
)


def load_name(concurrency: int | None, rate: float | None) -> str:
    return ", ".join(([f"{rate:g}/s"] if rate else []) + ([f"{concurrency} at once"] if concurrency else []))


def _spread(percentiles: Percentiles) -> str:
    return " / ".join(f"{value:.{int(value < 100)}f}" for value in percentiles.values()) or "-"


def row(result: Result) -> str:
    counts = result.completed, sum(result.errors.values()), f"{result.output_tokens_per_second:.1f}"
    spreads = map(_spread, (result.time_to_first_token_ms, result.time_per_output_token_ms))
    return _ROW.format(load_name(result.max_concurrency, result.request_rate), *counts, *spreads)


def plot(results: Sequence[Result], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    panels = {"time_to_first_token_ms": "Time to first token, ms", "time_per_output_token_ms": "Time per token, ms"}
    for axes, (measure, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        points = [(result, getattr(result, measure)) for result in results if getattr(result, measure)]
        speeds = [result.output_tokens_per_second for result, _ in points]
        for rank in ("p50", "p99"):
            axes.plot(speeds, [spread[rank] for _, spread in points], marker="o", label=rank)
        for speed, (result, spread) in zip(speeds, points, strict=True):
            name = load_name(result.max_concurrency, result.request_rate)
            axes.annotate(name, (speed, spread["p50"]), (4, -12), textcoords="offset points", fontsize=8)
        axes.margins(0.2)  # room for the labels
        axes.set(xlabel="Output tokens per second", ylabel=label, xlim=(0, None), ylim=(0, None))
        axes.legend()
    figure.savefig(path)
