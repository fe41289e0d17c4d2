"""What the choice of a tile or a product needs to know of a GPU."""

from typing import NamedTuple

import torch


class Chip(NamedTuple):
    capability: int  # 90 for an H100
    multiprocessors: int

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wide_products(self) -> bool:
        """Whether four warps multiply together, from shared memory, as on an H100 or a B200."""
        return 90 <= self.capability < 120

    @property
    def has_tensor_memory(self) -> bool:
        """Where products keep their sums and their left operands, as on a B200."""
        return 100 <= self.capability < 120

    @property
    def has_large_shared_memory(self) -> bool:
        """163 KB or more for a program, as in chips for data centres. The others have 99 KB."""
        return self.capability == 80 or self.has_wide_products


def chip_of(device: torch.device) -> Chip:
    properties = torch.cuda.get_device_properties(device)
    return Chip(capability=10 * properties.major + properties.minor, multiprocessors=properties.multi_processor_count)


# The interpreter runs one program after another. Few multiprocessors keep its grids small, and still have work split.
INTERPRETED = Chip(capability=90, multiprocessors=4)
