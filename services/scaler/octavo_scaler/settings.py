from pydantic import Field

from octavo_runtime.settings import StatusPort


class ScalerSettings(StatusPort):
    selector: str = Field(
        min_length=1,
        description="The label selector of one release's engine and worker StatefulSets and their pods, "
        "in the scaler's own namespace.",
    )
    scale_to_zero_after: float | None = Field(
        None,
        gt=0,
        description="Remove a model's replicas once the gateways have had no request for it for so many seconds. "
        "Default: as its StatefulSet's annotations say.",
    )
    wake_replicas: int = Field(
        1, ge=1, description="The fewest replicas while awake. If given, it overrides those annotations."
    )
    gateway_status_port: int = Field(9090, gt=0, le=65535, description="That of the gateways' `--status-address`.")
