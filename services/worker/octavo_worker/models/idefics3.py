"""The text model of Idefics3 and SmolVLM, which is a Llama."""

from octavo_worker.models.llama import Llama
from octavo_worker.models.nested import NestedText


class Idefics3(Llama, NestedText):
    architecture = "Idefics3ForConditionalGeneration"
    model_type = "idefics3"
    text_model_type = "llama"
