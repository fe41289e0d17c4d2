"""Times some CPU kernels within the steps of a model with random weights, as its context grows."""

import json
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Sampling
from octavo_worker.kernels.cpu.recorder import Recorder
from tests.support.in_process import load

CONTEXTS = (4000, 10000, 20000, 40000)
PROMPT_TAIL = 1000  # the tokens before each of them whose steps count
DECODED = 32  # tokens at each of them
BALLAST_BYTES = 256 << 20  # read before each step, as a whole model's weights are, so that no state stays in a cache


class Timing(NamedTuple):
    """Of one step."""

    end: int  # its position
    tokens: int
    seconds: float
    seconds_by_part: dict[str, float]
    blocks: int  # that the request holds in its last cache group, which is the recurrent state if there is one


class Stopwatch:
    """Sums the time of each part. A recording stops before and after one to read the clock."""

    def __init__(self, parts):
        """By name, the first and the last kernel of each."""
        self.parts = parts
        self.seconds = Counter()

    def around(self, call):
        def timed(recorder, kernel, /, *sizes, **arguments):
            for name, (first, _) in self.parts.items():
                if kernel is first:
                    self._read_clock(recorder, name, sign=-1)
            call(recorder, kernel, *sizes, **arguments)
            for name, (_, last) in self.parts.items():
                if kernel is last:
                    self._read_clock(recorder, name, sign=1)

        return timed

    def _read_clock(self, recorder, name, sign):
        def read(*_):
            self.seconds[name] += sign * time.perf_counter()

        recorder.call_python(read, torch.empty(0), torch.empty(0))


def steps(config, parts, lengths, new_tokens):
    """A request for each length. Each continues the prompt of the one before, which it finds in the cache."""
    watch = Stopwatch(parts)
    with tempfile.TemporaryDirectory() as folder, patch.object(Recorder, "call", watch.around(Recorder.call)):
        (Path(folder) / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 65536}))
        runner, info = load(folder, load_format="dummy", kv_cache_memory_bytes="1G")
    scheduler = Scheduler(info.capacity, prefix_caching=True)
    ballast = np.ones(BALLAST_BYTES, np.uint8)
    prompt = torch.randint(30000, (max(lengths),)).tolist()
    for index, length in enumerate(lengths):
        request = Request(index, prompt[:length], length, length + new_tokens, Sampling())
        scheduler.add(request)
        while step := scheduler.schedule():
            ballast.max()
            watch.seconds.clear()
            start = time.perf_counter()
            result = runner.launch(step).wait()
            seconds = time.perf_counter() - start
            blocks = len(request.tables[-1].held)
            yield Timing(request.computed, step.counts[index], seconds, dict(watch.seconds), blocks)
            scheduler.update(result)


def report_by_context(config, parts, contexts=CONTEXTS):
    """Prints each part's median time for a token. Returns the last step at each context."""
    found = list(steps(config, parts, contexts, new_tokens=DECODED + 1))
    last_steps = []
    for context in contexts:
        prompt = [step for step in found if context - PROMPT_TAIL < step.end <= context and step.tokens > DECODED]
        decoding = [step for step in found if context < step.end <= context + DECODED and step.tokens == 1]
        for name in parts:
            in_prompt, decoded = (
                statistics.median(step.seconds_by_part[name] / step.tokens for step in each)
                for each in (prompt, decoding)
            )
            print(
                f"at {context:,} tokens, {name} takes {in_prompt * 1e6:.0f} us for a prompt's token and "
                f"{decoded * 1e6:.0f} us for a decoded one"
            )
        last_steps.append(decoding[-1])
    return last_steps
