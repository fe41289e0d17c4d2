"""What recurrent layers cost, in models with random weights: `python -m benchmarks.hybrid [--family nemotron_h]`.

With a folder, it instead saves such a model there, with SmolLM2's tokenizer, for a race.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import transformers

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Sampling
from octavo_worker.kernels.cpu.recurrent import CpuRecurrent
from tests.support.in_process import load

SHAPES = {
    "qwen3_5_text": {  # Qwen3.5-0.8B
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
    "nemotron_h": {  # 1.04B parameters, in Nemotron-H's proportions
        "vocab_size": 49152,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "hybrid_override_pattern": "M-M-M-M-M*-M-M-M-M*-M-M-M-M-",
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "mamba_num_heads": 64,
        "max_position_embeddings": 65536,
        "dtype": "bfloat16",
    },
}
# For a long context, one recurrent layer keeps its heads, and all that is not timed shrinks.
_SLIM = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
SLIM = {
    "qwen3_5_text": _SLIM | {"num_hidden_layers": 2, "full_attention_interval": 2},
    "nemotron_h": _SLIM | {"hybrid_override_pattern": "M*"},
}
CONTEXTS = (4000, 10000, 20000, 40000)
DECODED = 32  # tokens at each of them
BALLAST_BYTES = 256 << 20  # read before each step, as a whole model's weights are, so that no state stays in a cache


class Timing(NamedTuple):
    """Of one step."""

    end: int  # its position
    tokens: int
    seconds: float
    recurrent_seconds: float
    state_blocks: int


class Stopwatch:
    """Sums the time of the recurrent kernels. A recording stops before and after each layer's to read the clock."""

    seconds = 0.0

    def around(self, delta_net):
        def start(*_):
            self.seconds -= time.perf_counter()

        def stop(*_):
            self.seconds += time.perf_counter()

        def timed(kernels, qkv, *arguments):
            kernels._recorder.call_python(start, qkv, qkv)
            out = delta_net(kernels, qkv, *arguments)
            kernels._recorder.call_python(stop, qkv, qkv)
            return out

        return timed


def steps(config, lengths, new_tokens):
    """A request for each length. Each continues the prompt of the one before, which it finds in the cache."""
    watch = Stopwatch()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(CpuRecurrent, "delta_net", watch.around(CpuRecurrent.delta_net)),
    ):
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
            watch.seconds = 0.0
            start = time.perf_counter()
            result = runner.launch(step).wait()
            seconds = time.perf_counter() - start
            yield Timing(request.computed, step.counts[index], seconds, watch.seconds, len(request.tables[-1].held))
            scheduler.update(result)


def measure(family):
    config = SHAPES[family] | {"model_type": family}
    found = list(steps(config, [1900], new_tokens=1))
    whole = sum(step.seconds for step in found)
    share = sum(step.recurrent_seconds for step in found) / whole
    print(f"a prompt of 1,900 tokens takes {whole:.1f} s, of which the recurrent kernels take {share:.1%}")
    found = list(steps(config | SLIM[family], CONTEXTS, new_tokens=DECODED + 1))
    for context in CONTEXTS:
        prompt = [step for step in found if context - 2000 < step.end <= context and step.tokens > DECODED]
        decoding = [step for step in found if context < step.end <= context + DECODED and step.tokens == 1]
        in_prompt, decoded = (
            statistics.median(step.recurrent_seconds / step.tokens for step in each) for each in (prompt, decoding)
        )
        print(
            f"at {context:,} tokens, one layer takes {in_prompt * 1e6:.0f} us for a prompt's token and "
            f"{decoded * 1e6:.0f} us for a decoded one, and holds {decoding[-1].state_blocks} blocks"
        )


def save(family, folder):
    config = transformers.AutoConfig.for_model(family, **SHAPES[family], bos_token_id=1, eos_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--family", choices=SHAPES, default="qwen3_5_text")
    arguments = parser.parse_args()
    save(arguments.family, arguments.folder) if arguments.folder else measure(arguments.family)
