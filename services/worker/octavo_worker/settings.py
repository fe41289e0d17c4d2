from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from octavo_runtime.settings import Count, ModelSource, WorkerLink

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _whole_pages(block_size: int) -> int:
    if block_size % 16:
        raise ValueError("it must be a multiple of 16")
    return block_size


class WorkerSettings(WorkerLink, ModelSource):
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name)),
    ] = Field("auto", description="The type of the KV cache, and the widest that weights keep. `auto`: the model's.")
    max_model_len: Annotated[
        Count | None, BeforeValidator(lambda length: None if length in ("auto", "-1", -1) else length)
    ] = Field(
        None,
        description="The most tokens in a request, prompt and output, such as `32k`. "
        "Default, or `auto`: the model's context, shortened to what the KV pool holds.",
    )
    block_size: Annotated[Count, AfterValidator(_whole_pages)] = Field(
        16, description="Tokens in a KV block: a multiple of 16."
    )
    kv_cache_memory_bytes: Count | None = Field(
        None, description="The size of the KV pool, such as `4G`. Default: half of the memory that the weights leave."
    )
    num_gpu_blocks_override: Count | None = Field(None, description="The size of the KV pool, in blocks.")
    max_num_seqs: Count = Field(256, description="The most requests that run at once. Others wait.")
    max_num_batched_tokens: Count = Field(512, description="The most tokens in one step. Longer prompts are chunked.")
    cpu_threads: Count | None = Field(None, description="Threads for the CPU kernels. Default: the usable cores.")
