# SHIM: this whole file
from typing import Any

from octavo_worker.layers.builder import LayerBuilder


class LayerCatalog(LayerBuilder):
    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, hidden_size=config.hidden_size, **options)
        self.config = config
