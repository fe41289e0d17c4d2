"""Pictures, and small random models that take them."""

import base64
import io
import json
import math

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.shapes.basic import TOKENIZER_SIZE
from tests.support.tiny_models import random_model, sentencepiece_tokenizer

IMAGE_TOKEN = TOKENIZER_SIZE  # the first that is added
_QWEN = {"image_token": "<|image_pad|>", "opening": "<|vision_start|>", "closing": "<|vision_end|>"}
_GEMMA = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_IDEFICS = {"image_token": "<image>", "edge": "<fake_token_around_image>", "whole": "<global-img>"}
_GLM = {"image_token": "<|image|>", "opening": "<|begin_of_image|>", "closing": "<|end_of_image|>"}
_KIMI = {"image_token": "<|media_pad|>", "opening": "<|media_begin|>", "content": "<|media_content|>"}
_KIMI |= {"closing": "<|media_end|>"}
_PIXTRAL = {"image_token": "[IMG]", "row_end": "[IMG_BREAK]", "closing": "[IMG_END]"}
_KIMI_SETTINGS = {"in_patch_limit": 40, "patch_limit_on_one_side": 9, "patch_size": 14, "merge_kernel_size": 2}
_KIMI_SETTINGS |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.5], "fixed_output_tokens": None}
_QWEN_SIZE = {"size": {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}}
# A family's processor and its settings, its tokens, and what its template writes for an image.
KINDS = {
    "gemma3": ("Gemma3", {"size": {"height": 32, "width": 32}}, _GEMMA, "<boi>"),
    "gemma4": ("Gemma4", {"max_soft_tokens": 70, "patch_size": 4}, _GEMMA, "<soft>"),
    "gemma4_unified": ("Gemma4", {"max_soft_tokens": 70, "patch_size": 4}, _GEMMA, "<soft>"),
    "glm5_next": ("Glm5Next", {"max_image_tokens": 16}, _GLM, "<|begin_of_image|><|image|><|end_of_image|>"),
    "kimi_k25": (None, _KIMI_SETTINGS, _KIMI, "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>"),
    "mistral3": ("Pixtral", {"size": {"longest_edge": 84}, "patch_size": 6}, _PIXTRAL, "[IMG]"),
    "idefics3": (
        "Idefics3",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        _IDEFICS,
        "<image>",
    ),
    **{
        family: ("Qwen2VL", _QWEN_SIZE | {"patch_size": size}, _QWEN, "<|vision_start|><|image_pad|><|vision_end|>")
        for family, size in {
            "qwen2_vl": 14,
            "qwen2_5_vl": 14,
            "qwen3_vl": 16,
            "qwen3_vl_moe": 16,
            "qwen3_5": 16,
            "qwen3_5_moe": 16,
            "qwen4": 16,
            "qwen4_exp": 16,
            "qwen4_moe": 16,
        }.items()
    },
}
_AT_THE_TOP = {"gemma3": {"mm_tokens_per_image": 16}, "kimi_k25": {"projection_hidden_size": 16}}
# As published ones, it has no place for an image in a tool's result.
_TEMPLATE = """{{ bos_token }}{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}\
{% else %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}\
{% elif m.role != 'tool' %}PLACEHOLDER{% endif %}{% endfor %}{% endif %},{% endfor %}assistant:"""


def image_processor(family):
    kind, settings, _, _ = KINDS[family]
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


def save_vision_model(folder, family, **overrides):
    """Returns the model."""
    _, _, tokens, placeholder = KINDS[family]
    top = {"image_token_index" if family == "gemma3" else "image_token_id": IMAGE_TOKEN}
    model = random_model(family, top=top | _AT_THE_TOP.get(family, {}), **overrides)
    model.save_pretrained(folder)
    plain = sentencepiece_tokenizer()
    plain.add_tokens(list(tokens.values()), special_tokens=True)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder),
        extra_special_tokens=tokens,
        **plain.special_tokens_map,
    ).save_pretrained(folder)
    if family == "kimi_k25":  # as it is published, with the name of its own code
        own_code = {"auto_map": {"AutoImageProcessor": "own_code.Processor"}}
        (folder / "preprocessor_config.json").write_text(json.dumps(own_code | {"media_proc_cfg": _KIMI_SETTINGS}))
    else:
        image_processor(family).save_pretrained(folder)
    return model


def _stand_in_for_kimis_processor(pictures):
    """transformers' needs torchvision. This one cuts out each patch by itself."""
    patches = []
    grids = []
    for picture in pictures:
        whole_patches = (picture.width // 14) * (picture.height // 14)
        scale = min(1, math.sqrt(40 / whole_patches), *(9 * 14 / side for side in picture.size))
        small = picture.resize([int(side * scale) for side in picture.size], Image.Resampling.BICUBIC)
        canvas = Image.new("RGB", [side + -side % 28 for side in small.size], "black")
        canvas.paste(small)
        grids.append([1, canvas.height // 14, canvas.width // 14])
        for y, x in np.ndindex(*grids[-1][1:]):
            patch = np.array(canvas.crop((14 * x, 14 * y, 14 * x + 14, 14 * y + 14))) / 255
            patches.append(np.moveaxis((patch - _KIMI_SETTINGS["image_mean"]) / _KIMI_SETTINGS["image_std"], -1, 0))
    return {"pixel_values": torch.tensor(np.array(patches)).float(), "image_grid_thw": torch.tensor(grids)}


def _stand_in_for_gemma_unifieds_processor(pictures):
    """transformers' needs torchvision. It joins the 3 x 3 patches of Gemma 4's that make a token, as this does."""
    small = image_processor("gemma4")(images=pictures, return_tensors="pt")
    pixels = torch.zeros(len(pictures), 70, 12, 12, 3)
    positions = torch.full((len(pictures), 70, 2), -1)
    for index, places in enumerate(small["image_position_ids"].tolist()):
        columns = max(x for x, _ in places) // 3 + 1
        for patch, (x, y) in zip(small["pixel_values"][index], places, strict=True):
            if x >= 0:
                token = y // 3 * columns + x // 3
                top, left = 4 * (y % 3), 4 * (x % 3)
                pixels[index, token, top : top + 4, left : left + 4] = patch.view(4, 4, 3)
                positions[index, token] = torch.tensor([x // 3, y // 3])
    return {"pixel_values": pixels.flatten(2), "image_position_ids": positions}


def reference_inputs(family, pictures):
    if family == "kimi_k25":
        return _stand_in_for_kimis_processor(pictures)
    if family == "gemma4_unified":
        return _stand_in_for_gemma_unifieds_processor(pictures)
    options = {"patch_size": 12} if family == "mistral3" else {}  # as PixtralProcessor gives it, for 2 x 2 patches
    images = [pictures] if family in ("idefics3", "gemma3") else pictures
    pixels = image_processor(family)(images=images, return_tensors="pt", **options)
    return {name: value for name, value in pixels.items() if not name.startswith("num_")}


@torch.no_grad()
def reference_logprobs(model, tokens, pictures):
    family = model.config.model_type
    inputs = reference_inputs(family, pictures)
    ids = torch.tensor([tokens])
    if family not in ("idefics3", "glm5_next", "kimi_k25", "mistral3"):
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
    if family == "gemma4_unified":
        # Left alone, its forward pass lets an image's tokens see ahead in the global layers too. `generate` does not.
        embedded = model.get_input_embeddings()(ids)
        types = inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(model.config, embedded, None, None, None, types)
    return model(input_ids=ids, **inputs).logits[0].log_softmax(-1).numpy()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def drawings():
    """A red disc, two words and a chessboard."""
    disc, words, board = (Image.new("RGB", size, "white") for size in ((640, 480), (700, 260), (400, 400)))
    ImageDraw.Draw(disc).ellipse((170, 90, 470, 390), fill="red")
    ImageDraw.Draw(words).text((40, 70), "OPEN TODAY", fill="black", font_size=100)
    for x, y in np.ndindex(8, 8):
        ImageDraw.Draw(board).rectangle(
            (x * 50, y * 50, x * 50 + 49, y * 50 + 49), fill=("white", "black")[(x + y) % 2]
        )
    return [disc, words, board]


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, format=kind, **options)
    return file.getvalue()


def with_repeated_scans(side, count):
    """A progressive JPEG with this many scans beyond its own six."""
    data = file_of(Image.new("L", (side, side)), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return data[:-2] + last_scan * count + data[-2:]


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A chat of one message. A part that is not text is an image, or a URL in a tuple."""

    def part_of(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": part[0] if isinstance(part, tuple) else data_url(part)}}

    return [{"role": "user", "content": list(map(part_of, parts))}]
