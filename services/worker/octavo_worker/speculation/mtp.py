"""Drafting with a checkpoint's own MTP head."""

import copy
from functools import partial

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.llama import Llama
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.chain import ChainSpeculator
from octavo_worker.speculation.interface import LoadedSpeculator, Method, Target, longest_draft


def has_mtp_head(target: Target) -> bool:
    names = target.config.mtp_names if isinstance(target.config, Llama) else None
    return names is not None and target.builder.weights.has_layer(names.projection)


def _check(settings: WorkerSettings, files: ModelFiles, config: ModelConfig) -> None:
    if not (isinstance(config, Llama) and config.mtp_names):
        raise StartupError(f"--speculative-config: the method mtp is not implemented for {config.architecture}")


def _load(settings: WorkerSettings, target: Target) -> LoadedSpeculator:
    config = target.config
    assert isinstance(config, Llama) and config.mtp_names
    names = config.mtp_names
    if not has_mtp_head(target):
        raise StartupError(f"--speculative-config: {target.name} has no MTP head, since it lacks {names.projection}")
    builder = copy.copy(target.builder)  # which keeps its rotary tables
    builder.adapters = None  # since no draft takes one
    layer = config.build_mtp(builder, target.model, names)
    table = config.vocab_size * config.hidden_size
    head_share = table / (table + sum(config.parameters.by_layer.values()))
    relative_size = head_share + (1 - head_share) / config.num_hidden_layers
    start = partial(ChainSpeculator, layer, pass_cost=relative_size)
    return LoadedSpeculator(start, longest_draft(settings), caches=layer.decoder.caches)


MTP = Method(_load, _check)
