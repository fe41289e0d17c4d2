from typing import Literal, Self

from pydantic import Field, model_validator

from octavo_runtime.addresses import Address, default_address
from octavo_runtime.settings import Count, ServedName, Settings, StatusPort, WorkerLink


class SchedulingSettings(Settings):
    enable_prefix_caching: bool = Field(True, description="Reuse the KV blocks of prefixes that were seen before.")
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        "fcfs", description="With `priority`, a request with a lower `priority` goes first and is preempted last."
    )
    max_num_queued_reqs: Count = Field(
        1024,
        lt=2**32,
        description="Requests in flight on a replica, running or waiting, beyond which a new one gets 429.",
    )


class StatusLineSettings(Settings):
    disable_log_stats: bool = Field(
        False, description="Log no status line. For `LLM` and `run-batch` it is on unless given."
    )
    log_stats_interval: float = Field(10, ge=0.1, description="Seconds between a busy engine's status lines.")


class EngineSettings(SchedulingSettings, StatusLineSettings, WorkerLink, StatusPort, ServedName):
    engine_address: Address = Field(
        default_factory=lambda: default_address("engine"),
        description="Where the engine listens: `HOST:PORT` or `unix:PATH`. Default: a socket private to this user.",
    )
    engine_tls_address: Address | None = Field(None, description="Where it listens for gateways that use TLS.")
    link_certfile: str | None = Field(None, description="The PEM certificate for that address, and then its chain.")
    link_keyfile: str | None = Field(None, description="Its private key. Default: in the certificate's file.")
    require_link_tls: bool = Field(False, description="Answer only health checks at `--engine-address`.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = [self.engine_tls_address, self.link_certfile]
        if any([*given, self.link_keyfile, self.require_link_tls]) and not all(given):
            raise ValueError("TLS on the link needs both --engine-tls-address and --link-certfile")
        if self.engine_tls_address == self.engine_address:
            raise ValueError("--engine-tls-address must differ from --engine-address")
        return self
