from pydantic import Field

from octavo_runtime.settings import Service, StatusPort


class ScalerSettings(Service, StatusPort):
    selector: str = Field(
        min_length=1,
        description="The label selector of one release's engine and worker StatefulSets and their pods, "
        "in the scaler's own namespace.",
    )
