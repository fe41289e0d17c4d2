"""Who may use the trainers' routes, and on which files. The application is real, and its AsyncLLM a stand-in."""

from unittest.mock import AsyncMock, MagicMock

import pytest
from starlette.testclient import TestClient

from octavo import _flags
from octavo_api.app import create_app
from octavo_api.settings import ApiSettings
from octavo_api.tenants import Tenants

ADAPTER_ROUTES = ["POST /v1/load_lora_adapter", "POST /v1/unload_lora_adapter"]
OTHER_ROUTES = [
    *(f"GET /{name}" for name in ("server_info", "is_paused", "is_sleeping", "weight_info")),
    *(f"POST /{name}" for name in ("pause", "resume", "sleep", "wake_up", "update_weights_from_disk")),
    *(f"POST /reset_{name}_cache" for name in ("prefix", "encoder", "mm")),
]


def gateway(*arguments):
    settings = _flags.from_arguments(ApiSettings, "api", "", ["org/model", *map(str, arguments)])
    llm = AsyncMock()
    llm.update_weights_from_disk.return_value = "v"
    app = create_app(llm, settings, Tenants(settings), metrics=MagicMock())
    return TestClient(app, raise_server_exceptions=False), llm


def ask(client, route, **headers):
    return client.request(*route.split(), json={}, headers=headers)


@pytest.mark.parametrize(
    ("variable", "shut"),
    [
        ("UNRELATED", ADAPTER_ROUTES + OTHER_ROUTES),
        ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", OTHER_ROUTES),
        ("VLLM_SERVER_DEV_MODE", []),
    ],
)
def test_routes_are_shut_until_they_are_switched_on(monkeypatch, variable, shut):
    monkeypatch.setenv(variable, "1")
    client, _ = gateway()
    replies = {route: ask(client, route) for route in ADAPTER_ROUTES + OTHER_ROUTES}
    assert [route for route, reply in replies.items() if reply.status_code == 404] == shut
    assert all("--enable-trainer-routes" in replies[route].text for route in shut)


@pytest.mark.parametrize(
    ("flags", "statuses"),
    [
        ([], [200, 200, 200]),
        (["--api-key", "user"], [401, 403, 401]),
        (["--admin-key", "admin"], [403, 403, 200]),
        (["--api-key", "user", "--admin-key", "admin"], [401, 403, 200]),
    ],
)
def test_where_there_are_keys_the_routes_need_an_administrators(flags, statuses):
    client, llm = gateway("--enable-trainer-routes", *flags)
    for key, status in zip(("wrong", "user", "admin"), statuses, strict=True):
        llm.reset_mock()
        for route in ADAPTER_ROUTES + OTHER_ROUTES if status != 200 else ["POST /resume"]:
            assert ask(client, route, authorization=f"Bearer {key}").status_code == status, route
        assert ask(client, "POST /resume", **{"x-api-key": key}).status_code == status
        assert bool(llm.mock_calls) == (status == 200)


def test_only_files_under_the_named_folders_are_read(tmp_path):
    runs, other = tmp_path / "runs", tmp_path / "runs-of-others"
    for folder in (runs / "good", runs / "linked file", runs / "linked folder", runs / "linked twice", other):
        folder.mkdir(parents=True)
    (runs / "link").symlink_to(other)
    (runs / "linked file" / "model.safetensors").symlink_to(other / "model.safetensors")
    (runs / "linked folder" / "shards").symlink_to(other)
    (runs / "linked twice" / "shards").symlink_to(runs / "linked file")
    (runs / "good" / "circle").symlink_to(runs / "good")
    (runs / "latest").symlink_to(runs / "good")
    client, llm = gateway("--enable-trainer-routes", "--trainer-dirs", runs)

    def replies(path):
        body = {"lora_name": "a", "lora_path": str(path), "model_path": str(path)}
        return [client.post(route, json=body) for route in ("/v1/load_lora_adapter", "/update_weights_from_disk")]

    for path in (other, runs / ".." / other.name, "org/other", *runs.glob("link*")):
        assert all(reply.status_code == 400 and "--trainer-dirs" in reply.text for reply in replies(path)), path
    for path in ("", "a\0b", runs / ("a" * 300)):
        assert [reply.json()["error"]["param"] for reply in replies(path)] == ["lora_path", "model_path"]
    assert not llm.mock_calls
    for path, read in ((runs / "latest", str(runs / "good")), ("org/model", "org/model")):
        assert [reply.status_code for reply in replies(path)] == [200, 200]
        assert llm.add_lora.call_args.args[1] == llm.update_weights_from_disk.call_args.args[0] == read
