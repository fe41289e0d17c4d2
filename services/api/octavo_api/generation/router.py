"""From a request's `model` to the model that answers it."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Literal

from octavo_api.catalog import Aliases
from octavo_api.errors import EngineUnavailableError, InvalidRequestError
from octavo_api.fleet.fleet import Fleet
from octavo_api.fleet.metrics import GatewayMetrics
from octavo_api.generation.aliases import choose
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.requests.prepared import Limits
from octavo_api.settings import ServedModelSettings
from octavo_api.tenants import Tenant

Task = Literal["generate", "embed", "score"]

_LISTED_NAMES = 32  # in an error


class ServedModel:
    """A model of a gateway, whose files may still be loading or have failed to."""

    def __init__(self, settings: ServedModelSettings, llm: AsyncLLM | None = None) -> None:
        self.settings = settings
        self.names = settings.names
        self.name = self.names[0]
        self.created = int(time.time())
        self.llm = llm
        self.failure: str | None = None  # why it cannot serve
        self.settled = asyncio.Event()  # it has an `llm` or a `failure`
        self.num_requests = 0  # that were routed here, and whose replies have not ended
        self._no_metrics = GatewayMetrics(self.name)  # so that an alert sees that it has no replica

    @property
    def metrics(self) -> GatewayMetrics:
        return self.llm.fleet.metrics if self.llm else self._no_metrics

    @property
    def adapters(self) -> Mapping[str, object]:
        return self.llm.processor.adapters if self.llm else self.settings.adapter_sources

    @property
    def task(self) -> Task | None:
        """None until its files have loaded."""
        if not self.llm:
            return None
        pooling = self.llm.processor.pooling
        if not pooling:
            return "generate"
        return "score" if pooling.scores else "embed"

    @property
    def limits(self) -> Limits | None:
        return self.llm.fleet.known_limits if self.llm else None

    @property
    def is_ready(self) -> bool:
        return bool(self.llm and self.llm.fleet.num_ready)

    @property
    def can_serve(self) -> bool:
        return self.is_ready or bool(self.llm and not self.failure and self.llm.fleet.is_asleep)

    def loaded(self) -> AsyncLLM:
        if self.failure:
            raise EngineUnavailableError(f"the model {self.name!r} cannot be served: {self.failure}")
        if not self.llm:
            raise EngineUnavailableError(f"the gateway is still loading the files of the model {self.name!r}")
        return self.llm

    async def until_loaded(self) -> AsyncLLM:
        if not self.llm:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.settled.wait(), timeout=self.settings.hold_timeout)
        return self.loaded()


class Router:
    def __init__(self, models: Sequence[ServedModel], loads_adapters: bool = False) -> None:
        """`loads_adapters` says that a trainer may have given any model an adapter."""
        self._loads_adapters = loads_adapters
        self.set(models, aliases={})

    def set(self, models: Sequence[ServedModel], aliases: Aliases) -> None:
        self.models = models
        self.aliases = aliases
        self._by_name = {name: model for model in models for name in model.names}

    @property
    def default_label(self) -> str:
        """The `model_name` of the metrics that belong to no one model."""
        return self.models[0].name if len(self.models) == 1 else ""

    def owner(self, name: str) -> ServedModel | None:
        """The model that has this name, or an adapter of this name."""
        return self._by_name.get(name) or next((model for model in self.models if name in model.adapters), None)

    def listing(self, tenant: Tenant) -> dict[str, list[ServedModel]]:
        """The names that a tenant may use, each with the models that may answer to it."""
        names = {name: [model] for name, model in self._by_name.items()}
        for alias, weights in self.aliases.items():
            names[alias] = [self._by_name[name] for name in weights]
        for model in self.models:
            names |= {name: [model] for name in model.adapters if name not in names}
        return {name: models for name, models in names.items() if self._allows(tenant, name)}

    async def find(
        self, name: str | None, tenant: Tenant, task: Task | None = None, key: Callable[[], bytes] = bytes
    ) -> tuple[ServedModel, str]:
        """The model, and the name of it or of its adapter. An alias chooses by `key`.

        `task` is what the route needs of a model, and matters only if the request names none.
        """
        name = name or await self._only_name(tenant, task)
        if self._allows(tenant, name):
            if name in self.aliases:
                name = choose(self.aliases[name], key())
            if name not in self._by_name:
                await self._hear_of_adapter(name, tenant)
            if model := self.owner(name):
                return model, name
        raise self.not_found(name, tenant)

    def not_found(self, name: str, tenant: Tenant) -> InvalidRequestError:
        """The same for a name that the tenant may not use, so that it learns nothing of the other models."""
        problem = f"{name[:256]!r} does not exist: the models are {_listed(self.listing(tenant))}"
        return InvalidRequestError("model", problem, status=404)

    def check_any(self, check: Callable[[Fleet], None]) -> None:
        """Pass if the fleet of some model does."""
        errors = {}
        for model in self.models:
            try:
                return check(model.loaded().fleet)
            except EngineUnavailableError as error:
                if len(self.models) == 1:
                    raise
                errors[model.name] = str(error)
        raise EngineUnavailableError("; ".join(f"{name}: {error}" for name, error in errors.items()))

    def _allows(self, tenant: Tenant, name: str) -> bool:
        synonyms = self._by_name[name].names if name in self._by_name else [name]
        return tenant.models is None or not tenant.models.isdisjoint(synonyms)

    async def _only_name(self, tenant: Tenant, task: Task | None) -> str:
        choices: dict[str, ServedModel] = {}  # one name for each model
        for name, models in self.listing(tenant).items():
            if not any(model in models for model in choices.values()):
                choices[name] = models[0]

        def able_to(wanted: Task | None) -> list[str]:
            return [name for name, model in choices.items() if wanted in (None, model.task) or len(choices) == 1]

        if not able_to(task):  # it may be one whose files have not loaded
            for model in choices.values():
                if not model.task:
                    await model.until_loaded()
        able = able_to(task) or (able_to("embed") if task == "score" else [])  # an embedder scores by similarity
        if len(able) == 1:
            return able[0]
        if able:
            raise InvalidRequestError("model", f"it is required, since this route has several: {_listed(able)}")
        raise InvalidRequestError("model", f"no model can serve this route: the models are {_listed(choices)}")

    async def _hear_of_adapter(self, name: str, tenant: Tenant) -> None:
        """A gateway that has just started learns from the engines which adapters a trainer has loaded or unloaded."""

        async def hear_from(model: ServedModel) -> None:
            llm = await model.until_loaded()
            if not (llm.fleet.is_informed or llm.processor.pooling):
                with llm.fleet.admission(tenant.name):
                    await llm.fleet.until_informed()

        if owner := self.owner(name):
            await hear_from(owner)
            return
        possible = [each for each in self.models if each.settings.enable_lora or self._loads_adapters]
        try:
            await first_of((hear_from(each) for each in possible if not each.failure), enough=lambda: self.owner(name))
        except EngineUnavailableError:
            if len(self.models) == 1:
                raise
            # The cause may name a model that the tenant is not to know of.
            problem = f"{name[:256]!r} is unknown, but may be an adapter of a model that is not ready"
            raise EngineUnavailableError(problem) from None


async def first_of(waits: Iterable[Coroutine[Any, Any, object]], enough: Callable[[], object]) -> None:
    """Wait for one model after another, as they come, until `enough`. If that never holds, a failure is raised."""
    tasks = list(map(asyncio.ensure_future, waits))
    try:
        for task in asyncio.as_completed(tasks):
            with contextlib.suppress(EngineUnavailableError):
                await task
            if enough():
                return
        await asyncio.gather(*tasks)
    finally:
        for each in tasks:
            each.cancel()


def _listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    rest = " and others in /v1/models" if len(quoted) > _LISTED_NAMES else ""
    return (", ".join(quoted[:_LISTED_NAMES]) or "none that this key may use") + rest
