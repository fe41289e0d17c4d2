"""Gemma 4's assistants: a few narrow layers that read the target's keys and values, and have no cache.

The small ones can choose a few clusters of tokens by their centroids, to save most of the head. Here all tokens get
their logits, since no kernel multiplies by chosen rows.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model, Stream
from octavo_worker.layers.linear import replicated_linear
from octavo_worker.layers.norm import rms_norm
from octavo_worker.layers.vocabulary import embedding_and_head
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.gemma4 import Gemma4Block, Gemma4Embeddings, Gemma4Text, Gemma4UnifiedText
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation import checkpoints
from octavo_worker.speculation.chain import ChainModel, ChainSpeculator
from octavo_worker.speculation.interface import DraftContext, LoadedSpeculator, Method, Target, longest_draft
from octavo_worker.speculation.on_device import DeviceRow


class AssistantConfig(Gemma4Text):
    architecture = "Gemma4AssistantForCausalLM"

    backbone_hidden_size: PositiveInt = 1536
    hidden_size_per_layer_input: Literal[0] = 0
    vocab_size_per_layer_input: NonNegativeInt = 0
    enable_moe_block: Literal[False] = False
    use_double_wide_mlp: Literal[False] = False

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        return ("masked_embedding.",)


def _read_config(files: ModelFiles) -> AssistantConfig:
    fields = files.config() or {}
    is_unified = "unified" in files.model_type
    defaults = {"sliding_window": Gemma4UnifiedText.model_fields["sliding_window"].default} if is_unified else {}
    # All its layers share KV, but with the target's and not with each other.
    fields = defaults | checkpoints.section(fields, "text_config") | fields | {"num_kv_shared_layers": 0}
    return checkpoints.read_drafter_config(files, AssistantConfig, fields)


def _lenders(target: Gemma4Text) -> dict[bool, int]:
    """Its last global layer and its last local one, by whether they slide."""
    return {target.slides(index): index for index in range(target.num_hidden_layers)}


def _cache_layout(config: Gemma4Text, index: int) -> str:
    heads = config.layer_heads(index)
    return f"{heads.key_value} KV heads of {heads.size}, and a window of {config.window(index) or 'all'} tokens"


def _check(settings: WorkerSettings, target: ModelFiles, target_config: ModelConfig) -> None:
    files = checkpoints.open_drafter(settings)
    config = _read_config(files)
    refusal = f"the drafter {files.name} was made for another model than {target.name}"
    if not isinstance(target_config, Gemma4Text):
        raise StartupError(f"{refusal}: a Gemma 4, not a {target_config.architecture}")
    checkpoints.check_made_for(
        files, target, target_config, hidden_size=config.backbone_hidden_size, vocab_size=config.vocab_size
    )
    lent = {_cache_layout(target_config, index) for index in _lenders(target_config).values()}
    if lacking := {_cache_layout(config, index) for index in range(config.num_hidden_layers)} - lent:
        raise StartupError(f"{refusal}: one with a layer that has {min(lacking)}")


def _load(settings: WorkerSettings, target: Target) -> LoadedSpeculator:
    files = checkpoints.open_drafter(settings)
    config = _read_config(files)
    with checkpoints.drafter_builder(settings, files, config, target) as builder:
        model = Assistant(builder, config, target)
    start = partial(AssistantSpeculator, model, pass_cost=checkpoints.relative_size(builder, target))
    return LoadedSpeculator(start, longest_draft(settings))


GEMMA4_ASSISTANT = Method(
    _load, _check, owns=lambda fields: fields.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")
)


class Assistant:
    """A `ChainModel`."""

    def __init__(self, builder: LayerBuilder, config: AssistantConfig, target: Target) -> None:
        assert isinstance(target.config, Gemma4Text) and isinstance(target.model.embed, Gemma4Embeddings)
        self.kernels = builder.kernels
        self.hidden_size = config.backbone_hidden_size
        blocks = []
        for index in range(config.num_hidden_layers):
            lender = target.model.blocks[_lenders(target.config)[config.slides(index)]]
            assert isinstance(lender, Gemma4Block)
            blocks.append(Gemma4Block(builder, config, index, borrowed=lender.attention.cache))
        self.tile_sizes = {self.kernels.tile_tokens(block.attention.spec.heads) for block in blocks}
        _, head = embedding_and_head(builder, config.vocab_size, config.tie_word_embeddings)
        self.decoder = Model(target.model.embed.main, blocks, rms_norm(builder, "norm", config.rms_norm_eps), head)
        narrow, wide = config.hidden_size, self.hidden_size
        self.pre_projection = replicated_linear(builder, Stored("pre_projection"), outputs=narrow, inputs=2 * wide)
        self.post_projection = replicated_linear(builder, Stored("post_projection"), outputs=wide, inputs=narrow)

    def observe(self, batch: Batch, following: Batch, states: list[Tensor]) -> Tensor:
        return states[0]

    def __call__(self, batch: Batch, following: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        joined = self.kernels.concatenate([self.decoder.embed(following).residual, hidden])
        output = self.decoder.run_blocks(Stream(self.pre_projection(joined)), batch)
        return self.decoder.head(output), self.post_projection(output)


class AssistantSpeculator(ChainSpeculator):
    """Every pass sees the keys that the target has computed, and turns its queries by the position after them."""

    def __init__(self, model: ChainModel, context: DraftContext, pass_cost: float) -> None:
        history = context.step.rows.history
        self._last_keys = history.new_full((len(history),), -1)  # their positions, or padding
        self._shifts = torch.ones_like(self._last_keys)
        super().__init__(model, context, pass_cost)

    def _stage_pass(self, rows: list[DeviceRow], depth: int) -> None:
        super()._stage_pass(rows, depth)
        positions = self._inputs.tokens(self._inputs.max_tokens).positions
        self._last_keys[: len(positions)] = (positions - depth).clamp(min=-1)

    def _batch(self, count: int) -> Batch:
        return replace(super()._batch(count), positions=self._last_keys[:count], rotary_shifts=self._shifts[:count])
