"""What a worker tells its engine about the model that it loaded."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from octavo_proto import PROTOCOL_VERSION, features
from octavo_proto.steps import Capacity, WorkerInfo
from octavo_runtime.fingerprint import config_hash
from octavo_runtime.model_files import ModelFiles

_SAMPLES_A_FILE = 1024
_SAMPLE_BYTES = 256


def weights_hash(paths: Sequence[Path]) -> str:
    """Of evenly spaced samples, since reading a large model a second time would take minutes."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        stride = max(size // _SAMPLES_A_FILE, _SAMPLE_BYTES)
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def describe(
    files: ModelFiles, weight_files: Sequence[Path], dtype: str, quantization: str, vocab_size: int, capacity: Capacity
) -> WorkerInfo:
    """`weight_files` are those that were read: none, for random weights."""
    return WorkerInfo(
        protocol=PROTOCOL_VERSION,
        model=files.name,
        revision=files.commit,
        tokenizer_hash=files.tokenizer_hash(),
        dtype=dtype,
        vocab_size=vocab_size,
        capacity=capacity,
        config_hash=config_hash(files),
        weights_hash=weights_hash(weight_files) if weight_files else "dummy",
        quantization=quantization,
        features=features.supported(),
    )
