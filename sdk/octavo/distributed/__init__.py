"""Under the name of vLLM's module."""

from octavo.distributed.parallel_state import cleanup_dist_env_and_memory

__all__ = ["cleanup_dist_env_and_memory"]
