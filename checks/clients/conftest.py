import pytest

from tests.support.servers import SMOL, Server


@pytest.fixture(scope="session")
def smol():
    with Server("serve", SMOL, "--dtype", "float32", "--max-model-len", "2k", "--cpu-threads", 1) as server:
        yield server
