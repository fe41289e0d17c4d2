"""How `make gpu-check` runs its jobs and tells of them."""

import json
import math
import time

import pytest

from benchmarks.gpu_check import stages
from benchmarks.gpu_check.__main__ import run
from benchmarks.gpu_check.cut_models import CUT_MODELS, model_of
from benchmarks.gpu_check.record import Record
from octavo_runtime.model_files import ModelFiles
from octavo_worker.checkpoint.quantization.formats import choose_quantization
from octavo_worker.models.registry import read_config
from octavo_worker.settings import WorkerSettings

PYTEST = ["pytest", "-p", "benchmarks.gpu_check.pytest_plugin", "-p", "no:cacheprovider"]


def outcomes(folder):
    return json.loads((folder / "figures.json").read_text())["stages"]


def test_a_failure_is_shown_though_pytest_never_ends(tmp_path, capsys):
    tests = tmp_path / "test_doomed.py"
    tests.write_text("import os\ndef test_wrong(): assert 1 + 1 == 3\ndef test_fatal(): os._exit(0)\n")
    record = Record(tmp_path, device="cpu", is_continued=False)
    run([stages.Job("doomed", [*PYTEST, str(tests)])], device="cpu", deadline=math.inf, record=record)
    assert "assert (1 + 1) == 3" in capsys.readouterr().out
    (failure,) = outcomes(tmp_path)["doomed"]["failures"]
    assert "test_wrong" in failure
    assert record.not_passed == ["doomed"]


def test_jobs_share_the_memory_and_only_a_peer_may_lack_time(tmp_path):
    def sleeper(name, **fields):
        return stages.Job(name, ["timeit", "-n", "1", "import time; time.sleep(60)"], **fields)

    jobs = [sleeper("first", gib=6), sleeper("large", gib=6), sleeper("small", gib=2, peer="json")]
    record = Record(tmp_path, device="cpu", is_continued=False)
    run(jobs, device="cpu", deadline=time.monotonic() + 1, record=record, at_once=3, gib=10)
    statuses = {job: outcome["status"] for job, outcome in outcomes(tmp_path).items()}
    assert statuses == {"first": "OUT OF TIME", "large": "NOT RUN", "small": "OUT OF TIME"}
    assert record.not_passed == ["first", "large"]


@pytest.mark.parametrize("name", CUT_MODELS)
def test_a_cut_models_job_asks_for_room_for_its_weights_and_its_steps(name):
    config = read_config(ModelFiles.of_model(WorkerSettings(model=model_of(name))))
    weights = choose_quantization(None, config.quantization_config).weight_bytes(config.parameters, itemsize=2)
    (job,) = [job for job in stages.checks("cuda") if job.part == name]
    # Beside the weights lie a KV pool of 2 GiB, a step's activations and the CUDA context.
    assert 4 <= job.gib - weights / 2**30 <= 10
