"""What is peculiar to some vision families: their published files, their processors and their layouts."""

import asyncio
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo_api.errors import InvalidRequestError
from octavo_api.images.layouts import LAYOUTS
from octavo_runtime.errors import StartupError
from octavo_runtime.image_processor import ImageProcessor
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.settings import ImageSettings
from octavo_worker.checkpoint.loader import Checkpoint
from octavo_worker.models.registry import read_config
from octavo_worker.vision.description import Vision
from octavo_worker.vision.tower import Tower
from tests.support import pictures, probes
from tests.support.shapes.basic import SHAPES
from tests.support.tiny_models import edit_config, edit_tensors
from tests.worker.test_images_and_adapters import check, image_job, prepared

_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
_INT4_EXPERTS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", "re:.*mlp\\.(gate|up|gate_up|down)_proj.*"],
}
# Where what transformers saves differs from the published files.
_KIMI_RESPELLINGS = {".model.blocks.": ".model.layers.", ".encoder.patch_embed.": ".patch_embed.", "model.mm_": "mm_"}
_IN_A_KIMI_BLOCK = ("norm0", "norm1", "wqkv", "wo", "mlp.fc0", "mlp.fc1")
_KIMI_TOWER_LAYERS = {
    *(f"vision_tower.encoder.blocks.0.{part}" for part in _IN_A_KIMI_BLOCK),
    *(f"vision_tower.{part}" for part in ("encoder.final_layernorm", "patch_embed.proj", "patch_embed.pos_emb")),
    *(f"mm_projector.{part}" for part in ("pre_norm", "proj.0", "proj.2")),
}


def packed_int4(weight):
    """compressed-tensors' tensors, by the ends of their names, and the weight that they stand for."""
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes.long() + 8).view(len(weight), -1, 8) << torch.arange(0, 32, 4)
    stored = {"_packed": nibbles.sum(2).int(), "_scale": scales[..., 0], "_shape": torch.tensor(weight.shape)}
    return stored, (codes * scales).flatten(1)


@torch.no_grad()
def save_as_kimi_publishes(folder):
    """With int4 experts, Kimi's own names in its config, and code that must not run. Returns the model."""
    model = pictures.save_vision_model(folder, "kimi_k25", hidden_size=64, moe_intermediate_size=32)
    tensors = load_file(folder / "model.safetensors")
    for saved, published in _KIMI_RESPELLINGS.items():
        tensors = {name.replace(saved, published): tensor for name, tensor in tensors.items()}
    text = {name for name in tensors if name.startswith(("language_model.model.", "language_model.lm_head."))}
    assert {name.rpartition(".")[0] for name in tensors.keys() - text} == _KIMI_TOWER_LAYERS
    for name in [name for name in text if re.search(r"\.experts\.\d", name)]:
        stored, _ = packed_int4(tensors.pop(name))
        tensors |= {name + ending: tensor.contiguous() for ending, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    for weight in (weight.flatten(0, 1) for name, weight in model.named_parameters() if ".experts." in name):
        weight.copy_(packed_int4(weight)[1])

    (folder / "own_code.py").write_text("raise SystemExit('code from the folder ran')")
    own_code = {"auto_map": dict.fromkeys(("AutoConfig", "AutoModel"), "own_code.Kimi")}
    config = json.loads((folder / "config.json").read_text()) | own_code
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"] |= own_code | {"model_type": "kimi_k2", "quantization_config": _INT4_EXPERTS}
    config["vision_config"] |= {"_attn_implementation": "flash_attention_2", "merge_type": "sd2_tpool"}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def test_kimi_as_it_is_published(tmp_path):
    job, expected = image_job(save_as_kimi_publishes(tmp_path), tmp_path)
    check(probes.traces(**job, every_way=True), expected)
    assert not probes.load(tmp_path, language_model_only=True)[1].image_settings


def test_a_kimi_tower_or_processor_that_would_differ_is_refused_by_name(tmp_path):
    model = pictures.save_vision_model(tmp_path, "kimi_k25")
    (tmp_path / "model.safetensors").unlink()  # so each refusal comes before the weights are read
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": {"fixed_output_tokens": 64}}))
    with pytest.raises(StartupError, match="fixed_output_tokens"):
        probes.load(tmp_path)
    edit_config(tmp_path, vision_config=model.config.vision_config.to_dict() | {"merge_type": "sd2"})
    with pytest.raises(StartupError, match=r"vision_config.merge_type is 'sd2'.*--language-model-only"):
        probes.load(tmp_path)


def test_gemma_unifieds_published_names_load_and_its_audio_is_left_out(tmp_path):
    pictures.save_vision_model(tmp_path, "gemma4_unified")
    published = {"model.vision_embedder.pos_embedding", "model.embed_vision.embedding_projection.weight"}
    assert published < load_file(tmp_path / "model.safetensors").keys()
    edit_config(tmp_path, audio_config={"model_type": "gemma4_unified_audio", "audio_embed_dim": 8})
    edit_tensors(tmp_path, {"model.embed_audio.embedding_projection.weight": torch.randn(72, 8)})
    assert probes.load(tmp_path)[1].capacity.longest_run == 70
    assert probes.load(tmp_path, language_model_only=True)[1].capacity.longest_run == 0
    edit_tensors(tmp_path, {"model.vision_embedder.gate.weight": torch.ones(3)})
    with pytest.raises(StartupError, match=r"does not use: model\.vision_embedder\.gate\.weight"):
        probes.load(tmp_path)


def test_qwen2_vl_as_it_is_published_with_no_text_config(tmp_path):
    model = pictures.save_vision_model(tmp_path, "qwen2_vl")
    text = model.config.text_config.to_dict() | {"model_type": "qwen2_vl", "architectures": None}
    rope = {"rope_parameters": None, "rope_theta": 700.0, "rope_scaling": {"type": "mrope", "mrope_section": [4, 4, 4]}}
    edit_config(tmp_path, **text | rope, text_config=None)
    job, expected = image_job(model, tmp_path)
    check(probes.traces(**job, every_way=True), expected)


def test_a_ministral_takes_images(tmp_path):
    ministral = SHAPES["ministral3"] | {"model_type": "ministral3", "sliding_window": None}
    job, expected = image_job(pictures.save_vision_model(tmp_path, "mistral3", **ministral), tmp_path)
    check(probes.traces(**job, every_way=True), expected)


def test_each_row_of_a_mistral_image_ends_with_a_break_and_the_last_with_the_end(tmp_path):
    pictures.save_vision_model(tmp_path, "mistral3")
    request = asyncio.run(prepared(tmp_path, pictures.asking(pictures.noise(13, 36))))
    image, row_end, end = range(pictures.IMAGE_TOKEN, pictures.IMAGE_TOKEN + 3)
    first = request.images[0].starts[0]
    assert request.prompt_tokens[first : first + 9] == [image, image, row_end] * 2 + [image, image, end]
    assert request.images[0].starts == [first, first + 3, first + 6]
    with pytest.raises(InvalidRequestError, match="image 1 cannot be used: it is too narrow"):
        asyncio.run(prepared(tmp_path, pictures.asking(pictures.noise(200, 2))))


def processor_of(folder, model_type, stored, **options):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    return ImageProcessor.open(ModelFiles.open(str(folder)), ImageSettings(mm_processor_kwargs=options))


@pytest.mark.parametrize(
    ("model_type", "stored", "options", "tokens"),
    [
        ("kimi_k25", {"media_proc_cfg": {"in_patch_limit": 100}}, {}, [1, 2, 35, 15]),
        ("kimi_k25", {"media_proc_cfg": {"in_patch_limit": 100}}, {"max_patches": 400}, [1, 2, 88, 15]),
        ("kimi_k25", {"size": {"max_height": 6, "max_width": 6}}, {}, [1, 2, 6, 3]),
        ("glm5_next", {}, {"min_image_tokens": 1, "max_image_tokens": 12}, [1, 2, 12, 12]),
    ],
)
def test_a_layout_has_a_token_for_every_four_patches(tmp_path, model_type, stored, options, tokens):
    processor = processor_of(tmp_path, model_type, stored, **options)
    layouts = LAYOUTS[processor.kind](processor.transformers, {}, None)
    sizes = [(1, 1), (29, 28), (300, 200), (3, 400)]
    patches = [len(processor.transformers(images=[pictures.noise(*size)])["pixel_values"]) for size in sizes]
    assert [layouts.of(*size).run_length for size in sizes] == [count / 4 for count in patches] == tokens


@pytest.mark.parametrize("family", ["gemma4_unified", "kimi_k25", "mistral3", "qwen2_vl"])
def test_a_tower_runs_in_bfloat16_as_on_a_gpu(tmp_path, family):
    model = pictures.save_vision_model(tmp_path, family)
    files = ModelFiles.open(str(tmp_path))
    config = read_config(files)
    weights = Checkpoint(files, safetensors_only=True, renames=config.tensor_renames)
    tower = Tower(Vision.of(files, config, ImageSettings()), weights, torch.device("cpu"), torch.bfloat16, threads=1)
    picture = pictures.noise(70, 60)
    with torch.no_grad():
        (expected,) = model.model.get_image_features(**pictures.reference_inputs(family, [picture])).pooler_output
    assert (tower.encode(picture)[0] - expected).norm() < 0.05 * expected.norm()
