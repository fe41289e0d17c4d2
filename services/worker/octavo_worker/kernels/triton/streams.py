from octavo_worker.kernels.triton.chips import Chip


class TritonStreams:
    def __init__(self, chip: Chip) -> None:
        self._chip = chip
