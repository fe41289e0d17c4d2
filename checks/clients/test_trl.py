"""TRL's GRPOTrainer, unmodified, trains a LoRA against Octavo. A second run with a killed worker is the same."""

import json
import os
import sys
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import pytest

from tests.support.servers import SMOL, Server
from tests.support.services import Service, wait_until

STEPS = 20
FLAGS = "--enable-lora --max-loras 2 --enable-trainer-routes --logprobs-mode processed_logprobs --seed 0"
SMALL = "--dtype float32 --max-model-len 64 --kv-cache-memory-bytes 64M --cpu-threads 1"
TRAINER = [sys.executable, str(Path(__file__).with_name("grpo.py"))]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Training(NamedTuple):
    rollouts: list  # for each step, the token ids of each completion
    steps: list  # what TRL logged of each
    moved: float  # requests that a crash cut off


def read_rollouts(folder):
    path = folder / "rollouts.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def kill_within_a_rollout(server, trainer, folder, step):
    wait_until(lambda: len(read_rollouts(folder)) >= step or trainer.process.poll() is not None, seconds=600)
    assert trainer.process.poll() is None, trainer.log()
    (worker,) = server.children("worker")
    generated = server.metric("vllm:generation_tokens_total")
    wait_until(lambda: server.metric("vllm:generation_tokens_total") > generated, seconds=120)
    worker.kill()


def train(folder, kill_after_step=None):
    with (
        Server("serve", SMOL, *FLAGS.split(), *SMALL.split(), "--trainer-dirs", folder) as server,
        Service(SMOL, server.url, folder, command=TRAINER, env=os.environ | ENVIRONMENT) as trainer,
    ):
        if kill_after_step:
            kill_within_a_rollout(server, trainer, folder, kill_after_step)
        assert trainer.process.wait() == 0, trainer.log()
        assert "biases the importance sampling" not in trainer.log()  # its warning of raw logprobs
        moved = server.metric("octavo_requests_moved_total", reason="crash") or 0
    steps = json.loads((folder / "steps.json").read_text())
    return Training(list(map(json.loads, read_rollouts(folder))), steps, moved)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return train(tmp_path_factory.mktemp("first"))


def test_the_policy_learns_to_be_brief(first):
    lengths = [-step["reward"] for step in first.steps]
    before, after = mean(lengths[:5]), mean(lengths[-5:])
    print(f"a completion has {before:.1f} characters in the first 5 steps, and {after:.1f} in the last 5")
    assert len(first.rollouts) == len(lengths) == STEPS
    assert after < 0.9 * before


def test_each_rollout_has_the_logprobs_of_the_trainers_own_adapter(first):
    gap = max(step["sampling/sampling_logp_difference/max"] for step in first.steps)
    print(f"the largest gap between a token's logprob in TRL and in Octavo is {gap:.1e}")
    assert gap < 1e-3


def test_a_run_with_a_killed_worker_has_the_same_rollouts(first, tmp_path):
    second = train(tmp_path, kill_after_step=STEPS // 2)
    print(f"{second.moved:.0f} requests went on after the kill")
    assert second.moved > 0
    assert second.rollouts == first.rollouts
    assert [step["loss"] for step in second.steps] == [step["loss"] for step in first.steps]
