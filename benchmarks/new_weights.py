"""How long new weights take, beside reading their files: `python -m benchmarks.new_weights [MODEL]`.

A change is timed from the request to its reply, on an idle server. Reading puts the files into new memory, on one
thread. Both are timed with the files in the page cache, and again with the files dropped from it.
"""

import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import timed
from octavo_runtime.model_files import ModelFiles
from tests.support.commands import retrained
from tests.support.servers import Server

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROUNDS = 6
TARGET = 2  # the most that a change may take, in reads


def weight_files(folder):
    return sorted(Path(folder).glob("*.safetensors"))


def drop_from_page_cache(folder):
    for path in weight_files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(folder):
    return [path.read_bytes() for path in weight_files(folder)]


def answer(server):
    return server.complete("The capital of France is", max_tokens=4, temperature=0, logprobs=1)["choices"]


def change(server, folder):
    reply = server.post("/update_weights_from_disk", {"model_path": str(folder)})
    assert reply.status_code == 200, reply.text


def measure(server, folders, prepare):
    """The seconds of each read and of each change. The server ends on the weights with which it began."""
    reads, changes = [], []
    for folder in folders * (ROUNDS // 2):
        prepare(folder)
        reads.append(timed(lambda folder=folder: read(folder))[1])
        prepare(folder)
        changes.append(timed(lambda folder=folder: change(server, folder))[1])
    return reads, changes


def summary(seconds):
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def main(model=MODEL):
    files = ModelFiles.open(model)
    files.fetch_weights(safetensors_only=True)
    with tempfile.TemporaryDirectory() as runs:
        old = shutil.copytree(files.folder, Path(runs, "old"))
        new = retrained(old, Path(runs, "new"))
        print(f"{model}: {sum(path.stat().st_size for path in weight_files(old)) / 1e6:.0f} MB")
        with Server("serve", old, "--enable-trainer-routes", "--trainer-dirs", runs) as server:
            expected = answer(server)
            change(server, new)
            assert answer(server) != expected
            change(server, old)
            print(f"{'the files are':20}{'read, s':>22}{'change, s':>22}{'ratio':>7}{'target':>8}")
            for name, prepare in (("in the page cache", read), ("on the disk", drop_from_page_cache)):
                reads, changes = measure(server, [new, old], prepare)
                ratio = statistics.median(changes) / statistics.median(reads)
                print(f"{name:20}{summary(reads):>22}{summary(changes):>22}{ratio:7.2f}{TARGET:8}", flush=True)
            assert answer(server) == expected


if __name__ == "__main__":
    main(*sys.argv[1:])
