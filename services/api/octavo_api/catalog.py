"""Which models a server is to have, and under which names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from octavo_api.settings import ModelSettings, ServedModelSettings
from octavo_runtime.errors import StartupError

Aliases = Mapping[str, Mapping[str, float]]  # for each alias, the weights of its models


class WrongEntry(ModelSettings):
    """Keeps the names and engines of a model whose entry has a wrong value, so that the others are still served."""

    mistake: str


@dataclass(frozen=True)
class Catalog:
    models: Sequence[ModelSettings]
    aliases: Aliases = field(default_factory=dict)
    failures: Mapping[str, str] = field(default_factory=dict)  # by model: why `octavo serve` has given up its replicas

    def __post_init__(self) -> None:
        check_names(self.models, self.aliases)


def check_names(models: Sequence[ServedModelSettings], aliases: Aliases) -> None:
    """A request's `model` must mean one thing, be that a model, an adapter or an alias."""
    places: dict[str, int] = {}
    for place, model in enumerate(models, start=1):
        for name in (*model.names, *model.adapter_sources):
            if places.setdefault(name, place) != place:
                remedy = "in a file's list of `models`, give each its own served-model-name and names of adapters"
                raise StartupError(f"models {places[name]} and {place} both have the name {name!r}: {remedy}")
    names = [name for model in models for name in model.names]
    for alias, weights in aliases.items():
        if alias in places:
            raise StartupError(f"the alias {alias!r} is also a name in model {places[alias]}: rename one of them")
        if unknown := [name for name in weights if name not in names]:
            known = ", ".join(map(repr, names))
            raise StartupError(f"the alias {alias!r} stands for {unknown[0]!r}, but the models are {known}")
        if not any(weights.values()):
            raise StartupError(f"the alias {alias!r} needs a model with a weight above 0")
