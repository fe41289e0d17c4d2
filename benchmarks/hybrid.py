"""What recurrent layers cost, in models with random weights: `python -m benchmarks.hybrid [--family nemotron_h]`.

With a folder, it instead saves such a model there, with SmolLM2's tokenizer, for a race.
"""

import argparse

import transformers

from benchmarks.stopwatch import report_by_context, steps
from octavo_worker.kernels.cpu import delta_net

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
PARTS = {"a recurrent layer": (delta_net.convolve, delta_net.gated_norm)}


def measure(family):
    config = SHAPES[family] | {"model_type": family}
    found = list(steps(config, PARTS, [1900], new_tokens=1))
    whole = sum(step.seconds for step in found)
    share = sum(sum(step.seconds_by_part.values()) for step in found) / whole
    print(f"a prompt of 1,900 tokens takes {whole:.1f} s, of which the recurrent kernels take {share:.1%}")
    last_steps = report_by_context(config | SLIM[family], PARTS)
    print(f"at those lengths, its state holds {', '.join(str(step.blocks) for step in last_steps)} blocks")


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
