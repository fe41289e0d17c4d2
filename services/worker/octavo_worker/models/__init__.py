"""Model families. A model file only wires layers together."""

from collections.abc import Callable
from typing import Any

from octavo_worker.config import GPT2Config, LlamaConfig, ModelConfig
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.models.decoder import Decoder
from octavo_worker.models.gpt2 import gpt2
from octavo_worker.models.llama import llama

FAMILIES: dict[type[ModelConfig], Callable[[Any, LayerBuilder], Decoder]] = {LlamaConfig: llama, GPT2Config: gpt2}
