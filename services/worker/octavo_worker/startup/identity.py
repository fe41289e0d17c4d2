"""What a worker tells its engine about the model that it loaded."""

import hashlib

import torch

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Capacity, WorkerInfo
from octavo_runtime.errors import StartupError
from octavo_runtime.fingerprint import config_hash
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.checksum import Checksum
from octavo_worker.parallel import collectives


def agreed_weights_hash(checksum: Checksum | None, node: int, device: torch.device) -> str:
    """Node 0's, on every rank. Only the first rank of each node has a checksum, which is of that node's files."""
    own = checksum.wait() if checksum else bytes(hashlib.sha256().digest_size)
    shared = torch.tensor(list(own), dtype=torch.uint8, device=device)
    collectives.from_first_rank(shared)
    first = bytes(shared.tolist())
    if checksum and own != first:
        raise StartupError(f"node {node} has weights {own.hex()[:12]}, and node 0 has {first.hex()[:12]}")
    return first.hex()


def describe(
    files: ModelFiles, weights_hash: str, dtype: str, quantization: str, vocab_size: int, capacity: Capacity
) -> WorkerInfo:
    return WorkerInfo(
        protocol=PROTOCOL_VERSION,
        model=files.name,
        revision=files.commit,
        tokenizer_hash=files.tokenizer_hash(),
        dtype=dtype,
        vocab_size=vocab_size,
        capacity=capacity,
        config_hash=config_hash(files),
        weights_hash=weights_hash,
        quantization=quantization,
    )
