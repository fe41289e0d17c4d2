"""Runs on the released tree: prints, as JSON, arguments that use each vLLM flag that it accepts and --help hides."""

import json

from octavo import _vllm_flags

arguments = [f"--{name}" for name in _vllm_flags._IDLE_SWITCHES]
arguments += [f"--no-{name}" for name in _vllm_flags._LACKED_SWITCHES]
arguments += [f"--{name}=1" for name in _vllm_flags._IDLE_OPTIONS]
arguments += [f"--{name}={value}" for name, values in _vllm_flags._LACKED_OPTIONS.items() for value in values]
print(json.dumps(sorted(arguments)))
