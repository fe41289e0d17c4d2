import contextlib
import json
import os

import hypothesis
import pytest

from tests.scaler.api_server import ApiServer
from tests.support import fork_server
from tests.support.servers import GPT2, SMOL, Server

# Libraries read these on import, so this file imports neither torch nor numpy.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a thread that spins takes its core from the other tests
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of processes would each compile the source
if not os.environ.get("OCTAVO_TEST_CUDA"):
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(fork_server.running())


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("tiny llama"))


@pytest.fixture(scope="session")
def smol():
    with Server("serve", SMOL, "--dtype", "float32", "--max-model-len", "2k") as server:
        yield server


@pytest.fixture(scope="session")
def gpt2():
    with Server("serve", GPT2, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tiny_llama):
    """It does not speculate, so that others can be compared with it."""
    flags = "--max_model_len", 128, "--speculative-config", "none", "--served-model-name", "tiny", "alias"
    with Server("serve", tiny_llama, *flags) as server:
        yield server


@pytest.fixture
def api(tmp_path, monkeypatch):
    server = ApiServer()
    (tmp_path / "kubeconfig").write_text(json.dumps(server.kubeconfig()))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    yield server
    server.close()
