"""The settings of a mixture of experts, which several families share."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Literal, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from octavo_worker.checkpoint.stored import StoredExperts
from octavo_worker.kernels.activations import Activation
from octavo_worker.models.llama import Llama

if TYPE_CHECKING:
    from octavo_worker.layers.catalog import LayerCatalog
    from octavo_worker.layers.decoder import Mixer

# transformers writes either name for a family, depending on its release.
NUM_EXPERTS = AliasChoices("num_local_experts", "num_experts")


class RoutedLlama(Llama):
    """Each token takes the experts with the highest logits, weighted by a softmax."""

    num_experts: PositiveInt = Field(8, validation_alias=NUM_EXPERTS)
    num_experts_per_tok: PositiveInt = 2
    mlp_bias: Literal[False] = False

    # Other routers, as the models that have them spell it. Fine-tunes with their own code may keep our architecture.
    scoring_func: Literal["softmax"] = "softmax"
    score_function: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy"] = "greedy"
    n_group: Literal[1] | None = None
    topk_group: Literal[1] | None = None
    routed_scaling_factor: Literal[1] | None = None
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

    @property
    def expert_count(self) -> int:
        return self.num_experts

    def experts_parameters(self, width: int) -> int:
        """Of one layer's experts and their router."""
        return self.num_experts * self.hidden_size * (3 * width + 1)

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok is {self.num_experts_per_tok}, of only {self.num_experts} experts")
        return self


class ExpertsInEveryLayer(RoutedLlama):
    """With no shared expert, and with weights that add up to one."""

    norm_topk_prob: Literal[True] = True
    shared_expert_intermediate_size: Literal[0] | None = None

    @abstractmethod
    def stored_experts(self, index: int) -> StoredExperts: ...

    @property
    def expert_activation(self) -> Activation:
        return "silu"

    @property
    def feed_forward_parameters(self) -> int:
        return self.num_hidden_layers * self.experts_parameters(width=self.intermediate_size)

    def feed_forward(self, layers: LayerCatalog, index: int) -> Mixer:
        return layers.experts(
            self.stored_experts(index),
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            renormalize=True,
            width=self.intermediate_size,
            activation=self.expert_activation,
        )
