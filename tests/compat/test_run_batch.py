"""An output file that the release began, the working tree finishes. The files in released/ are of format 1."""

import json

from tests.compat.facts import RELEASED
from tests.support.services import run_octavo


def test_an_old_output_resumes(tiny_llama, tmp_path):
    *kept, last = (RELEASED / "batch_output.jsonl").read_text().splitlines()
    output = tmp_path / "output.jsonl"
    output.write_text("\n".join([*kept, last[:60]]))  # as a killed run leaves it

    result = run_octavo("run-batch", tiny_llama, "-i", RELEASED / "batch_input.jsonl", "-o", output)
    *old, new = map(json.loads, output.read_text().splitlines())

    assert old == list(map(json.loads, kept)), result.stderr  # a request that ran again would have a new reply id
    assert (new["id"], new["response"]["status_code"]) == (json.loads(last)["id"], 200)
