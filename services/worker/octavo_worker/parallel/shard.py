from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """One rank's share of each dimension."""

    rank: int = 0
    size: int = 1

    def of(self, count: int, unit: int = 1) -> slice:
        """Its part of `count` things, each `unit` wide. With fewer things than ranks, neighbours share one."""
        first = count * self.rank // self.size
        return slice(first * unit, max(count * (self.rank + 1) // self.size, first + 1) * unit)

    def of_vocabulary(self, vocab_size: int) -> slice:
        """Equal parts, since ranks exchange logits. The last ones may run past the end."""
        width = -(-vocab_size // self.size)
        if self.size > 1:
            width += -width % 16  # tensor cores want aligned rows
        return slice(self.rank * width, (self.rank + 1) * width)
