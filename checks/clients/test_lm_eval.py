"""lm-evaluation-harness scores a model through Octavo as it does through its own transformers back end."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.servers import SMOL

TOLERANCE = 1e-3  # nats, on the sum over a continuation's tokens

CAPITALS = {
    "Australia": "Canberra",
    "Austria": "Vienna",
    "Brazil": "Brasília",
    "Canada": "Ottawa",
    "Colombia": "Bogotá",
    "Egypt": "Cairo",
    "France": "Paris",
    "Iceland": "Reykjavík",
    "India": "New Delhi",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Malaysia": "Kuala Lumpur",
    "Moldova": "Chișinău",
    "Morocco": "Rabat",
    "Nigeria": "Abuja",
    "Norway": "Oslo",
    "Peru": "Lima",
    "Switzerland": "Bern",
    "Togo": "Lomé",
    "Turkey": "Ankara",
}
TASKS = {
    "capital_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "capital_generation": {
        "output_type": "generate_until",
        "doc_to_text": "Country: Italy\nCapital: Rome\n\nCountry: {{country}}\nCapital:",
        "doc_to_target": " {{capital}}",
        "target_delimiter": "",
        "generation_kwargs": {"until": ["\n"], "do_sample": False, "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, cities = tmp_path_factory.mktemp("tasks"), list(CAPITALS.values())
    with (folder / "items.jsonl").open("w") as file:
        for place, (country, capital) in enumerate(CAPITALS.items()):
            choices = sorted(cities[(place + step) % len(cities)] for step in (0, 3, 7, 11))
            item = {"country": country, "capital": capital, "choices": choices, "answer": choices.index(capital)}
            print(json.dumps(item), file=file)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | source | task))
    return folder


def evaluate(tasks, folder, back_end, arguments, *flags):
    """Each task's scores, and its items as the harness logs them."""
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", arguments, *flags]
    command += ["--include_path", tasks, "--tasks", ",".join(TASKS), "--log_samples", "--output_path", folder]
    environment = os.environ | {
        "HF_DATASETS_CACHE": str(folder / "cache"),
        "HF_DATASETS_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr[-4000:]
    (summary,) = folder.rglob("results_*.json")
    found = {}
    for name, results in json.loads(summary.read_text())["results"].items():
        (log,) = folder.rglob(f"samples_{name}_*.jsonl")
        items = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda item: item["doc_id"])
        assert len(items) == len(CAPITALS)
        scores = {each["metric"]: results[f"{each['metric']},none"] for each in TASKS[name]["metric_list"]}
        found[name] = scores, [response for item in items for response in item["filtered_resps"]]
    return found


@pytest.fixture(scope="module", autouse=True)
def running_reference(tasks, tmp_path_factory):
    """It runs while the server starts and answers."""
    arguments = "hf", f"pretrained={SMOL},dtype=float32", "--device", "cpu", "--batch_size", "8"
    with ThreadPoolExecutor() as pool:
        yield pool.submit(evaluate, tasks, tmp_path_factory.mktemp("hf"), *arguments)


@pytest.fixture(scope="module")
def reference(running_reference, served):
    return running_reference.result()


@pytest.fixture(scope="module")
def served(tasks, tmp_path_factory, request):
    smol = request.getfixturevalue("smol")
    arguments = f"model={SMOL},base_url={smol.url}/v1/completions,max_retries=1"
    return evaluate(tasks, tmp_path_factory.mktemp("served"), "local-completions", arguments, "--batch_size", "8")


@pytest.mark.parametrize("task", TASKS)
def test_the_scores_are_the_same(reference, served, task):
    (expected, _), (scores, _) = reference[task], served[task]
    print(f"{task}: {scores} from Octavo, {expected} from transformers")
    assert scores == expected
    assert all(score > 0 for score in scores.values())


def test_each_log_likelihood_is_the_same(reference, served):
    (_, expected), (_, found) = reference["capital_choice"], served["capital_choice"]
    gaps = [abs(float(ours) - float(theirs)) for (ours, _), (theirs, _) in zip(found, expected, strict=True)]
    print(f"the largest gap in {len(gaps)} log-likelihoods is {max(gaps):.1e}")
    assert all(gap < TOLERANCE for gap in gaps), max(gaps)
    is_greedy = [str(flag) for _, flag in found]
    assert is_greedy == [str(flag) for _, flag in expected]
    assert set(is_greedy) == {"True", "False"}


def test_each_generated_text_is_the_same(reference, served):
    assert served["capital_generation"][1] == reference["capital_generation"][1]
