"""What a worker advises when a model is too large."""

import pytest

from octavo_runtime.errors import StartupError
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.quantization.formats import Quantization
from octavo_worker.checkpoint.quantization.schemes import ModelOpt
from octavo_worker.models.registry import read_config
from octavo_worker.startup.memory import check_fit


@pytest.fixture(scope="module")
def config():
    return read_config(ModelFiles.open("shape:llama-3.1-8b"))


@pytest.mark.parametrize(
    ("kind", "gib", "advice"),
    [
        ("cpu", 10, "they would fit with --quantization int8 (7.9 GiB) or --quantization int4 (5.1 GiB)"),
        ("cuda", 6, "they would fit with --quantization int4 (5.1 GiB) or --tensor-parallel-size 4 (3.7 GiB)"),
        ("cpu", 2, "find more memory"),
    ],
)
def test_the_refusal_gives_both_sizes_and_what_would_fit(config, kind, gib, advice):
    device = {"usable": gib << 30, "on_gpu": kind == "cuda", "more_memory": "find more memory"}
    with pytest.raises(StartupError) as refusal:
        check_fit(config=config, quantization=Quantization(), itemsize=2, ranks=1, **device)
    assert str(refusal.value) == f"the weights take 15.0 GiB on each rank, and {gib:.1f} GiB are usable: {advice}"


@pytest.mark.parametrize(
    ("exempt", "gib"),
    [
        ({}, 5.4),
        ({"ignore": ["lm_head", "model.layers.*.self_attn.q_norm"]}, 5.4),
        ({"ignore": ["re:.*self_attn.*"]}, 7.2),
        ({"exclude_modules": [f"model.layers.{index}.self_attn*" for index in range(32)]}, 7.2),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, 7.2),
    ],
)
def test_attention_that_a_checkpoint_leaves_dense_counts_so(config, exempt, gib):
    scheme = ModelOpt.model_validate({"quant_method": "modelopt", "quant_algo": "NVFP4"} | exempt)
    assert round(Quantization(scheme=scheme).weight_bytes(config.parameters, itemsize=2) / 2**30, 1) == gib
