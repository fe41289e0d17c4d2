"""`octavo.data` on a Ray cluster of one node, which listens on loopback and reports to nobody."""

import os
import threading

# Ray reads these on import.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, the node's address is then 127.0.0.1

import psutil
import pytest
import ray

from octavo import LLM, EngineArgs, SamplingParams, StartupError
from octavo.data import generate
from tests.support.services import is_gone, wait_until
from tests.support.tiny_models import save_model

ROWS = 10_000
PARAMS = SamplingParams(max_tokens=8, logprobs=0)
MIB = 1 << 20
