"""A gateway's models in a ConfigMap, on a stand-in for the API server."""

import asyncio
import contextlib
import json

import pytest

from octavo import _flags
from octavo._gateway import read_catalog
from octavo_api.settings import ApiSettings
from octavo_api.watched_files import watched
from octavo_runtime.errors import StartupError

LOCATION = "configmap:llm-models/models.json"


def config_map(*names, key="models.json", **metadata):
    metadata |= {"name": "llm-models", "resourceVersion": "1"}
    return {"metadata": metadata, "data": {key: json.dumps({"models": names})}}


def names_in(file):
    settings = _flags.from_arguments(ApiSettings, "api", "", ["--models-file", LOCATION])
    return [model.model for model in read_catalog(settings, file).models]


def test_each_change_is_seen_and_only_that_config_map_is_asked_for(api):
    async def follow():
        async with contextlib.aclosing(file.changes()) as changes, asyncio.timeout(30):
            await anext(changes)
            assert names_in(file) == ["a", "b"]
            api.put("configmaps", config_map("a", "b", labels={"chart": "newer"}))
            api.put("configmaps", config_map("b"))
            await anext(changes)
            assert names_in(file) == ["b"]
            api.remove("configmaps", "llm-models")
            await anext(changes)
            with pytest.raises(StartupError, match="has no ConfigMap llm-models"):
                names_in(file)

    api.put("configmaps", config_map("a"))
    file = watched(LOCATION)
    assert names_in(file) == ["a"]
    api.put("configmaps", config_map("a", "b"))  # while the gateway starts, and nothing watches
    asyncio.run(follow())
    asked = {(path, query.get("fieldSelector"), query.get("labelSelector")) for _, path, query, _ in api.requests}
    assert asked == {("/api/v1/namespaces/home/configmaps", "metadata.name=llm-models", None)}


@pytest.mark.parametrize(
    ("location", "message"), [(LOCATION, r"with the key models\.json"), ("configmap:llm-models", "configmap:NAME/KEY")]
)
def test_mistakes_are_named(api, location, message):
    api.put("configmaps", config_map("a", key="other.json"))
    with pytest.raises(StartupError, match=message):
        names_in(watched(location))
