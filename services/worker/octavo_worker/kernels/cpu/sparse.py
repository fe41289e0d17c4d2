from octavo_worker.kernels.cpu.recorder import Recorder


class CpuSparse:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
