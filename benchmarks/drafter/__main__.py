import argparse
import json
import time
from pathlib import Path

import torch

from benchmarks.drafter import measuring, texts, training


def _stage(path, make):
    """Makes the file or folder, unless an earlier run has."""
    if not path.exists():
        start = time.perf_counter()
        make(path)
        print(f"{path}: {time.perf_counter() - start:.0f} s", flush=True)
    return path


def _save(content, path):
    path.write_text(json.dumps(content))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafter")
    parser.add_argument("folder", type=Path, help="keeps each stage's output; delete one to make it again")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    path = _stage(folder / "texts.json", lambda path: _save(texts.write_texts(), path))
    written = json.loads(path.read_text())
    states = _stage(folder / "states.pt", lambda path: torch.save(training.read_texts(written["training"]), path))
    drafter = _stage(folder / "dspark", lambda path: training.train(torch.load(states), path))
    held_out = written["held_out"]
    library = _stage(folder / "library.json", lambda path: _save(measuring.ask_library(drafter, held_out), path))
    measuring.compare_acceptance(drafter, held_out, json.loads(library.read_text()))
    measuring.compare_speed(drafter, held_out)


if __name__ == "__main__":
    main()
