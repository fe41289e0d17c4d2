"""`octavo api`: the gateway, with the models that its flags or its file give it."""

from functools import partial

from octavo import _flags
from octavo_api import service
from octavo_api.catalog import Catalog
from octavo_api.settings import ApiSettings, ModelSettings


def read_catalog(settings: ApiSettings) -> Catalog:
    if not settings.models_file:
        return Catalog(_flags.each_model(ModelSettings, settings, entries=[]))
    content = _flags.read_models_file(settings.models_file, ApiSettings.model_fields)
    return Catalog(_flags.each_model(ModelSettings, settings, content.models), content.aliases, content.failures)


def run(settings: ApiSettings) -> None:
    service.run(settings, partial(read_catalog, settings))
