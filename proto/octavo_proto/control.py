"""What administrators have changed: adapters, the weights, a pause. Every gateway and every engine holds a copy.

Each key keeps the entry with the highest stamp. So copies agree in whatever order the entries reach them.
"""

from collections.abc import Mapping

from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb

WEIGHTS = "weights"
PAUSE = "pause"
# These two entries have no value. Their stamps say when each cache was last reset.
PREFIX_CACHE = "prefix cache"
ENCODER_CACHE = "encoder cache"
ADAPTER = "adapter "  # and then its name. With no value, it has been unloaded.

FLAGS_WEIGHTS = pb.Weights(version="default")  # those that a worker starts with
MAX_UNLOADED = 1024  # are remembered, so that a copy which missed an unloading cannot undo it

Entries = Mapping[str, pb.Entry]


def model_key(config_hash: str, tokenizer_hash: str) -> str:
    """Only copies with equal keys are merged, so an upgrade to another model inherits nothing."""
    return f"{PROTOCOL_VERSION} {config_hash} {tokenizer_hash}"


class ControlState:
    def __init__(self) -> None:
        self.entries: dict[str, pb.Entry] = {}
        self.weights = FLAGS_WEIGHTS
        self.pause: pb.Pause | None = None

    @property
    def is_frozen(self) -> bool:
        """Whether even the requests that have begun must wait."""
        return self.pause is not None and self.pause.mode == "keep"

    @property
    def asleep(self) -> set[str]:
        """The memory that workers are to give up."""
        return set(self.pause.asleep) if self.pause else set()

    @property
    def adapters(self) -> dict[str, pb.Adapter | None]:
        """By name, in the order of their loading. None for one that has been unloaded."""
        return {
            key.removeprefix(ADAPTER): entry.adapter if entry.HasField("adapter") else None
            for key, entry in sorted(self.entries.items(), key=lambda item: item[1].stamp)
            if key.startswith(ADAPTER)
        }

    def stamp(self, key: str) -> int:
        return self.entries[key].stamp if key in self.entries else 0

    def merge(self, entries: Entries) -> Entries:
        """Returns those that were news, which are to be passed on."""
        newer = [key for key, entry in entries.items() if entry.stamp > self.stamp(key)]
        if not newer:
            return {}
        for key in newer:
            self.entries[key] = pb.Entry()
            self.entries[key].CopyFrom(entries[key])  # a reference would keep its whole message in memory
        self._forget_oldest_unloaded()
        if WEIGHTS in newer:
            self.weights = self.entries[WEIGHTS].weights
        if PAUSE in newer:
            self.pause = self.entries[PAUSE].pause if self.entries[PAUSE].HasField("pause") else None
        return {key: self.entries[key] for key in newer if key in self.entries}

    def _forget_oldest_unloaded(self) -> None:
        unloaded = [
            key
            for key, entry in self.entries.items()
            if key.startswith(ADAPTER) and not (entry.HasField("adapter") or entry.overrides_flag)
        ]
        for key in sorted(unloaded, key=self.stamp)[:-MAX_UNLOADED]:
            del self.entries[key]
