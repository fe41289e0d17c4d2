"""Sums across three real ranks, over gloo."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from octavo_worker.parallel import collectives

RANKS = 3
WIDTH = 24


def test_a_large_step_has_the_sums_of_a_small_one_and_moves_the_bytes_of_an_all_reduce(tmp_path):
    command = [sys.executable, "-m", "tests.worker.test_collectives", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE) for rank in range(RANKS)]
    try:
        received = [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    gather = (RANKS - 1) * 7 * WIDTH
    ring_all_reduce = 2 * (RANKS - 1) * 577 * WIDTH // RANKS
    assert received == [[gather, ring_all_reduce]] * RANKS


def numbers_received(parts, rank):
    """By this rank, in summing them."""
    counts = []

    def counted(collective):
        def call(out, x):
            counts.append(out.numel() * (RANKS - 1) // RANKS)
            collective(out, x)

        return call

    def add_in_order(terms, out):
        out.copy_(sum(terms.float()))

    x = parts[rank].clone()
    with (
        patch.object(collectives, "_all_gather", counted(collectives._all_gather)),
        patch.object(dist, "all_to_all_single", counted(dist.all_to_all_single)),
    ):
        collectives.sum_in_rank_order(SimpleNamespace(add_in_order=add_in_order), x, out=x)
    assert torch.equal(x, parts[0] + parts[1] + parts[2])
    assert not torch.equal(x, parts[2] + parts[1] + parts[0])
    return sum(counts)


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = collectives._interface_of("127.0.0.1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    parts = torch.randn(RANKS, 577, WIDTH, generator=torch.Generator().manual_seed(0))
    print(json.dumps([numbers_received(parts[:, :rows], rank) for rows in (7, 577)]))
    dist.destroy_process_group()
