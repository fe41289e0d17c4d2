from typing import Literal

from pydantic import Field

from octavo_runtime.addresses import Address, default_address
from octavo_runtime.settings import Count, ServedName, Service, Settings, StatusPort, WorkerLink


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


class EngineSettings(SchedulingSettings, WorkerLink, Service, StatusPort, ServedName):
    engine_address: Address = Field(
        default_factory=lambda: default_address("engine"),
        description="Where the engine listens: `HOST:PORT` or `unix:PATH`. Default: a socket private to this user.",
    )
