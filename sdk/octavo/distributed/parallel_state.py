"""Freeing a model's memory, under vLLM's name."""

import gc

__all__ = ["cleanup_dist_env_and_memory"]


def cleanup_dist_env_and_memory() -> None:
    """Return once every model that the program has dropped is gone, even one that was in a reference cycle.

    A model's memory is in its own processes, which end when its object is collected.
    """
    gc.collect()
