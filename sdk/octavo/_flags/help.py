"""What `--help` shows beside the settings' own descriptions: placeholders and examples."""

import re

from pydantic.fields import FieldInfo

from octavo._flags.fields import choices, is_list, is_object, is_text

# By how a setting's name ends. The first match wins.
_PLACEHOLDERS = {
    "(cert|key)?file|filename|certs|dataset|output_json|plot|compare": "FILE",
    "dirs?": "DIR",
    "url|endpoint": "URL",
    "address": "ADDRESS",
    "host|addr|domains": "HOST",
    "port": "PORT",
    "timeout|after|interval|seconds": "SECONDS",
    "bytes": "BYTES",
    "gb|offloading_size|disk_size": "GIB",
    "len|tokens|block_size": "TOKENS",
    "utilization": "FRACTION",
    "rate": "PER_SECOND",
    "burstiness": "SHAPE",
    "temperature": "T",
    "percentiles": "PERCENT",
    "metadata": "KEY=VALUE",
    "lora_modules": "NAME=PATH",
    "tokenizer|models": "MODEL",
    "generation_config": "SOURCE",
    "prompt|quick": "TEXT",
    "ciphers": "CIPHERS",
}

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For each command, what an example is for, and its arguments.
_EXAMPLES = {
    "serve": {
        "A small model, at http://127.0.0.1:8000/v1": _SMALL,
        "For other machines too, with a shorter context": "Qwen/Qwen3-8B --host 0.0.0.0 --max-model-len 16k",
        "A chat model and an embedder, at one address": f"{_SMALL} sentence-transformers/all-MiniLM-L6-v2",
        "Two replicas, each on two GPUs": "Qwen/Qwen3-32B -dp 2 -tp 2",
    },
    "api": {
        "For the engine on this machine": _SMALL,
        "For two engines, with OCTAVO_LINK_SECRET set": f"{_SMALL} --engine-address node1:8001 node2:8001",
    },
    "engine": {
        "For the worker on this machine": "",
        "Across machines, with OCTAVO_LINK_SECRET set": "--worker-address node1:8002 --engine-address 0.0.0.0:8001",
    },
    "worker": {
        "For the engine on this machine": _SMALL,
        "For an engine elsewhere, with OCTAVO_LINK_SECRET set": "Qwen/Qwen3-8B --worker-address 0.0.0.0:8002",
    },
    "chat": {
        "With the server on this machine": "",
        "With one of a server's models": "--url http://node1:8000 --model Qwen/Qwen3-8B --temperature 0.2",
        "One short answer": "-q 'What is an octavo?' --max-tokens 100",
    },
    "run-batch": {
        "Load a model and answer the file; a second run goes on from the first": f"{_SMALL} -i in.jsonl -o out.jsonl",
    },
    "run-batch --url": {
        "At most 64 requests at once": "http://127.0.0.1:8000 -i in.jsonl -o out.jsonl --max-concurrency 64",
    },
    "bench": {
        "1, 4 and 16 requests at once, to the server on this machine": "",
        "Bursts of requests that share a prefix": "--request-rate 2 4 --burstiness 0.5 --random-prefix-len 1000",
        "An embedder, with 16 texts in a request": "--backend openai-embeddings --random-batch-size 16",
        "Save a run": "--label before --output-json before.json",
        "Draw another beside it": "--label after --compare before.json --plot both.png",
    },
    "scaler": {
        "Remove a release's replicas after 10 idle minutes": (
            "--selector app.kubernetes.io/instance=llm --scale-to-zero-after 600"
        ),
    },
}


def placeholder(name: str, field: FieldInfo) -> str:
    if options := choices(field):
        return "|".join(options)
    if is_object(field) and not is_list(field):
        return "JSON"
    for ending, word in _PLACEHOLDERS.items():
        if re.search(f"(^|_)({ending})$", name):
            return word
    return name.rpartition("_")[2].removesuffix("s").upper() if is_text(field) else "N"


def examples(*commands: str, each: int | None = None) -> str:
    """At most `each` for a command."""
    shown = [
        f"    # {purpose}\n    octavo {command} {arguments}".rstrip()
        for command in commands
        for purpose, arguments in list(_EXAMPLES[command].items())[:each]
    ]
    return "Examples:\n" + "\n\n".join(shown)
