"""From `--speculative-config` to speculators."""

import logging

import torch

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel import collectives
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.draft_model import DRAFT_MODEL
from octavo_worker.speculation.interface import LoadedSpeculator, Target
from octavo_worker.speculation.mtp import MTP, has_mtp_head
from octavo_worker.speculation.ngram import NGRAM

log = logging.getLogger(__name__)

_METHODS = {"ngram": NGRAM, "mtp": MTP, "draft_model": DRAFT_MODEL}


def check_speculator(settings: WorkerSettings, files: ModelFiles, config: ModelConfig) -> None:
    """Refuse what can be known before the target's weights are read."""
    speculation = settings.speculative_config
    if speculation.method in ("auto", "none"):
        return
    if files.pooling:
        raise StartupError("a model that embeds or scores generates nothing to draft: leave out --speculative-config")
    if check := _METHODS[speculation.method].check:
        check(settings, speculation, files, config)


def load_speculators(settings: WorkerSettings, target: Target) -> list[LoadedSpeculator]:
    """One that has a model comes first."""
    speculation = settings.speculative_config
    if speculation.method == "none":
        return []
    if speculation.method != "auto":
        return [_METHODS[speculation.method].load(settings, speculation, target)]
    return [*_load_own_head(settings, target), NGRAM.load(settings, speculation, target)]


def _load_own_head(settings: WorkerSettings, target: Target) -> list[LoadedSpeculator]:
    """Nobody asked for it, so it must not stop the start."""
    if settings.load_format == "dummy" or not has_mtp_head(target):
        return []
    head = []
    try:
        head.append(MTP.load(settings, settings.speculative_config, target))
    except (StartupError, torch.OutOfMemoryError) as error:
        log.warning("not speculating with the MTP head, since %s", first_line(error))
    return head if collectives.smallest(len(head), target.builder.kernels.device) else []
