"""What is refused of a family whose tokens take the experts with the highest logits, weighted by a softmax."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ValidationInfo, model_validator

# transformers writes either name for a family, depending on its release.
NUM_EXPERTS = AliasChoices("num_local_experts", "num_experts")


class SoftmaxRouter(BaseModel):
    """Other routers, as the models that have them spell it. Fine-tunes with their own code may keep our architecture.

    This is a family's `guard`. A family that implements one of these keys declares it as a field of its own.
    """

    scoring_func: Literal["softmax"] = "softmax"
    score_function: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy"] = "greedy"
    n_group: Literal[1] | None = None
    topk_group: Literal[1] | None = None
    routed_scaling_factor: Literal[1] | None = None
    norm_topk_prob: Literal[True] = True
    use_grouped_topk: Literal[False] = False
    router_bias: Literal[False] = False
    use_routing_bias: Literal[False] = False
    use_expert_bias: Literal[False] = False
    moe_router_enable_expert_bias: Literal[False] = False
    swiglu_limit: None = None
    first_k_dense_replace: Literal[0] = 0
    moe_layer_freq: Literal[1] = 1
    moe_shared_expert_intermediate_size: Literal[0] | None = None
    n_shared_experts: Literal[0] | None = None
    num_shared_experts: Literal[0] | None = None
    shared_intermediate_size: Literal[0] | None = None
    shared_expert_intermediate_size: Literal[0] | None = None

    @model_validator(mode="after")
    def _enough_experts(self, info: ValidationInfo) -> Self:
        config: Any = info.context
        top_k = config.num_experts_per_tok
        if top_k > config.num_experts:
            raise ValueError(f"num_experts_per_tok is {top_k}, of only {config.num_experts} experts")
        return self
