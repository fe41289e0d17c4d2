"""An output file that the release began, the working tree finishes."""

import json
from pathlib import Path

from checks.compat.client import exact_json
from checks.compat.trees import PATIENCE, models, tree
from checks.compat.workload import SAMPLING, TEXT, assert_same

FLAGS = ["--device", "cpu", "--cpu-threads", 1, "--num-gpu-blocks-override", 512, "--stall-timeout", PATIENCE]


def write_requests(path: Path) -> None:
    lines = []
    for name, body in (TEXT | SAMPLING).items():
        url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        lines.append(json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}))
    path.write_text("\n".join(["a line that is not JSON", *lines]) + "\n")


def outcome(line: str) -> dict:
    """A record without what differs from run to run, such as the time."""
    record = exact_json(line)
    return {"id": record["id"], "custom_id": record["custom_id"], "choices": record["response"]["body"]["choices"]}


def test_an_old_output_resumes(tmp_path):
    requests = tmp_path / "requests.jsonl"
    results = tmp_path / "results.jsonl"
    write_requests(requests)
    command = ["-m", "octavo", "run-batch", models() / "llama", "-i", requests, "-o", results, *FLAGS]
    tree("old").run(*command)
    old = results.read_text().splitlines()

    # As a killed run leaves it, with its last record cut off.
    kept = len(old) // 2
    results.write_text("\n".join([*old[:kept], old[kept][:60]]))
    tree("new").run(*command)
    new = results.read_text().splitlines()

    # A request that ran again would have a new completion id.
    assert list(map(json.loads, new[:kept])) == list(map(json.loads, old[:kept]))
    assert_same(list(map(outcome, old[kept:])), list(map(outcome, new[kept:])))
