import json

import pytest

from tests.scaler.api_server import ApiServer


@pytest.fixture
def api(tmp_path, monkeypatch):
    server = ApiServer()
    (tmp_path / "kubeconfig").write_text(json.dumps(server.kubeconfig()))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    yield server
    server.close()
