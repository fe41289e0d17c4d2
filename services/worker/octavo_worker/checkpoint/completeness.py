# SHIM: this whole file
from octavo_worker.models.completeness import check_all_read, check_has_head

__all__ = ["check_all_read", "check_has_head"]
