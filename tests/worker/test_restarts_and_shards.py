"""A restarted worker's memory, and a checkpoint in many shards."""

import pytest

from octavo_runtime.process import REPLICA_VARIABLE, SUPERVISOR_VARIABLE
from octavo_worker.checkpoint import weight_files
from octavo_worker.startup import memory
from tests.support.in_process import load
from tests.support.tiny_models import save_model


@pytest.mark.parametrize("flags", [{}, {"kv_cache_memory_bytes": "1900K"}], ids=["default pool", "given pool"])
def test_a_restart_beside_a_full_replica_gets_the_same_pool_and_context(tiny_llama, tmp_path, monkeypatch, flags):
    def capacity(replica, stand_in_free_bytes):
        monkeypatch.setenv(REPLICA_VARIABLE, replica)
        monkeypatch.setattr(memory, "available_memory", lambda: stand_in_free_bytes)
        return load(tiny_llama, **flags)[1].capacity

    monkeypatch.setenv(SUPERVISOR_VARIABLE, str(tmp_path))
    first = capacity("1/2", stand_in_free_bytes=4 << 20)
    assert first.max_model_len < 4096  # the pool is what limits it
    assert capacity("1/2", stand_in_free_bytes=2 << 20) == first


def test_each_shards_header_is_read_once(tmp_path, monkeypatch):
    save_model(tmp_path, max_shard_size="100KB")
    opened = []
    safe_open = weight_files.safe_open
    monkeypatch.setattr(weight_files, "safe_open", lambda path, *rest: opened.append(path) or safe_open(path, *rest))
    load(tmp_path, quantization="int8")
    assert len(opened) > 3
    assert opened == sorted(tmp_path.glob("*.safetensors"))
