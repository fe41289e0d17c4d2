"""The headings of `--help` and of the table of flags. A setting's comes from the class that declares it."""

from collections.abc import Collection

from pydantic.fields import FieldInfo

from octavo import _settings as sdk
from octavo_api import settings as api
from octavo_engine import settings as engine
from octavo_runtime import settings as shared
from octavo_scaler import settings as scaler
from octavo_worker import settings as worker

# In the order in which they are shown. A class that is not here takes the topic of one that inherits from it.
TOPICS: dict[type[shared.Settings], str] = {
    sdk.BatchFiles: "Batch files",
    sdk.RemoteBatchSettings: "Batch files",
    sdk.ClientSettings: "The server to call",
    sdk.BenchSettings: "Benchmarks",
    sdk.ChatSettings: "Terminal chat",
    shared.ModelSource: "The model",
    shared.ServedName: "The model",
    worker.WeightSettings: "The model",
    api.HttpSettings: "HTTP and keys",
    api.HttpsSettings: "HTTP and keys",
    api.TextSettings: "Text, tools and sampling",
    worker.OutputSettings: "Text, tools and sampling",
    shared.ImageSettings: "Images",
    api.MediaSettings: "Images",
    worker.ImageCacheSettings: "Images",
    shared.AdapterSettings: "LoRA adapters",
    worker.AdapterRoomSettings: "LoRA adapters",
    api.TrainerSettings: "Trainers",
    worker.CapacitySettings: "Memory and scheduling",
    worker.OffloadSettings: "Memory and scheduling",
    engine.SchedulingSettings: "Memory and scheduling",
    worker.DeviceSettings: "Devices and speed",
    worker.WorkerSettings: "Devices and speed",
    worker.RankSettings: "Ranks and nodes",
    sdk.LocalSettings: "Replicas and failures",
    api.FleetSettings: "Replicas and failures",
    shared.Service: "Replicas and failures",
    shared.Link: "Links between services",
    shared.WorkerLink: "Links between services",
    engine.EngineSettings: "Links between services",
    api.EngineLinkSettings: "Links between services",
    api.ApiSettings: "Links between services",
    scaler.ScalerSettings: "Links between services",
    shared.Settings: "Logs and probes",
    shared.RequestLog: "Logs and probes",
    api.TraceSettings: "Logs and probes",
    shared.StatusPort: "Logs and probes",
    sdk.AlwaysOnSettings: "Always on",
    sdk.ServeSettings: "Always on",
}


def by_topic(kind: type[shared.Settings], hidden: Collection[str]) -> dict[str, dict[str, FieldInfo]]:
    bases = [base for base in reversed(kind.__mro__) if issubclass(base, shared.Settings) and base in TOPICS]
    groups: dict[str, dict[str, FieldInfo]] = {topic: {} for topic in TOPICS.values()}
    for owner, topic in TOPICS.items():
        for name in owner.model_fields:
            if name not in hidden and owner is next((base for base in bases if name in base.model_fields), None):
                groups[topic][name] = kind.model_fields[name]
    return {topic: fields for topic, fields in groups.items() if fields}
