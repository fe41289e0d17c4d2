import sys
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from octavo_api.fleet.job import Siblings
from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.conversation import GenerationFields
from octavo_api.generation.processor import RouteOptions
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.prepared import Limits
from octavo_api.requests.sampling_params import PackingParams, RequestOutputKind, SamplingFields, SamplingParams
from octavo_api.tenants import Claim, Tenant
from octavo_proto import engine_pb2 as pb


@dataclass
class Call:
    """One HTTP request, line of a batch or call from Python: which model it asks, and on whose account."""

    llm: AsyncLLM
    model: str = ""  # as its reply names it: by the first served name, or by the adapter's
    claim: Claim = field(default_factory=lambda: Claim(Tenant(name="", max_bytes=sys.maxsize)))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    headers: Mapping[str, str] = field(default_factory=dict)  # which may name the trace that it belongs to
    adapter_files: pb.Adapter | None = None  # as they were at its start, since the name may be unloaded at any time
    reports_aborts: bool = False  # its reply can say that an administrator aborted it; else that is an error
    siblings: Siblings | None = None  # once it runs

    @classmethod
    def to(cls, llm: AsyncLLM, name: str, **fields: Any) -> Self:
        """`name` is one of the model's, or an adapter's."""
        names = llm.processor.model_names
        if name in names:
            return cls(llm, model=names[0], **fields)
        return cls(llm, model=name, adapter_files=llm.processor.adapters[name], **fields)

    def weight_version(self) -> str | None:
        return self.llm.fleet.control.version_of(self.siblings) if self.siblings else None

    def admission(self) -> AbstractContextManager[None]:
        """A place in the queue, to hold while its prompts are prepared."""
        return self.llm.fleet.admission(tenant=self.claim.tenant.name)

    @asynccontextmanager
    async def admitted_to_generate(self, fields: GenerationFields) -> AsyncIterator[Limits]:
        self.id = fields.request_id or self.id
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
