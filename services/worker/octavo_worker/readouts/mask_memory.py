"""A limit on the memory of a tenant's parsers. llguidance has none for them together, and one can take 150 MB."""

import resource
import threading
from collections import defaultdict
from weakref import WeakKeyDictionary

MAX_BYTES_A_TENANT = 1 << 30
_SMALL_BYTES = 4 << 20  # a parser that holds less is never failed
TOO_LARGE = (
    f"the grammar takes too much memory: those of a tenant may take {MAX_BYTES_A_TENANT >> 20} MiB as they run. "
    "Shorten the text that it prescribes, or send fewer such requests at once"
)

_lock = threading.Lock()
_holdings: defaultdict[str, WeakKeyDictionary[object, int]] = defaultdict(WeakKeyDictionary)


def touched_bytes() -> int:
    """All memory that this thread was the first to touch. What it reuses does not grow the process."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


def may_hold(tenant: str, holder: object, num_bytes: int) -> bool:
    """The bytes count against the tenant for as long as the holder exists."""
    if num_bytes < _SMALL_BYTES:
        return True
    with _lock:
        _holdings[tenant][holder] = num_bytes
        return sum(_holdings[tenant].values()) <= MAX_BYTES_A_TENANT
