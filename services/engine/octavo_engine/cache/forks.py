"""Forks: where a later request is likely to start. A window or a state is worth caching only there."""

from octavo_proto.steps import Capacity

# A later prompt may part from this one a little before its end, since chat templates rewrite the last turn.
_REWRITTEN_TOKENS = 8
# Along the way, forks are so far apart that they take half the memory that the keys and values between them do.
_SPACING = 2


class Forks:
    """Of one request, counted in blocks."""

    def __init__(self, capacity: Capacity, prompt_length: int, cached: int, shared: int) -> None:
        """It began after `cached` blocks, and some earlier request began with the same `shared` ones."""
        self.start = cached
        self._interval = _interval(capacity)
        ends = (prompt_length - _REWRITTEN_TOKENS, prompt_length)
        # A window serves both ends at little cost, and a state only one.
        self._own = {cached, shared, *(end // capacity.block_size for end in ends[: 1 if capacity.state_blocks else 2])}

    def within(self, after: int, last: int) -> list[int]:
        """The likeliest first."""
        regular = range(after - after % self._interval + self._interval, last + 1, self._interval)
        own = sorted(fork for fork in self._own if after < fork <= last)
        return own + [fork for fork in regular if fork not in own]


def _interval(capacity: Capacity) -> int:
    windows = [group.window // capacity.block_size for group in capacity.groups if group.window]
    num_full = (len(capacity.groups) or 1) - len(windows)
    if not num_full:  # nothing else shows a prefix to the gateways, or where two prompts part, so all of it is kept
        return max(min(windows), 1)
    size = capacity.state_blocks + sum(
        group.most_blocks(capacity.max_model_len, capacity.block_size) for group in capacity.groups if group.window
    )
    return max(_SPACING * size // num_full, 1) if size else capacity.max_model_len
