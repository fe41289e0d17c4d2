"""Which keys of a config.json ask for arithmetic that its family lacks.

Published configs are full of notes from training and from other tools, so not every unread key can be refused. A key
that adds or reshapes weights shows in the tensors, which are all checked. The others are known by their names' words.
"""

import re
from collections.abc import Collection
from typing import Any

from octavo_worker.models.base import ModelConfig


def _any_of(words: str) -> re.Pattern[str]:
    """Finds them as whole words of a name."""
    return re.compile(f"(^|_)({'|'.join(words.split())})(_|$)", re.IGNORECASE)


_ARITHMETIC = _any_of("""
    rope rotary nope ntk yarn alibi position_embedding_type
    attention attn window sliding sparse bidirectional prefix_lm layer_types per_layer_config
    scale scaling scalar multipliers? mup dim_model_base logits? softcap softcapping cap clip clamp limit
    act activation swiglu norm layernorm rmsnorm eps epsilon residual parallel_block loops?
    router routed routing topk scoring
""")
_HARMLESS = _any_of(
    "dropout pdrop drop loss jitter init grad lora output_router_logits logits_to_keep"  # for training
    " implementation flash fused efficient fp32 upcast dtype"  # the choice of a library's kernels
    " ^summary ^pooler ^mtp ^mm ^vision ^image ^video ^audio"  # for other parts than the text model
    " max_window_layers _sliding_window_pattern"  # they only say where a window applies
)
# Conversions from other families leave these beside the name that is read.
_SYNONYMS = {
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"), "rms_norm_eps"),
    **dict.fromkeys(("activation_function", "hidden_activation"), "hidden_act"),
}


def unread_arithmetic(fields: dict[str, Any], read: Collection[str], config: ModelConfig) -> list[str]:
    """Of `fields`, from which `config` was made."""
    unread = (name for name in fields if name not in read and _ARITHMETIC.search(name) and not _HARMLESS.search(name))
    return sorted(name for name in unread if not _changes_nothing(name, fields, config))


def _changes_nothing(name: str, fields: dict[str, Any], config: ModelConfig) -> bool:
    value = fields[name]
    if not value or value == getattr(config, _SYNONYMS.get(name, name), None):
        return True
    if name == "layer_types":
        windows = map(config.window, range(config.num_hidden_layers))
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        return isinstance(value, list) and value[: len(kinds)] == kinds
    if name == "sliding_window":
        return fields.get("use_sliding_window") is False or (isinstance(value, int) and value >= config.context_length)
    if name == "use_bidirectional_attention":
        return config.is_encoder
    # A factor of 1 changes nothing, unless it replaces attention's own, which follows a head's size.
    return value == 1 and value is not True and not name.startswith(("att", "query"))
