from dataclasses import dataclass
from typing import Self

from octavo_proto import PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_runtime.model_files import ModelFiles


@dataclass(frozen=True)
class ModelIdentity:
    """The model that a gateway serves. Folders are compared by content, since each pod may mount one elsewhere."""

    name: str
    from_hub: bool
    config_hash: str
    tokenizer_hash: str
    image_settings: str = ""  # how images are resized; empty if it takes none

    @classmethod
    def of(cls, files: ModelFiles, image_settings: str = "") -> Self:
        return cls(files.name, bool(files.commit), files.config_hash(), files.tokenizer_hash(), image_settings)

    def objection(self, replica: pb.Replica) -> str | None:
        """Why this gateway cannot use the replica, if it cannot."""
        if replica.protocol != PROTOCOL_VERSION:
            return f"it speaks protocol {replica.protocol}, and this gateway {PROTOCOL_VERSION}"
        are_both_from_hub = self.from_hub and bool(replica.revision)
        has_other_hub_id = are_both_from_hub and replica.model.lower() != self.name.lower()
        has_same_hub_id = are_both_from_hub and not has_other_hub_id
        revision = f"; it has --revision {replica.revision}" if has_same_hub_id else ""
        if has_other_hub_id or replica.config_hash != self.config_hash:
            difference = f"is not this gateway's {self.name} or has another config.json or other overrides"
            return f"its model, {replica.model}, {difference}{revision}"
        if replica.tokenizer_hash != self.tokenizer_hash:
            return f"its model, {replica.model}, has another tokenizer than this gateway's {self.name}{revision}"
        if self.image_settings and replica.image_settings not in ("", self.image_settings):
            return "it has another preprocessor_config.json or other --mm-processor-kwargs than this gateway"
        return None
