from dataclasses import dataclass

from octavo_runtime.errors import StartupError
from octavo_worker.models.base import ModelConfig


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


def legal_sizes(config: ModelConfig) -> list[int]:
    """Ranks divide the query heads, and either divide a layer's KV heads or repeat them evenly."""
    heads = config.num_attention_heads
    sizes = [size for size in range(1, heads + 1) if all(count % size == 0 for count in config.head_counts)]
    return [size for size in sizes if all(0 in (count % size, size % count) for count in config.kv_head_counts)]


def check_divisible(config: ModelConfig, size: int, expert_parallel: bool) -> None:
    heads = " or ".join(map(str, sorted(config.head_counts)))
    kv_heads = " or ".join(map(str, sorted(config.kv_head_counts)))
    sizes = legal_sizes(config)
    if size not in sizes:
        raise StartupError(
            f"the model's {heads} attention heads and {kv_heads} KV heads do not divide among {size} ranks: "
            f"set --tensor-parallel-size to one of {', '.join(map(str, sizes))}"
        )
    if expert_parallel and config.expert_count < size:
        raise StartupError(
            f"--enable-expert-parallel needs an expert for each of the {size} rank(s), "
            f"and the model has {config.expert_count or 'none'}: drop the flag"
        )
