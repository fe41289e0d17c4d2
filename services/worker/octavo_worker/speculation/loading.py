"""From `--speculative-config` to a speculator."""

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.llama import Llama
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.draft_model import check_draft_model, load_draft_model
from octavo_worker.speculation.interface import LoadedSpeculator, Target
from octavo_worker.speculation.mtp import load_mtp_head
from octavo_worker.speculation.ngram import NgramSpeculator


def check_speculator(settings: WorkerSettings, files: ModelFiles, config: ModelConfig) -> None:
    """Refuse what can be known before the target's weights are read."""
    speculation = settings.speculative_config
    if speculation and files.pooling:
        raise StartupError("a model that embeds or scores generates nothing to draft: leave out --speculative-config")
    if speculation and speculation.method == "mtp" and not (isinstance(config, Llama) and config.mtp_names):
        raise StartupError(f"--speculative-config: the method mtp is not implemented for {config.architecture}")
    if speculation and speculation.method == "draft_model":
        check_draft_model(settings, speculation, target=files, target_config=config)


def load_speculator(settings: WorkerSettings, target: Target) -> LoadedSpeculator | None:
    speculation = settings.speculative_config
    if speculation is None:
        return None
    match speculation.method:
        case "ngram":
            return LoadedSpeculator(NgramSpeculator)
        case "mtp":
            return load_mtp_head(target)
        case "draft_model":
            return load_draft_model(settings, speculation, target)
