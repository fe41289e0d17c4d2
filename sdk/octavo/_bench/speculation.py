"""vLLM's `spec_decode_*` keys, from how far the server's counters moved during a load."""

from collections import Counter
from collections.abc import Sequence

from prometheus_client.samples import Sample

from octavo._bench.measure import Result


def _increase(name: str, before: Sequence[Sample], after: Sequence[Sample]) -> Counter[int]:
    """By position in a draft, summed over all engines. A counter with no positions has only position 0."""
    increase = Counter[int]()
    for sign, samples in (-1, before), (1, after):
        for sample in samples:
            if sample.name == f"vllm:spec_decode_num_{name}_total":
                increase[int(sample.labels.get("position", 0))] += sign * int(sample.value)
    return increase


def _engines(samples: Sequence[Sample]) -> set[frozenset[tuple[str, str]]]:
    return {frozenset(each.labels.items()) for each in samples if each.name == "vllm:spec_decode_num_drafts_total"}


def summary(before: Sequence[Sample], after: Sequence[Sample]) -> Result:
    """Empty if the server drafted nothing, or if an engine is missing from either reading."""
    names = "drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"
    *totals, by_position = (_increase(name, before, after) for name in names)
    drafts, drafted, accepted = (each.total() for each in totals)
    if _engines(before) != _engines(after) or min(drafts, drafted) <= 0:
        return {}
    return {
        "spec_decode_acceptance_rate": 100 * accepted / drafted,
        "spec_decode_acceptance_length": 1 + accepted / drafts,
        "spec_decode_num_drafts": drafts,
        "spec_decode_draft_tokens": drafted,
        "spec_decode_accepted_tokens": accepted,
        "spec_decode_per_position_acceptance_rates": [count / drafts for _, count in sorted(by_position.items())],
    }
