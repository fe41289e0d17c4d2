"""A vision tower. It encodes each image alone, so an image's embeddings depend on nothing else."""

import contextlib
import importlib.metadata
import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from octavo_proto.steps import ImageSource
from octavo_runtime import images
from octavo_runtime.errors import StartupError
from octavo_worker.checkpoint.loader import Weights
from octavo_worker.vision.description import TEXT_ALONE, Vision

_PART_OF_QKV = re.compile(r"attn\.(?P<part>[qkv])_proj")


class Tower:
    def __init__(
        self, vision: Vision, weights: Weights, device: torch.device, dtype: torch.dtype, threads: int
    ) -> None:
        self._processor = vision.processor.transformers
        self._hidden_size = vision.config.text_config.hidden_size
        self._device = device
        self._dtype = dtype
        self._threads = threads
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # so that no step waits behind it
        if self._stream:
            _make_convolutions_repeatable()
        self._model = _without_values(vision, device)
        self.tensors = {
            name: _read(weights, name, outline.shape, vision).to(device, dtype, copy=True)
            for name, outline in self._model.state_dict().items()
        }
        self._model.load_state_dict(self.tensors, assign=True)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))

    @property
    def arithmetic(self) -> str:
        """What decides the bits, since these kernels are not ours."""
        versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "pillow")]
        if self._stream:
            return ", ".join([*versions, torch.cuda.get_device_name(self._device)])
        return ", ".join([*versions, torch.backends.cpu.get_cpu_capability(), f"{self._threads} threads"])

    def load(self, message: ImageSource) -> Tensor:
        """Decodes and encodes a request's image. It is for one thread, which is not the steps'."""
        torch.set_num_threads(self._threads)
        features = self.encode(images.decode(message.data))
        wanted = [message.num_tokens, self._hidden_size]
        if list(features.shape[1:]) != wanted:
            raise ValueError(f"an image's embeddings are {list(features.shape[1:])}, and its tokens need {wanted}")
        return features

    @torch.inference_mode()
    def encode(self, image: Image) -> Tensor:
        """[features, tokens, hidden], on the host: the embeddings, and then any DeepStack features."""
        inputs = self._processor(images=[image], return_tensors="pt")
        wanted = inspect.signature(self._model.get_image_features).parameters
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            arguments = {name: torch.as_tensor(inputs[name]).to(self._device) for name in inputs if name in wanted}
            arguments["pixel_values"] = arguments["pixel_values"].to(self._dtype)  # not every tower converts them
            found = self._model.get_image_features(**arguments, return_dict=True)
            features = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
            return torch.stack(list(map(_rows_of, features))).cpu()


def _make_convolutions_repeatable() -> None:
    """These settings are the whole process's, in which only a tower calls cuDNN."""
    torch.backends.cudnn.benchmark = False  # it picks an algorithm by timing, so replicas could differ
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False  # it keeps 10 bits of a float32's 23


def _rows_of(features: Tensor | Sequence[Tensor]) -> Tensor:
    """They may be split by image, or have a dimension for that."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def _without_values(vision: Vision, device: torch.device) -> Any:
    """transformers' model with only its vision modules, and with only the buffers that no checkpoint holds."""
    from transformers import AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(vision.config)
    for name, _ in list(model.named_children()):
        if name not in vision.wiring.modules:
            delattr(model, name)
    stored = model.state_dict()
    for name, buffer in list(model.named_buffers()):
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.empty_like(buffer, device=device))
    model.initialize_weights()  # which fills those, and does nothing for the rest
    return model.eval()


def _read(weights: Weights, name: str, shape: Sequence[int], vision: Vision) -> Tensor:
    older_name = name.replace("vision_tower.", "vision_tower.vision_model.", 1)
    try:
        if name not in weights and (part := _PART_OF_QKV.search(name)) and vision.config.model_type == "kimi_k25":
            return _read_from_wqkv(weights, part, shape, heads=vision.config.vision_config.num_attention_heads)
        return weights.read(name if name in weights or older_name not in weights else older_name, *shape)
    except StartupError as error:
        raise StartupError(f"{error}, for its vision tower, which must not be quantized: {TEXT_ALONE}") from None


def _read_from_wqkv(weights: Weights, name: re.Match[str], shape: Sequence[int], heads: int) -> Tensor:
    """Kimi's files fuse the three projections. Its rope pairs adjacent outputs, and transformers' a head's halves."""
    fused = weights.read(name.string.replace(name[0], "wqkv"), 3 * shape[0], *shape[1:])
    rows = fused.chunk(3)["qkv".index(name["part"])]
    return rows if name["part"] == "v" else rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
