"""Kimi K2.5's image processor. transformers' needs torchvision, and the model's own is code in its folder."""

import math
from typing import Any, Literal, Self, TypedDict

import numpy as np
from PIL import Image
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from octavo_runtime.errors import first_problem


class KimiImageProcessor(BaseModel):
    """It is called as transformers' are. Of a field's two names, the first is transformers' and the second Kimi's."""

    class valid_kwargs(TypedDict):  # what --mm-processor-kwargs may set
        max_patches: int

    patch_size: PositiveInt = 14
    merge_size: PositiveInt = Field(2, validation_alias=AliasChoices("merge_size", "merge_kernel_size"))
    max_patches: PositiveInt = Field(16384, validation_alias=AliasChoices("max_patches", "in_patch_limit"))
    max_patches_on_a_side: PositiveInt = Field(
        512, validation_alias=AliasChoices(AliasPath("size", "max_height"), "patch_limit_on_one_side")
    )
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    fixed_output_tokens: None = None
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    resample: Literal[3] = 3  # bicubic

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(settings.get("media_proc_cfg", {}) | settings)
        except ValidationError as error:
            raise ValueError(": ".join(first_problem(error))) from None

    def get_number_of_image_patches(self, height: int, width: int) -> int:
        return math.prod(map(self._patches_along, self._shrunk(width, height)))

    def __call__(self, images: list[Image.Image], **_: object) -> dict[str, np.ndarray]:
        (image,) = images
        size = self._shrunk(*image.size)
        columns, rows = map(self._patches_along, size)
        patch = self.patch_size
        padded = image.resize(size, self.resample).crop((0, 0, columns * patch, rows * patch))  # with black
        pixels = ((np.asarray(padded) / 255 - self.image_mean) / self.image_std).astype(np.float32)
        patches = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        return {"pixel_values": patches.reshape(-1, 3, patch, patch), "image_grid_thw": np.array([[1, rows, columns]])}

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        patches = max(width // self.patch_size, 1) * max(height // self.patch_size, 1)
        longest = self.max_patches_on_a_side * self.patch_size
        scale = min(1, math.sqrt(self.max_patches / patches), longest / max(width, height))
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def _patches_along(self, pixels: int) -> int:
        """Once it is padded to whole tokens."""
        return math.ceil(pixels / (self.patch_size * self.merge_size)) * self.merge_size
