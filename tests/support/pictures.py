"""Pictures, and small random models that take them."""

import base64
import io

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
_QWEN_SIZE = {"size": {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}}
# A family's processor and its settings, its tokens, and what its template writes for an image.
KINDS = {
    "gemma3": ("Gemma3", {"size": {"height": 32, "width": 32}}, _GEMMA, "<boi>"),
    "gemma4": ("Gemma4", {"max_soft_tokens": 70, "patch_size": 4}, _GEMMA, "<soft>"),
    "idefics3": (
        "Idefics3",
        {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        _IDEFICS,
        "<image>",
    ),
    **{
        family: ("Qwen2VL", _QWEN_SIZE | {"patch_size": size}, _QWEN, "<|vision_start|><|image_pad|><|vision_end|>")
        for family, size in {
            "qwen2_5_vl": 14,
            "qwen3_vl": 16,
            "qwen3_vl_moe": 16,
            "qwen3_5": 16,
            "qwen3_5_moe": 16,
        }.items()
    },
}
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
    model = random_model(family, top=top | ({"mm_tokens_per_image": 16} if family == "gemma3" else {}), **overrides)
    model.save_pretrained(folder)
    plain = sentencepiece_tokenizer()
    plain.add_tokens(list(tokens.values()), special_tokens=True)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder),
        extra_special_tokens=tokens,
        **plain.special_tokens_map,
    ).save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
    return model


@torch.no_grad()
def reference_logprobs(model, tokens, pictures):
    family = model.config.model_type
    pixels = image_processor(family)(
        images=[pictures] if family in ("idefics3", "gemma3") else pictures, return_tensors="pt"
    )
    inputs = {name: value for name, value in pixels.items() if not name.startswith("num_")}
    ids = torch.tensor([tokens])
    if family != "idefics3":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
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
