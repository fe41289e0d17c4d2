import sys
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.fleet.job import Siblings
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.conversation import GenerationFields
from octavo_api.generation.processor import RouteOptions
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.prepared import Limits
from octavo_api.requests.sampling_params import PackingParams, RequestOutputKind, SamplingFields, SamplingParams
from octavo_api.tenants import Claim, Tenant
from octavo_proto import engine_pb2 as pb

_LISTED_ADAPTERS = 32  # in an error


@dataclass
class Call:
    """One HTTP request, line of a batch or call from Python: which model it asks, and on whose account."""

    llm: AsyncLLM
    names: Sequence[str] = ()  # that the model answers to; replies carry the first
    claim: Claim = field(default_factory=lambda: Claim(Tenant(name="", max_bytes=sys.maxsize)))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    headers: Mapping[str, str] = field(default_factory=dict)  # which may name the trace that it belongs to
    adapter: str = ""  # the one that it names, once `check_model` has found it
    adapter_files: pb.Adapter | None = None  # as they were then, since the name may be unloaded at any time
    reports_aborts: bool = False  # its reply can say that an administrator aborted it; else that is an error
    siblings: Siblings | None = None  # once it runs

    def weight_version(self) -> str | None:
        return self.llm.fleet.control.version_of(self.siblings) if self.siblings else None

    async def find_model(self, model: str | None) -> None:
        """`check_model`, once a gateway that has just started has heard which adapters are loaded."""
        if model and model not in self.names and not self.llm.fleet.is_informed:
            with self.admission():
                await self.llm.fleet.until_informed()
        self.check_model(model)

    def check_model(self, model: str | None, takes_adapters: bool = True) -> None:
        adapters = self.llm.processor.adapters if takes_adapters else {}
        if not model or model in self.names:
            return
        if model in adapters:
            self.adapter = model
            self.adapter_files = adapters[model]
            return
        problem = f"{model[:256]!r} does not exist; this is {self.names[0]!r}"
        if adapters:
            problem += f", with the adapters {', '.join(map(repr, islice(adapters, _LISTED_ADAPTERS)))}"
        if len(adapters) > _LISTED_ADAPTERS:
            problem += " and others in /v1/models"
        raise InvalidRequestError("model", problem, status=404)

    def admission(self) -> AbstractContextManager[None]:
        """A place in the queue, to hold while its prompts are prepared."""
        return self.llm.fleet.admission(tenant=self.claim.tenant.name)

    @asynccontextmanager
    async def admitted_to_generate(self, fields: GenerationFields) -> AsyncIterator[Limits]:
        self.id = fields.request_id or self.id
        await self.find_model(fields.model)
        self.llm.processor.check_generates()
        with self.admission():
            limits = await self.llm.fleet.limits()
            await yield_if_busy()
            yield limits

    def sampling_params(self, fields: GenerationFields, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        """Only the fields that the request itself gives override the model's defaults."""
        given = {name: getattr(fields, name) for name in fields.model_fields_set & SamplingFields.model_fields.keys()}
        output_kind = RequestOutputKind.DELTA if fields.stream else RequestOutputKind.FINAL_ONLY
        decided = {"max_tokens": max_tokens, "logprobs": logprobs, "output_kind": output_kind}
        return PackingParams.model_validate(self.llm.processor.sampling_defaults | given | decided)

    def route_options(self, **fields: Any) -> RouteOptions:
        return RouteOptions(adapter=self.adapter_files, cache_scope=self.claim.tenant.cache_scope, **fields)
