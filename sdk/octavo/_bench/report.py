"""The table on the terminal."""

import math

from octavo._bench.measure import RANKS, Result

_COUNTS = "{:>16}{:>6}{:>7}{:>10}"
_SPREAD = "{:>23}"
_GENERATING = {"ttft": "first token, ms", "tpot": "per token, ms", "itl": "between tokens, ms"}


def load_name(result: Result) -> str:
    rate, concurrency = float(result["request_rate"]), result["max_concurrency"]
    parts = ([f"{rate:g}/s"] if math.isfinite(rate) else []) + ([f"{concurrency} at once"] if concurrency else [])
    return ", ".join(parts) or "all at once"


def header(generates: bool) -> str:
    titles = list(_GENERATING.values()) if generates else ["latency, ms"]
    top = _COUNTS.format("", "", "", "output" if generates else "input") + "".join(map(_SPREAD.format, titles))
    ranks = _SPREAD.format(" / ".join(f"p{rank}" for rank in RANKS))
    bottom = _COUNTS.format("load", "done", "failed", "tokens/s") + ranks * len(titles)
    return f"{top}\n{bottom}" + ("" if generates else f"{'texts/s':>10}")


def _spread(result: Result, metric: str) -> str:
    values = [result[f"p{rank}_{metric}_ms"] for rank in RANKS]
    text = " / ".join(f"{value:.{int(value < 100)}f}" for value in values) if any(values) else "-"
    return _SPREAD.format(f" {text}")


def row(result: Result) -> str:
    if "output_throughput" in result:
        speed, rest = result["output_throughput"], "".join(_spread(result, metric) for metric in _GENERATING)
    else:
        speed = result["total_token_throughput"]
        rest = f"{_spread(result, 'e2el')}{result['input_sequence_throughput']:>10.1f}"
    lines = [_COUNTS.format(load_name(result), result["completed"], result["failed"], f"{speed:.1f}") + rest]
    if cached := result["total_cached_tokens"]:
        lines.append(f"  {cached} of {result['total_input_tokens']} prompt tokens came from the cache")
    if (goodput := result.get("request_goodput")) is not None:
        lines.append(f"  {goodput:.2f} of {result['request_throughput']:.2f} requests a second met the objectives")
    if (rate := result.get("spec_decode_acceptance_rate")) is not None:
        lines.append(f"  {rate:.0f}% of {result['spec_decode_draft_tokens']} draft tokens were accepted")
    lines += [f"  {count} failed: {why}" for why, count in result["error_counts"].items()]
    return "\n".join(lines)
