"""Printing a vector, under vLLM's name."""

from collections.abc import Sequence

__all__ = ["print_embeddings"]

_VALUES_SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [str(value) for value in embeds[:_VALUES_SHOWN]]
    if len(embeds) > _VALUES_SHOWN:
        shown.append("...")
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
