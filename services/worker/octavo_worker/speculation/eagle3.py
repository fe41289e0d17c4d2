"""EAGLE-3: one Llama layer, on several of the target's inner states and the next token's embedding."""

from functools import partial
from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.stored import Stored, parts_by_output
from octavo_worker.kernels.interface import Batch
from octavo_worker.layers.attention import Attention
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.linear import replicated_linear
from octavo_worker.layers.norm import qk_norms, rms_norm
from octavo_worker.models.base import LayerTypes, ModelConfig, is_sliding
from octavo_worker.models.llama import Llama
from octavo_worker.models.rope import RopeDefaults
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation import checkpoints
from octavo_worker.speculation.borrowed import DraftVocabulary, draft_embedding
from octavo_worker.speculation.chain import ChainSpeculator
from octavo_worker.speculation.checkpoints import architecture_of, section
from octavo_worker.speculation.interface import LoadedSpeculator, Method, Target, longest_draft


class Eagle3Config(Llama):
    architecture = "LlamaForCausalLMEagle3"
    rope_defaults = RopeDefaults(theta=1e4, has_mrope=True)
    tensor_renames = ((r"^midlayer\.", "layers.0."),)

    num_hidden_layers: Literal[1]
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    layer_outputs: list[int] | None = None  # the same from `eagle_config`, where trainers count from the first's output
    has_qk_norms: bool
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # over all the states together
    fc_norm: bool = False  # over each
    norm_output: bool = False  # the next pass takes the state after the last norm
    layer_types: LayerTypes = None
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True

    def window(self, index: int) -> int:
        return (self.sliding_window or 0) if is_sliding(self.layer_types, index, self.use_sliding_window) else 0

    def layer_ids(self, target: ModelConfig) -> list[int]:
        count = target.num_hidden_layers
        given = self.eagle_aux_hidden_state_layer_ids or [index + 1 for index in self.layer_outputs or ()]
        return given or [2, count // 2, count - 3]

    @property
    def spare_tensors(self) -> tuple[str, ...]:
        return ("t2d", "d2t", "verifier_")


def _owns(fields: dict[str, Any]) -> bool:
    """Its authors' own checkpoints pass for a Llama."""
    architecture = architecture_of(fields)
    return "Eagle3" in architecture or (architecture == Llama.architecture and "draft_vocab_size" in fields)


def _read_config(files: ModelFiles) -> Eagle3Config:
    fields = files.config() or {}
    layer = section(fields, "transformer_layer_config")  # in the format of speculators
    kind = str(layer.get("model_type", "llama")) if layer else architecture_of(fields)
    if "Deepseek" in kind or (layer and kind not in ("llama", "qwen3")):
        raise StartupError(f"the drafter {files.name} is not supported: it is a {kind}, with no Llama or Qwen3 layer")
    options = section(fields, "eagle_config").copy()
    options["layer_outputs"] = options.pop("eagle_aux_hidden_state_layer_ids", None)
    options["has_qk_norms"] = kind in ("qwen3", "Eagle3Qwen3ForCausalLM")
    return checkpoints.read_drafter_config(files, Eagle3Config, layer | fields | options)


def _check(settings: WorkerSettings, target: ModelFiles, target_config: ModelConfig) -> None:
    files = checkpoints.open_drafter(settings)
    config = _read_config(files)
    checkpoints.check_made_for(
        files,
        target,
        target_config,
        hidden_size=config.target_hidden_size or config.hidden_size,
        vocab_size=config.vocab_size,
        layer_ids=config.layer_ids(target_config),
    )


def _load(settings: WorkerSettings, target: Target) -> LoadedSpeculator:
    files = checkpoints.open_drafter(settings)
    config = _read_config(files)
    layer_ids = config.layer_ids(target.config)
    with checkpoints.drafter_builder(settings, files, config, target) as builder:
        model = Eagle3(builder, config, target, num_states=len(layer_ids))
    start = partial(ChainSpeculator, model, pass_cost=checkpoints.relative_size(builder, target), layer_ids=layer_ids)
    return LoadedSpeculator(start, longest_draft(settings), caches=model.attention.caches)


EAGLE3 = Method(_load, _check, _owns)


class Eagle3:
    """A `ChainModel`."""

    def __init__(self, builder: LayerBuilder, config: Eagle3Config, target: Target, num_states: int) -> None:
        epsilon, width = config.rms_norm_eps, target.config.hidden_size
        self.kernels = builder.kernels
        self.config = config
        self.hidden_size = config.hidden_size
        normed_states = range(num_states if config.fc_norm else 0)
        self.state_norms = [rms_norm(builder, f"fc_norm.{index}", epsilon, size=width) for index in normed_states]
        self.joint_norm = None
        if config.norm_before_fc:
            self.joint_norm = rms_norm(builder, "input_norm", epsilon, size=num_states * width)
        self.fc = replicated_linear(builder, Stored("fc"), outputs=config.hidden_size, inputs=num_states * width)
        self.embed = draft_embedding(builder, target)
        self.embedding_norm = config.norm(builder, "layers.0.input_layernorm")
        self.hidden_norm = config.norm(builder, "layers.0.hidden_norm")
        self.attention = _attention(builder, config)
        self.write_cache = self.attention.cache_writer(builder)
        self.tile_sizes = {self.kernels.tile_tokens(self.attention.spec.heads)}
        self.mlp_norm = config.norm(builder, "layers.0.post_attention_layernorm")
        self.mlp = config.feed_forward(builder, "layers.0", index=0)
        self.norm = config.norm(builder, "norm")
        self.vocabulary = DraftVocabulary(builder, target, config.draft_vocab_size)

    def observe(self, batch: Batch, following: Batch, states: list[Tensor]) -> Tensor:
        if self.state_norms:
            states = [norm(state) for norm, state in zip(self.state_norms, states, strict=True)]
        joined = self.kernels.concatenate(states)
        hidden = self.fc(self.joint_norm(joined) if self.joint_norm else joined)
        self.write_cache(self._beside_embedding(self.hidden_norm(hidden), following), batch)
        return hidden

    def __call__(self, batch: Batch, following: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(hidden)
        residual = normed if self.config.norm_before_residual else hidden
        attended = self.attention(self._beside_embedding(normed, following), batch)
        output = self.norm(residual, self.mlp(self.mlp_norm(residual, attended), batch))
        logits = self.vocabulary.widen(self.vocabulary.head(output))
        return logits, output if self.config.norm_output else residual

    def _beside_embedding(self, normed: Tensor, following: Batch) -> Tensor:
        return self.kernels.concatenate([self.embedding_norm(self.embed(following).residual), normed])


def _attention(builder: LayerBuilder, config: Eagle3Config) -> Attention:
    """Its inputs are twice as wide as its outputs."""
    name, heads = "layers.0.self_attn", config.heads
    stored = config.stored_attention(name)
    counts = [heads.query, heads.key_value, heads.key_value]
    return Attention(
        builder,
        stored,
        heads,
        rope=config.rope_parameters,
        window=config.window(0),
        norms=qk_norms(builder, name, heads.size, config.rms_norm_eps) if config.has_qk_norms else None,
        qkv_parts=parts_by_output(stored.qkv, 2 * config.hidden_size, counts, heads.size, builder.shard),
    )
