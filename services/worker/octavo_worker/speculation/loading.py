"""From `--speculative-config` to speculators."""

import logging
from collections.abc import Sequence

import torch

from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.checksum import Checksum
from octavo_worker.models.base import ModelConfig
from octavo_worker.parallel import collectives
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.checkpoints import open_drafter
from octavo_worker.speculation.dflash import DFLASH
from octavo_worker.speculation.draft_model import DRAFT_MODEL
from octavo_worker.speculation.dspark import DSPARK
from octavo_worker.speculation.eagle3 import EAGLE3
from octavo_worker.speculation.gemma4_assistant import GEMMA4_ASSISTANT
from octavo_worker.speculation.interface import LoadedSpeculator, Method, Target
from octavo_worker.speculation.mtp import MTP, has_mtp_head
from octavo_worker.speculation.ngram import NGRAM

log = logging.getLogger(__name__)

_METHODS = {"ngram": NGRAM, "mtp": MTP}
# Those with a checkpoint of their own. It belongs to the first that owns its config.json.
_DRAFTERS = {
    "dspark": DSPARK,
    "dflash": DFLASH,
    "eagle3": EAGLE3,
    "mtp": GEMMA4_ASSISTANT,
    "draft_model": DRAFT_MODEL,
}
_OF_SPECULATORS = ("dspark", "dflash", "eagle3")  # the methods that are read in that library's format too


def _method(settings: WorkerSettings) -> Method:
    asked, model = settings.speculative_config.method, settings.speculative_config.model
    if model is None or (asked, model) == ("mtp", settings.model):  # vLLM lets a model name itself for its own head
        return _METHODS[asked]
    files = open_drafter(settings)
    fields = files.config() or {}
    found = fields.get("speculators_model_type")
    if found is None:
        found = next(name for name, method in _DRAFTERS.items() if method.owns(fields))
    elif found not in _OF_SPECULATORS:
        raise StartupError(f"--speculative-config: {files.name} is for the method {found}, which is not implemented")
    if asked not in (found, "draft_model"):
        raise StartupError(f"--speculative-config: by its config.json, {files.name} is for {found}, and not {asked}")
    return _DRAFTERS[found]


def check_speculator(settings: WorkerSettings, files: ModelFiles, config: ModelConfig) -> None:
    """Refuse what can be known before the target's weights are read."""
    if settings.speculative_config.method in ("auto", "none"):
        return
    if files.pooling:
        raise StartupError("a model that embeds or scores generates nothing to draft: leave out --speculative-config")
    if check := _method(settings).check:
        check(settings, files, config)


def load_speculators(settings: WorkerSettings, target: Target) -> list[LoadedSpeculator]:
    """One that has a model comes first."""
    method = settings.speculative_config.method
    if method == "none":
        return []
    if method != "auto":
        return [_method(settings).load(settings, target)]
    return [*_load_own_head(settings, target), NGRAM.load(settings, target)]


def cache_identity(settings: WorkerSettings, loaded: Sequence[LoadedSpeculator]) -> str:
    """What the speculators' part of a KV block depends on, beside the target. It reads a drafter's weights again."""
    speculation = settings.speculative_config
    if not any(each.caches for each in loaded):
        return ""
    if speculation.model is None:
        return "mtp"
    files = open_drafter(settings)
    paths = [] if settings.load_format == "dummy" else files.fetch_weights(settings.load_format == "safetensors").paths
    return f"{files.config_hash()} {Checksum(paths, threads=1).wait().hex()} {speculation.quantization}"


def _load_own_head(settings: WorkerSettings, target: Target) -> list[LoadedSpeculator]:
    """Nobody asked for it, so it must not stop the start."""
    if settings.load_format == "dummy" or not has_mtp_head(target):
        return []
    head = []
    try:
        head.append(MTP.load(settings, target))
    except (StartupError, torch.OutOfMemoryError) as error:
        log.warning("not speculating with the MTP head, since %s", first_line(error))
    return head if collectives.smallest(len(head), target.builder.kernels.device) else []
