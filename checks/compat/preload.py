"""What the fork server imports once, so that hundreds of services need not. None of it is Octavo's own code."""

import gc
import importlib
import os
import sys

# A service sets these before it imports the libraries, which here are imported first.
os.environ["NUMBA_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["GRPC_VERBOSITY"] = "ERROR"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
os.environ["HF_HUB_OFFLINE"] = "1"

# The gateway's transformers sees no torch.
sys.modules["torch"] = None
importlib.import_module("transformers.models.auto.tokenization_auto")
del sys.modules["torch"]

for library in ("fastapi", "grpc", "msgspec", "prometheus_client", "torch", "uvicorn", "uvloop", "zmq.asyncio"):
    importlib.import_module(library)

# Numba imports most of itself when it first compiles.
importlib.import_module("numba").njit(lambda: 0)()
gc.freeze()
