"""Finding and loading a draft model. Every rank holds all of it, since it is small and its heads seldom divide."""

import logging
from collections.abc import Sized
from typing import NamedTuple, Self

import torch

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.completeness import check_all_read, check_has_head
from octavo_worker.checkpoint.loader import Checkpoint, RandomWeights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.quantization.formats import choose_quantization
from octavo_worker.kernels.interface import Kernels
from octavo_worker.layers.catalog import LayerCatalog
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.registry import read_config
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.draft_model import POOL_PAGES, Draft
from octavo_worker.speculation.on_device import guess_cost
from octavo_worker.speculation.pacing import Acceptance
from octavo_worker.startup.pool import PoolLayout

log = logging.getLogger(__name__)


def _vocabulary(files: ModelFiles) -> Sized:
    """Without the added tokens, in which a base model and its tunings differ."""
    return ((files.read_json("tokenizer.json") or {}).get("model") or {}).get("vocab") or ()


def report(draft: Draft, name: str, device: torch.device) -> None:
    share = f"{draft.relative_size:.0%}"
    cost = guess_cost(draft.relative_size, num_requests=1, device=device)
    if Acceptance().best_length(longest=1, guess_cost=cost):
        log.info("guessing with %s, whose weights add %s on each rank", name, share)
    else:
        log.warning(
            "the draft model %s will never guess, since at %s of the model's weights on a rank it would cost more "
            'than it saves: choose a smaller one, or give it a "quantization"',
            name,
            share,
        )


class DraftFiles(NamedTuple):
    files: ModelFiles
    config: ModelConfig
    quantization: str | None
    vocab_size: int  # the target's, to which the draft's tables are cut or padded

    @classmethod
    def of(cls, settings: WorkerSettings, target: ModelFiles, target_config: ModelConfig) -> Self | None:
        speculation = settings.speculative_config
        if not (speculation and speculation.model):
            return None
        subject = f"the draft model {speculation.model}"
        try:
            files = ModelFiles.open(
                speculation.model,
                revision=speculation.revision,
                download_dir=settings.download_dir,
                token=settings.hf_token,
            )
            config = read_config(files)
        except StartupError as error:
            raise StartupError(f"--speculative-config: {error}") from None
        if config.is_encoder:
            raise StartupError(f"{subject} is an encoder, and generates nothing")
        ours, theirs = _vocabulary(files), _vocabulary(target)
        only_padding_may_differ = ours and theirs and config.vocab_size >= len(theirs)
        if config.vocab_size != target_config.vocab_size and not only_padding_may_differ:
            sizes = f"{config.vocab_size} tokens, and {target.name} has {target_config.vocab_size}"
            raise StartupError(f"{subject} has another vocabulary: it has {sizes}")
        if ours and theirs and ours != theirs:
            raise StartupError(f"{subject} has another vocabulary: its tokenizer.json is not that of {target.name}")
        return cls(
            files=files, config=config, quantization=speculation.quantization, vocab_size=target_config.vocab_size
        )

    def load(
        self, settings: WorkerSettings, kernels: Kernels, dtype: torch.dtype, max_length: int, target_bytes: int
    ) -> Draft:
        config = self.config
        is_dummy = settings.load_format == "dummy" or self.files.is_shape
        weights: Checkpoint | RandomWeights
        if is_dummy:
            weights = RandomWeights(config, dtype=dtype, device=kernels.device)
        else:
            weights = Checkpoint(self.files, safetensors_only=settings.load_format == "safetensors")
            check_has_head(weights, self.files, config)
        quantization = choose_quantization(self.quantization, config.quantization_config, is_dummy)
        matrices = MatrixLoader(weights, kernels, dtype=dtype, quantization=quantization)
        max_length = min(max_length, config.context_length)
        builder = LayerCatalog(
            config,
            weights,
            matrices,
            kernels,
            Shard(rank=0, size=1),
            expert_parallel=False,
            fp8_cache=False,
            max_length=max_length,
            spare_rotary_rows=0,
            adapters=None,
            vocab_size=self.vocab_size,
        )
        model = config.build(builder)
        if isinstance(weights, Checkpoint):
            check_all_read(weights, self.files, config)
        weights.close()
        layout = PoolLayout(model.caches, dtype=dtype)
        if layout.state_pages:
            raise StartupError(f"the draft model {self.files.name} has a recurrent state, which cannot go back")
        layout.allocate(kernels, blocks_for_each_group=POOL_PAGES, pages_per_block=1)
        return Draft(
            model=model,
            hidden_size=config.hidden_size,
            num_groups=len(layout.specs),
            max_length=max_length,
            relative_size=collectives.smallest(1000 * matrices.bytes // target_bytes, kernels.device) / 1000,
        )
