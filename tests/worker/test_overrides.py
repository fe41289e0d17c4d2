"""--hf-overrides and --rope-scaling."""

import hashlib
import json
import shutil

import pytest
import transformers

from octavo._flags import variables
from octavo._flags.report import Report
from octavo_api.fleet.identity import ModelIdentity
from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import Sampling
from octavo_runtime.errors import StartupError
from octavo_runtime.image_processor import ImageProcessor
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.overrides import overridden
from octavo_runtime.settings import ImageSettings, ModelSource
from octavo_worker.models.registry import read_config
from octavo_worker.vision.description import Vision
from tests.support.in_process import generate, load
from tests.support.tiny_models import edit_config, reference_logprobs, save_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LINEAR = {"rope_type": "linear", "factor": 2.0}
STORED = {
    "transformers 4": {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": LINEAR},
    "transformers 5": {"rope_parameters": LINEAR | {"rope_theta": 500.0}},
}
TOKENS = list(range(3, 43))


@pytest.fixture(params=STORED)
def folder(request, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_config(folder, **STORED[request.param])
    return folder


def files_of(folder, **flags):
    return ModelFiles.of_model(ModelSource(model=str(folder), **flags))


def test_rope_scaling_matches_transformers(folder, tmp_path):
    edited = shutil.copytree(folder, tmp_path / "edited")
    edit_config(edited, rope_theta=None, rope_scaling=None, rope_parameters=YARN | {"rope_theta": 500.0})
    worker = load(folder, rope_scaling=json.dumps(YARN), num_gpu_blocks_override=1024)
    ((output,),) = generate(worker, [(TOKENS, 1, Sampling(temperature=0, logprobs=0))])
    expected, unchanged = (reference_logprobs(model, [TOKENS])[0][-1, output.token] for model in (edited, folder))
    assert output.logprobs.logprob == pytest.approx(expected.item(), abs=1e-3)
    assert abs(expected - unchanged) > 1e-2
    assert worker[1].capacity.max_model_len == 8192
    assert worker[1].config_hash == files_of(folder, rope_scaling=YARN).config_hash()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, ("yarn", 500)),
        ({"rope_scaling": OLD_YARN}, ("yarn", 500)),
        ({"rope_parameters": YARN}, ("yarn", 500)),
        ({"rope_parameters": YARN | {"rope_theta": 70}}, ("yarn", 70)),
        ({"rope_scaling": YARN, "rope_theta": 70}, ("yarn", 70)),
        ({"rope_theta": 70}, ("linear", 70)),
        ({"rope_scaling": None}, ("default", 500)),
    ],
)
def test_either_spelling_of_rope_overrides_either(folder, overrides, expected):
    rope = read_config(files_of(folder, hf_overrides=overrides)).rope_parameters
    assert (rope.rope_type, rope.rope_theta) == expected


def test_plain_fields_are_replaced_under_any_of_their_names(tiny_llama):
    overrides = {"max_position_embeddings": 99, "torch_dtype": "float16", "use_cache": False}
    config = read_config(files_of(tiny_llama, hf_overrides=overrides))
    assert (config.context_length, config.dtype) == (99, "float16")


def test_a_name_that_only_a_validator_reads_may_be_overridden(tmp_path):
    edit_config(save_model(tmp_path, "gemma3_text"), rope_parameters=None)
    assert read_config(files_of(tmp_path, hf_overrides={"rope_local_base_freq": 77})).local_rope.rope_theta == 77
    with pytest.raises(StartupError, match="rope_locl_base_freq is 77, which"):
        read_config(files_of(tmp_path, hf_overrides={"rope_locl_base_freq": 77}))


def test_a_stored_name_that_nothing_reads_may_only_be_repeated(tiny_llama):
    assert read_config(files_of(tiny_llama, hf_overrides={"pretraining_tp": 1})) == read_config(files_of(tiny_llama))
    with pytest.raises(StartupError, match="has pretraining_tp, which a LlamaForCausalLM does not read"):
        read_config(files_of(tiny_llama, hf_overrides={"pretraining_tp": 2}))


def test_a_config_within_the_config_is_merged_and_any_other_object_replaced():
    stored = {"text_config": {"a": 1, "deep": {"b": 2, "c": 3}}, "quantization_config": {"bits": 4, "sym": True}}
    result = overridden(stored, {"text_config": {"deep": {"b": 9}}, "quantization_config": {"bits": 8}})
    assert result == {"text_config": {"a": 1, "deep": {"b": 9, "c": 3}}, "quantization_config": {"bits": 8}}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "with its overrides.*dynamic"),
        ({"rope_scaling": YARN, "hf_overrides": {"rope_parameters": LINEAR}}, "only one of"),
        ({"hf_overrides": {"text_config": {"rope_parameters": YARN}}}, "text_config"),
        ({"hf_overrides": {"eos_token_id": 9}}, "has eos_token_id, which"),
        ({"hf_overrides": {"hiden_size": 1}}, "has hiden_size, which"),
        ({"hf_overrides": {"architectures": ["T5Model"]}}, "T5Model"),
        ({"hf_overrides": {"architectures": None, "model_type": "gpt2"}, "rope_scaling": YARN}, "no rope"),
    ],
)
def test_an_override_that_cannot_be_applied_is_refused(tiny_llama, flags, words):
    with pytest.raises(StartupError, match=words):
        read_config(files_of(tiny_llama, **flags))


def test_a_gateway_refuses_an_engine_with_other_overrides(folder):
    stored = json.loads((folder / "config.json").read_text())
    del stored["transformers_version"]
    released_hash = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
    plain = files_of(folder)
    scaled = files_of(folder, rope_scaling=YARN)

    def objection(gateway, engine_hash):
        replica = pb.Replica(protocol=PROTOCOL_VERSION, config_hash=engine_hash, tokenizer_hash=plain.tokenizer_hash())
        return ModelIdentity.of(gateway).objection(replica)

    assert objection(plain, released_hash) is None
    assert "config.json" in objection(scaled, released_hash)
    assert "config.json" in objection(plain, scaled.config_hash())
    assert objection(scaled, files_of(folder, hf_overrides={"rope_parameters": YARN}).config_hash()) is None


def test_a_tower_takes_the_overrides_that_it_reads_and_refuses_the_others(tmp_path):
    transformers.AutoConfig.for_model("gemma3").save_pretrained(tmp_path)

    def tower_config(**changes):
        files = files_of(tmp_path, hf_overrides={"vision_config": changes})
        return Vision.of(files, read_config(files), ImageSettings()).config.vision_config

    assert tower_config(layer_norm_eps=0.5).layer_norm_eps == 0.5
    with pytest.raises(StartupError, match=r"has vision_config\.rms_norm_eps, which"):
        tower_config(rms_norm_eps=0.5)


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"max_pixel": 5000}, "max_pixel"),
        ({"do_image_splitting": False}, "do_image_splitting"),
        ({"do_resize": False}, "do_resize"),
        ({"patch_size": 7}, "patch_size"),
        ({"do_resize": True, "patch_size": 14, "fps": 2}, None),
    ],
)
def test_an_image_option_that_would_not_apply_is_refused(tmp_path, options, refused):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl"}))

    def settings_hash(options):
        return ImageProcessor.open(files_of(tmp_path), ImageSettings(mm_processor_kwargs=options)).settings_hash

    if refused:
        with pytest.raises(StartupError, match=f"has {refused}, and Octavo supports only size, min_pixels, max_pixels"):
            settings_hash(options)
    else:
        assert settings_hash(options) == settings_hash({})


def test_a_limit_of_vllms_that_would_not_hold_refuses_the_start(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_N_SEQUENCES", "4")
    variables.read(ModelSource.model_fields, report := Report())
    with pytest.raises(StartupError, match="does not support vLLM's VLLM_MAX_N_SEQUENCES"):
        report.raise_problems()
