"""--mm-processor-kwargs against the sizes in a model's files."""

import json

import pytest

from octavo_api.settings import TextSettings
from octavo_runtime.image_processor import ImageProcessor
from octavo_runtime.model_files import ModelFiles


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (100, 9000)),
        ({"size": {"shortest_edge": 200, "longest_edge": 5000}}, (200, 5000)),
        ({"size": {"longest_edge": 5000}}, (100, 5000)),
        ({"size": {"shortest_edge": 200, "longest_edge": 5000}, "max_pixels": 4000}, (200, 4000)),
    ],
)
def test_the_users_size_wins_over_the_files_pixels(tmp_path, options, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl"}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 100, "max_pixels": 9000}))
    settings = TextSettings(model=str(tmp_path), mm_processor_kwargs=options)
    size = ImageProcessor.open(ModelFiles.of_model(settings), settings).transformers.size
    assert (size.shortest_edge, size.longest_edge) == expected
