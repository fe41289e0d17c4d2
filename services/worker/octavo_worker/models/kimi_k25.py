"""Kimi K2.5 and later: DeepSeek-V3 beside a vision tower."""

from octavo_worker.models.base import VisionWiring
from octavo_worker.models.deepseek_v3 import DeepseekV3


class KimiK25(DeepseekV3):
    architecture = "KimiK25ForConditionalGeneration"
    model_type = "kimi_k25"
    text_model_type = "kimi_k2"
    vision = VisionWiring(modules=("vision_tower", "mm_projector"))
    # To transformers' names. The published files count a block's norms and its MLP's layers from 0.
    tensor_renames = (
        (r"^(vision_tower\.encoder\..*\.(norm|fc))1\.", r"\g<1>2."),
        (r"^(vision_tower\.encoder\..*\.(norm|fc))0\.", r"\g<1>1."),
        (r"^vision_tower\.encoder\.blocks\.", "vision_tower.layers."),
        (r"^vision_tower\.encoder\.", "vision_tower."),
        (r"\.wo\.", ".attn.proj."),
        (r"\.pos_emb\.weight$", ".pos_emb.position_embeddings"),
        (r"^mm_projector\.proj\.0\.", "mm_projector.in_proj."),
        (r"^mm_projector\.proj\.2\.", "mm_projector.out_proj."),
        (r"^blocks\.", "layers."),  # transformers saves the text model's layers under the tower's word for them
    )


class ResavedKimiK25(KimiK25):
    """As transformers names it when it saves one."""

    architecture = "Kimi_K25ForConditionalGeneration"
    text_model_type = DeepseekV3.model_type
