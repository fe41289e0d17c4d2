"""What the delta nets cost, in a model of Qwen3.5-0.8B's shape with random weights: `python -m benchmarks.hybrid`.

`python -m benchmarks.hybrid FOLDER` instead saves such a model there, with SmolLM2's tokenizer, for a race.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Sampling
from octavo_worker.kernels.cpu.backend import CpuKernels
from tests.support.in_process import load

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


class Stopwatch:
    """Sums the time of the delta nets' kernels. A recording stops before and after each to read the clock."""

    seconds = 0.0

    def around(self, delta_net):
        def start(*_):
            self.seconds -= time.perf_counter()

        def stop(*_):
            self.seconds += time.perf_counter()

        def timed(kernels, qkvz, *arguments):
            kernels.exchange(qkvz, 1, start)
            out = delta_net(kernels, qkvz, *arguments)
            kernels.exchange(qkvz, 1, stop)
            return out

        return timed


def steps(length, **changes):
    """For each step of a prompt: its end, its tokens, its seconds, the delta nets' seconds and the state's blocks."""
    watch = Stopwatch()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(CpuKernels, "delta_net", watch.around(CpuKernels.delta_net)),
    ):
        (Path(folder) / "config.json").write_text(json.dumps(SHAPE | changes | {"model_type": "qwen3_5_text"}))
        runner, info = load(folder, load_format="dummy", kv_cache_memory_bytes="1G")
    scheduler = Scheduler(info.capacity, prefix_caching=True)
    request = Request(0, torch.randint(30000, (length,)).tolist(), length, length + 1, Sampling())
    scheduler.add(request)
    while step := scheduler.schedule():
        watch.seconds = 0.0
        start = time.perf_counter()
        result = runner.launch(step).wait()
        yield request.computed, step.counts[0], time.perf_counter() - start, watch.seconds, len(request.tables[-1].held)
        scheduler.update(result)


def measure():
    prompt_steps = list(steps(1900))
    whole = sum(seconds for _, _, seconds, _, _ in prompt_steps)
    recurrent = sum(seconds for _, _, _, seconds, _ in prompt_steps)
    print(
        f"a prompt of 1,900 tokens takes {whole:.1f} s, of which the delta nets' kernels take {recurrent / whole:.1%}"
    )
    found = list(steps(30720, num_hidden_layers=4))
    for position in (3000, 30000):
        near = [step for step in found if abs(step[0] - position) < 1500]
        each = min(seconds / tokens for _, tokens, _, seconds, _ in near)
        print(f"at {position} tokens, three delta nets take {each * 1e6:.0f} us a token and hold {near[0][-1]} blocks")


def save(folder):
    config = transformers.AutoConfig.for_model("qwen3_5_text", **SHAPE, bos_token_id=1, eos_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


if __name__ == "__main__":
    save(sys.argv[1]) if sys.argv[1:] else measure()
