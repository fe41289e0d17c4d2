"""A drafter that has a checkpoint of its own: its config, whether it suits the target, and its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.loader import Checkpoint, RandomWeights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.quantization.formats import choose_quantization
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.completeness import check_all_read
from octavo_worker.models.registry import parse_config
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.interface import Target

AnyConfig = TypeVar("AnyConfig", bound=ModelConfig)


def open_drafter(settings: WorkerSettings) -> ModelFiles:
    speculation = settings.speculative_config
    assert speculation.model is not None
    try:
        return ModelFiles.open(
            speculation.model, speculation.revision, download_dir=settings.download_dir, token=settings.hf_token
        )
    except StartupError as error:
        raise StartupError(f"--speculative-config: {error}") from None


def architecture_of(fields: dict[str, Any]) -> str:
    named = fields.get("architectures")
    return str(named[0]) if named and isinstance(named, list) else ""


def section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """An object within a config.json, or an empty one."""
    return found if isinstance(found := fields.get(name), dict) else {}


def read_drafter_config(files: ModelFiles, kind: type[AnyConfig], fields: dict[str, Any]) -> AnyConfig:
    """From `fields`, its config.json made flat. One that asks for arithmetic which `kind` lacks is refused."""
    config = parse_config(files, kind, f"the drafter {files.name} is not supported", fields)
    assert isinstance(config, kind)
    return config


def check_made_for(
    files: ModelFiles,
    target: ModelFiles,
    target_config: ModelConfig,
    *,
    hidden_size: int,  # of the states that it reads
    vocab_size: int,
    layer_ids: Sequence[int] = (),  # as `Taps` takes them
    num_layers: int | None = None,  # of its target, if it says
) -> None:
    refusal = f"the drafter {files.name} was made for another model than {target.name}"
    layers = target_config.num_hidden_layers
    for what, expected, found in (
        ("a hidden size of {}", hidden_size, target_config.hidden_size),
        ("a vocabulary of {} tokens", vocab_size, target_config.vocab_size),
        ("{} layers", num_layers or layers, layers),
    ):
        if expected != found:
            raise StartupError(f"{refusal}: one with {what.format(expected)}, not {found}")
    if outside := [each for each in layer_ids if not 0 <= each <= layers]:
        raise StartupError(f"{refusal}: it reads the state after {outside[0]} layers, and there are {layers}")
    verifier = section(section(files.config() or {}, "speculators_config"), "verifier")
    named = architecture_of(verifier)
    # Early releases of speculators wrote Llama here for any model. A text model may also be within a larger one.
    bodies = {each.partition("For")[0] for each in ("Llama", architecture_of(target.config() or {}))}
    if named and named.partition("For")[0] not in bodies:
        raise StartupError(f"{refusal}: for {verifier.get('name_or_path')}, which is a {named}")


@contextmanager
def drafter_builder(
    settings: WorkerSettings, files: ModelFiles, config: ModelConfig, target: Target, is_whole: bool = False
) -> Iterator[LayerBuilder]:
    """All its tensors must be read meanwhile. Unless each rank has it whole, it is split as the target is."""
    theirs = target.builder
    kernels, dtype = theirs.kernels, theirs.matrices.dtype
    shard = Shard() if is_whole else theirs.shard
    try:
        config.check_divisible(shard.size, expert_parallel=False)
    except StartupError as error:
        raise StartupError(f"the drafter {files.name} cannot be split: {error}") from None
    is_dummy = settings.load_format == "dummy" or files.is_shape
    checkpoint = None if is_dummy else Checkpoint(files, settings.load_format == "safetensors", config.tensor_renames)
    weights = checkpoint or RandomWeights(config, dtype=dtype, device=kernels.device)
    quantization = choose_quantization(settings.speculative_config.quantization, config.quantization_config)
    yield LayerBuilder(
        weights,
        MatrixLoader(weights, kernels, dtype=dtype, quantization=quantization),
        kernels,
        shard,
        hidden_size=config.hidden_size,
        max_length=theirs.max_length,
        fp8_cache=theirs.fp8_cache and not is_whole,
    )
    if checkpoint and shard.rank == 0:
        check_all_read(checkpoint, files, config)
    weights.close()


def relative_size(builder: LayerBuilder, target: Target) -> float:
    """Of the weights that it has built to the target's, on a rank. All ranks get the same number."""
    thousandths = 1000 * builder.matrices.bytes // target.builder.matrices.bytes
    return collectives.smallest(thousandths, builder.kernels.device) / 1000
