"""What the choice of a tile or a product needs to know of a GPU."""

from typing import NamedTuple

import torch


class Chip(NamedTuple):
    capability: int  # 90 for an H100
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may have
    is_interpreted: bool = False

    @property
    def is_hopper(self) -> bool:
        """The tiles were measured on an H100. Other chips take those that fit them."""
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_async_mma(self) -> bool:
        """wgmma or tcgen05: warps multiply together, from shared memory that TMA fills, as on an H100 or a B200."""
        return 90 <= self.capability < 120

    @property
    def has_tensor_memory(self) -> bool:
        """Where products keep their sums and their left operands, as on a B200."""
        return 100 <= self.capability < 120


def chip_of(device: torch.device) -> Chip:
    properties = torch.cuda.get_device_properties(device)
    return Chip(
        capability=10 * properties.major + properties.minor,
        multiprocessors=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


# The interpreter runs one program after another. Few multiprocessors keep its grids small, and still have work split.
INTERPRETED = Chip(capability=90, multiprocessors=4, shared_memory=227 << 10, is_interpreted=True)
