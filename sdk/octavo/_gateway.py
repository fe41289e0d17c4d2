"""`octavo api`: the gateway, with the models that its flags or its file give it."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from octavo import _flags
from octavo_api import service
from octavo_api.catalog import Catalog, WrongEntry
from octavo_api.settings import ApiSettings, ModelSettings
from octavo_api.watched_files import WatchedFile, watched

_NAMES = ("model", "served_model_name")
_ENGINES = ("engine_address", "engine_service")


def _wrong_entry(values: Mapping[str, Any], mistake: str) -> ModelSettings | None:
    """None if its names are wrong too. To leave that entry out could remove a model that is in use."""
    for kept in (_NAMES + _ENGINES, _NAMES):  # its engines tell which model it renames, but may be the mistake
        with contextlib.suppress(ValidationError):
            return WrongEntry(**{name: values[name] for name in kept if name in values}, mistake=mistake)
    return None


def read_catalog(settings: ApiSettings, file: WatchedFile | None) -> Catalog:
    if not file:
        return Catalog(_flags.each_model(ModelSettings, settings, entries=[]))
    content = _flags.read_models_file(file.read, str(settings.models_file), ApiSettings.model_fields)
    models = _flags.each_model(ModelSettings, settings, content.models, stand_in=_wrong_entry)
    return Catalog(models, content.aliases, content.failures)


def run(settings: ApiSettings) -> None:
    file = watched(settings.models_file) if settings.models_file else None
    service.run(settings, partial(read_catalog, settings, file), file)
