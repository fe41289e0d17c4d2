"""What stands for an image in each kind of prompt. It follows from the image's size alone."""

from typing import Any

import numpy as np
from PIL import Image

from octavo_api.text.prompt_images import Layout


class _Idefics3:
    """Tiles row by row, and then the whole image."""

    placeholder = in_text = token = "<image>"
    _EDGE = "<fake_token_around_image>"

    def __init__(self, processor: Any, config: dict[str, Any], tokenizer: Any) -> None:
        self._processor = processor
        patches = processor.max_image_size["longest_edge"] // config["vision_config"].get("patch_size", 32)
        self._run_length = (patches // config.get("scale_factor", 2)) ** 2

    def of(self, width: int, height: int) -> Layout:
        # Its own count of tiles rounds otherwise than its cutting does, so it cuts a blank image.
        blank = Image.new("RGB", (width, height))
        cut = self._processor([blank], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True)
        rows = cut["rows"][0][0]
        columns = cut["cols"][0][0]
        lines = [
            "".join(f"{self._EDGE}<row_{row + 1}_col_{column + 1}>{self.token}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        whole = f"{self._EDGE}<global-img>{self.token}{self._EDGE}"
        text = "".join([*lines, "\n" if lines else "", whole])
        return Layout(text=text, num_runs=rows * columns + 1, run_length=self._run_length)


class _ByProcessor:
    """Its tokens are fixed, and its sizes follow from the processor alone."""

    def __init__(self, processor: Any, config: dict[str, Any], tokenizer: Any) -> None:
        self._processor = processor


class _Glm(_ByProcessor):
    placeholder = token = "<|image|>"
    in_text = f"<|begin_of_image|>{token}<|end_of_image|>"

    def of(self, width: int, height: int) -> Layout:
        patches = self._processor.get_number_of_image_patches(height=height, width=width)
        return Layout(text=self.token, num_runs=1, run_length=patches // self._processor.merge_size**2)


class _Kimi(_Glm):
    placeholder = token = "<|media_pad|>"
    in_text = f"<|media_begin|>image<|media_content|>{token}<|media_end|>"


class _Pixtral(_ByProcessor):
    """A run for each row of tokens."""

    placeholder = in_text = token = "[IMG]"

    def of(self, width: int, height: int) -> Layout:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        size = self._processor.size
        patch = self._processor.patch_size
        outline = np.empty((0, height, width))  # it reads only the shape
        limits = size.longest_edge or (size.height, size.width)
        height, width = get_resize_output_image_size(outline, limits, patch, input_data_format="channels_first")
        if not (height and width):
            raise ValueError("it is too narrow, since scaling it to fit would leave no pixel")
        text = "[IMG_BREAK]".join([self.token] * (height // patch)) + "[IMG_END]"
        return Layout(text=text, num_runs=height // patch, run_length=width // patch)


class _Qwen(_ByProcessor):
    placeholder = token = "<|image_pad|>"
    in_text = f"<|vision_start|>{token}<|vision_end|>"

    def of(self, width: int, height: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size = self._processor.size
        side = self._processor.patch_size * self._processor.merge_size
        height, width = smart_resize(height, width, side, min_pixels=size.shortest_edge, max_pixels=size.longest_edge)
        return Layout(text=self.token, num_runs=1, run_length=height * width // side**2, columns=width // side)


class _Gemma3:
    def __init__(self, processor: Any, config: dict[str, Any], tokenizer: Any) -> None:
        self.placeholder = self.in_text = tokenizer.boi_token
        self.token = tokenizer.image_token
        text = f"\n\n{tokenizer.boi_token}{self.token}{tokenizer.eoi_token}\n\n"
        self._layout = Layout(text=text, num_runs=1, run_length=config.get("mm_tokens_per_image", 256))

    def of(self, width: int, height: int) -> Layout:
        return self._layout


class _Gemma4:
    def __init__(self, processor: Any, config: dict[str, Any], tokenizer: Any) -> None:
        self.placeholder = self.in_text = self.token = tokenizer.image_token
        self._text = f"{tokenizer.boi_token}{self.token}{tokenizer.eoi_token}"
        self._processor = processor

    def of(self, width: int, height: int) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch = self._processor.patch_size
        pooled = self._processor.pooling_kernel_size
        max_patches = self._processor.max_soft_tokens * pooled**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, max_patches, pooling_kernel_size=pooled)
        return Layout(text=self._text, num_runs=1, run_length=height * width // (patch * pooled) ** 2)


# By the image processor's kind. Each takes transformers' processor, the model's config and transformers' tokenizer.
LAYOUTS: dict[str, Any] = {"Idefics3": _Idefics3, "Qwen2VL": _Qwen, "Gemma3": _Gemma3, "Gemma4": _Gemma4}
LAYOUTS |= {"Glm5Next": _Glm, "Kimi": _Kimi, "Pixtral": _Pixtral}
