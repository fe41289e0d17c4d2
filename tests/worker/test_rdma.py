"""The warning about locked memory, with stand-ins for the adapters, the limit and the capabilities."""

import resource

import pytest

from octavo_worker.parallel import rdma

MIB = 1 << 20
NO_CAPABILITIES = "0000000000000000"
WITH_IPC_LOCK = "00000000a80465fb"


@pytest.mark.parametrize(
    ("adapter", "limit", "capabilities", "disabled", "warns"),
    [
        ("uverbs0", 8 * MIB, NO_CAPABILITIES, "0", True),
        ("uverbs0", 8 * MIB, NO_CAPABILITIES, "1", False),
        ("uverbs0", 8 * MIB, WITH_IPC_LOCK, "0", False),
        ("uverbs0", resource.RLIM_INFINITY, NO_CAPABILITIES, "0", False),
        ("rdma_cm", 8 * MIB, NO_CAPABILITIES, "0", False),
    ],
)
def test_a_node_with_rdma_and_little_locked_memory_warns(
    tmp_path, monkeypatch, caplog, adapter, limit, capabilities, disabled, warns
):
    (tmp_path / adapter).touch()
    (tmp_path / "status").write_text(f"CapBnd:\t{WITH_IPC_LOCK}\nCapEff:\t{capabilities}\n")
    limits = [(64 << 10, limit)]
    monkeypatch.setattr(rdma, "_ADAPTERS", tmp_path)
    monkeypatch.setattr(rdma, "_STATUS", tmp_path / "status")
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    monkeypatch.setenv("NCCL_IB_DISABLE", disabled)
    rdma.allow_locked_memory()
    assert limits[-1] == (limit, limit)
    assert ("may lock only 8 MiB" in caplog.text) == warns
