from octavo_worker.kernels.triton.chips import Chip


class TritonSparse:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
