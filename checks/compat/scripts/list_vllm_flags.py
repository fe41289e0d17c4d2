"""Runs on the released tree: prints, as JSON, arguments that use each vLLM flag that it accepts and --help hides."""

import json

from octavo._flags import vllm_serve

arguments = [f"--{name}" for name in vllm_serve._IDLE_SWITCHES.split()]
arguments += [f"--no-{name}" for name in vllm_serve._LACKED_SWITCHES.split()]
arguments += [f"--{name}=1" for name in vllm_serve._IDLE_OPTIONS.split()]
for name, values in vllm_serve._NEUTRAL_VALUES.items():
    arguments += [f"--{name}={value}" for value in values]
print(json.dumps(sorted(arguments)))
