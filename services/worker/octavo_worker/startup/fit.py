"""Whether a model's weights fit, known before they are downloaded, and what would make them fit."""

from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.quantization.formats import Quantization, choose_quantization
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel.shard import legal_sizes
from octavo_worker.startup.devices import Device

_ROUNDINGS = ("int8", "int4")  # the more exact first


def check_fit(config: ModelConfig, quantization: Quantization, itemsize: int, ranks: int, device: Device) -> None:
    def size(form: Quantization, ranks: int) -> int:
        return form.weight_bytes(config, itemsize) // ranks

    needed = size(quantization, ranks)
    usable = device.usable_bytes()
    if needed <= usable:
        return

    options = {}
    if config.quantization_config is None:
        for name in _ROUNDINGS:
            options[f"--quantization {name}"] = size(choose_quantization(name, scheme=None, dummy=False), ranks)
    if device.where.type == "cuda":  # a CPU's ranks share its memory
        fitting_ranks = (more for more in legal_sizes(config) if size(quantization, more) <= usable)
        if more := next(fitting_ranks, None):
            options[f"--tensor-parallel-size {more}"] = size(quantization, more)
    fitting = [f"{flag} ({_gib(size)})" for flag, size in options.items() if size <= usable]
    advice = f"they would fit with {' or '.join(fitting)}" if fitting else device.more_memory
    raise StartupError(f"the weights take {_gib(needed)} on each rank, and {_gib(usable)} are usable: {advice}")


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
