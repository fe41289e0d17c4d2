"""Model families. A model file only wires layers together."""

from collections.abc import Callable
from functools import partial
from typing import Any

from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import Decoder
from octavo_worker.models.base import GPT2Config, LlamaConfig, MistralConfig, ModelConfig, Qwen2Config, Qwen3Config
from octavo_worker.models.gpt2 import gpt2
from octavo_worker.models.llama import llama

FAMILIES: dict[type[ModelConfig], Callable[[Any, LayerBuilder], Decoder]] = {
    LlamaConfig: llama,
    MistralConfig: llama,
    Qwen2Config: llama,
    Qwen3Config: partial(llama, head_norms=True),
    GPT2Config: gpt2,
}
