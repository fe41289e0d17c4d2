import json

import pytest

from tests.support.reciter import save_reciter
from tests.support.servers import Server


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    flags = "--allowed-origins", '["https://app.test"]', "--api-key", "unused", "--cpu-threads", 1
    tenants = {name: {"api_key": name, "shared_cache": "team"} for name in ("ann", "bob")} | {
        "team": {"api_key": "team"}
    }
    flags += "--tenants", json.dumps(tenants)
    with Server("serve", save_reciter(tmp_path_factory.mktemp("reciter")), *flags, "--enable-auto-tool-choice") as s:
        yield s
