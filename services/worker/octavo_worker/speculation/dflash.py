"""DFlash: a few layers draft a block of tokens in one pass, from the request's last token, the anchor, and masks.

Their keys and values for the tokens before the anchor are projected from the target's inner layers after every step,
into the target's pool. The block's own go where the target checks a draft, so they need no other slots, and the
projection writes over them once those positions are computed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from octavo_proto.steps import NewRequest
from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.stored import Stored
from octavo_worker.kernels.interface import Batch, Results
from octavo_worker.kernels.transfers import upload
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Model
from octavo_worker.layers.linear import replicated_linear
from octavo_worker.layers.norm import qk_norms
from octavo_worker.models.base import ModelConfig, is_sliding
from octavo_worker.models.qwen3 import Qwen3
from octavo_worker.readouts.tokens import most_samples
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation import checkpoints
from octavo_worker.speculation.borrowed import DraftVocabulary, Taps, draft_embedding
from octavo_worker.speculation.interface import DraftContext, LoadedSpeculator, Method, Opening, Target, longest_draft
from octavo_worker.speculation.on_device import Acceptance, DeviceRow, DeviceSpeculator
from octavo_worker.step.inputs import StepInputs

_PASS_TOKENS = 512  # of all blocks together. A request that finds no room goes without a draft.
_HEAD_COST = 0.05  # as a share of the target's step. It is only a part of a first guess.


class DFlashConfig(Qwen3):
    """The layers are Qwen3's, whatever the target is."""

    architecture = "DFlashDraftModel"
    method: ClassVar[str] = "dflash"
    architectures_read: ClassVar[tuple[str, ...]] = (architecture, "DFlashSpeculator")

    layer_model_type: Literal["qwen3", "llama"] = Field("qwen3", alias="model_type")
    block_size: int = Field(ge=2, le=64)
    mask_token_id: NonNegativeInt
    target_layer_ids: list[int] = Field(min_length=1)  # it reads the outputs of these layers
    num_target_layers: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    sample_from_anchor: bool = False  # each place of a block predicts the next token, or else the one that it masks
    sliding_window: NonNegativeInt | None = None
    sliding_window_non_causal: bool = False
    causal: bool | None = None  # within a block. By default, only the layers with a window are.
    # Variants that are not implemented. DFlash2 has the first two.
    conv_kernel_size: None = None
    selector_rank: None = None
    projector_type: Literal["dspark"] | None = None
    attention_mode: Literal["gqa", "mha"] = "gqa"
    use_swa: Literal[False] = False
    use_aux_hidden_state: Literal[True] = True
    is_neox_style: Literal[True] = True

    @staticmethod
    def flatten(fields: dict[str, Any]) -> dict[str, Any]:
        """SpecForge nests the drafter's options, and speculators the layers' config."""
        layers = checkpoints.section(fields, "transformer_layer_config")
        flat = fields | checkpoints.section(fields, "dflash_config") | layers
        if (causal := flat.pop("is_causal", None)) is not None:
            flat["causal"] = causal
        if layers:
            flat.setdefault("sample_from_anchor", False)  # as in the releases that had no such option
        ids = flat.get("aux_hidden_state_layer_ids")
        if layers and isinstance(ids, list):
            flat["target_layer_ids"] = [each - 1 if isinstance(each, int) else each for each in ids]
        return flat

    @property
    def tap_ids(self) -> list[int]:
        return [each + 1 for each in self.target_layer_ids]

    @property
    def first_draft(self) -> int:
        """The place in a block that predicts the first draft token."""
        return 0 if self.sample_from_anchor else 1

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        return ("t2d", "d2t", "verifier_")

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if is_sliding(self.layer_types, index, by_default=False) else 0

    def mixer(self, builder: LayerBuilder, layer: str, index: int) -> Attention:
        name = f"{layer}.self_attn"
        is_usually_causal = self.window(index) > 0 and not self.sliding_window_non_causal
        return Attention(
            builder,
            self.stored_attention(name),
            self.heads,
            rope=self.rope_parameters,
            window=self.window(index),
            norms=qk_norms(builder, name, self.heads.size, self.rms_norm_eps),
            is_causal=is_usually_causal if self.causal is None else self.causal,
        )

    def speculator(self, builder: LayerBuilder, layers: "DFlashLayers") -> Callable[..., "DFlashSpeculator"]:
        """It reads whatever weights the speculator has beside the layers."""
        return partial(DFlashSpeculator, layers)


class DFlashLayers:
    def __init__(self, builder: LayerBuilder, config: DFlashConfig, target: Target) -> None:
        self.config = config
        self.kernels = builder.kernels
        width = len(config.tap_ids) * target.config.hidden_size
        self.fc = replicated_linear(builder, Stored("fc"), outputs=config.hidden_size, inputs=width)
        self.hidden_norm = config.norm(builder, "hidden_norm")
        blocks = [config.pre_norm_block(builder, f"layers.{index}", index) for index in range(config.num_hidden_layers)]
        self.writers = [cast(Attention, block.attention).cache_writer(builder) for block in blocks]
        self.vocabulary = DraftVocabulary(builder, target, config.draft_vocab_size)
        self.model = Model(draft_embedding(builder, target), blocks, config.norm(builder, "norm"), self.vocabulary.head)

    def cache_context(self, tapped: list[Tensor], batch: Batch) -> None:
        context = self.hidden_norm(self.fc(self.kernels.concatenate(tapped)))
        for write in self.writers:
            write(context, batch)


def _open(kind: type[DFlashConfig], settings: WorkerSettings) -> tuple[ModelFiles, DFlashConfig]:
    files = checkpoints.open_drafter(settings)
    fields = files.config() or {}
    if (named := checkpoints.architecture_of(fields)) not in kind.architectures_read:
        raise StartupError(f"the drafter {files.name} is a {named}, and Octavo runs only a {kind.architecture}")
    return files, checkpoints.read_drafter_config(files, kind, kind.flatten(fields))


def _check(kind: type[DFlashConfig], settings: WorkerSettings, target: ModelFiles, theirs: ModelConfig) -> None:
    files, config = _open(kind, settings)
    checkpoints.check_made_for(
        files,
        target,
        theirs,
        hidden_size=config.target_hidden_size or config.hidden_size,
        vocab_size=config.vocab_size,
        layer_ids=config.tap_ids,
        num_layers=config.num_target_layers,
    )
    if config.mask_token_id >= config.vocab_size:
        raise StartupError(f"the drafter {files.name} has a mask_token_id outside its {config.vocab_size} tokens")


def _load(kind: type[DFlashConfig], settings: WorkerSettings, target: Target) -> LoadedSpeculator:
    files, config = _open(kind, settings)
    with checkpoints.drafter_builder(settings, files, config, target) as builder:
        layers = DFlashLayers(builder, config, target)
        speculator = config.speculator(builder, layers)
    pass_cost = checkpoints.relative_size(builder, target) + _HEAD_COST
    trained = config.block_size - config.first_draft
    longest = min(longest_draft(settings, usual=trained), trained)
    return LoadedSpeculator(partial(speculator, pass_cost, longest), longest, caches=layers.model.caches)


def block_method(kind: type[DFlashConfig]) -> Method:
    """It owns the variants that are not implemented too, such as DFlash2, so that they are refused by name."""

    def owns(fields: dict[str, Any]) -> bool:
        projector = checkpoints.section(fields, "dflash_config").get("projector_type")
        return projector == kind.method or kind.method in checkpoints.architecture_of(fields).lower()

    return Method(partial(_load, kind), partial(_check, kind), owns)


DFLASH = block_method(DFlashConfig)


@dataclass(eq=False, kw_only=True)
class BlockRow(DeviceRow):
    room: int = 0  # the draft tokens that have slots in this step. Its block has them all, however few are checked.


class DFlashSpeculator(DeviceSpeculator[BlockRow]):
    def __init__(self, layers: DFlashLayers, pass_cost: float, longest: int, context: DraftContext) -> None:
        step = context.step
        kernels = step.kernels
        max_tokens = min(_PASS_TOKENS, step.capacity.max_num_seqs * (longest + 1))
        inputs = StepInputs(step.rows.history, step.rows.pages, max_tokens, layers.model.tile_sizes)
        super().__init__(context, inputs, pass_cost)
        self.tokens_per_pass = longest
        self._layers = layers
        self._step_inputs = step.inputs
        self._taps = Taps(step, layers.config.tap_ids)
        self._mask_token = torch.tensor(layers.config.mask_token_id, dtype=torch.int32, device=kernels.device)
        # For each token of the blocks: how many more its block has, and its row of `_hidden` or -1.
        self._lookaheads = torch.zeros(max_tokens, dtype=torch.int32, device=kernels.device)
        self._slots = torch.full_like(self._lookaheads, -1)
        max_samples = min(most_samples(step.capacity), max_tokens)
        self._hidden = torch.zeros(max_samples, layers.config.hidden_size, dtype=kernels.dtype, device=kernels.device)
        self._cache_context = kernels.record(self._run_context, max_rows=step.inputs.max_tokens)
        self._forward = kernels.record(self._run_blocks, max_rows=max_tokens)
        self._record_heads()
        if kernels.device.type == "cuda":  # on padding, to compile the kernels now, as recording does on a CPU
            self._forward(1)
            self._draw(1)

    def begin(self, row_index: int, request: NewRequest) -> BlockRow:
        return BlockRow(index=row_index, acceptance=Acceptance(self._acceptance))

    def observe(self, hidden: Tensor, sampled: Sequence[BlockRow]) -> None:
        self._cache_context(len(hidden))

    def chances(self, row: BlockRow, opening: Opening) -> list[float]:
        row.room = opening.limit
        return super().chances(row, opening)

    def propose(self, openings: dict[BlockRow, Opening]) -> list[int]:
        blocks = {}
        budget = self._inputs.max_tokens
        for row, opening in openings.items():
            row.known = opening.length
            row.computed = opening.length - 1
            if (size := self._layers.config.first_draft + row.room) <= budget:
                blocks[row] = size
                budget -= size
        lengths = {row: openings[row].limit for row in blocks}
        self._run_pass(blocks, lengths)
        self._draft(lengths)
        return self._share({row: lengths.get(row, 0) for row in openings})

    def _run_pass(self, blocks: dict[BlockRow, int], lengths: dict[BlockRow, int]) -> None:
        """Leaves the hidden state for each draft token in `_hidden`, request by request."""
        plan = self._stage(blocks)
        masked = self._inputs.next_tokens(plan.num_tokens)
        self._history[masked.rows, masked.positions] = self._mask_token
        upload(self._lookaheads[: plan.num_tokens], np.concatenate([np.arange(size)[::-1] for size in plan.counts]))
        starts = [tokens.start + self._layers.config.first_draft for _, _, tokens in plan.chunks()]
        wanted = [start + depth for start, each in zip(starts, blocks, strict=True) for depth in range(lengths[each])]
        slots = np.full(len(self._slots), -1)
        slots[wanted] = np.arange(len(wanted))
        upload(self._slots, slots)
        self._forward(plan.num_tokens)

    def _record_heads(self) -> None:
        self._sample = self._kernels.record(self._run_sampler, max_rows=len(self._hidden))

    def _draft(self, lengths: dict[BlockRow, int]) -> None:
        self._draw(self._stage(lengths).num_tokens)

    def _draw(self, count: int) -> Results:
        """A draft token after each token that is staged."""
        return self._sample(count)

    def _run_context(self, count: int) -> Results:
        self._layers.cache_context(self._taps(count), self._step_inputs.tokens(count))
        return ()

    def _run_blocks(self, count: int) -> Results:
        hidden = self._layers.model(replace(self._inputs.tokens(count), lookaheads=self._lookaheads[:count]))
        self._kernels.scatter(hidden, self._slots[:count], out=self._hidden)
        return ()

    def _run_sampler(self, count: int) -> Results:
        logits = self._layers.vocabulary.widen(self._logits(count))
        self._sampler.sample_draft(logits, self._inputs.tokens(count))
        return (logits,)

    def _logits(self, count: int) -> Tensor:
        return self._layers.model.head(self._hidden[:count])
