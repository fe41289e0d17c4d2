import json
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from octavo_runtime.settings import (
    AdapterSettings,
    Count,
    ImageSettings,
    ModelSource,
    Settings,
    StatusPort,
    WorkerLink,
)

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_QUANTIZATION_ALIASES = {"gptq_marlin": "gptq", "awq_marlin": "awq", "modelopt_fp4": "modelopt"}

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
SpeculativeMethod = Literal["auto", "none", "ngram", "mtp", "draft_model", "eagle3", "dflash", "dspark"]
_METHODS_WITH_A_MODEL = ("draft_model", "eagle3", "dflash", "dspark")  # and mtp may have one: Gemma 4's assistant
# Keys of vLLM's --speculative-config that only tune how its drafts are made, which Octavo decides for itself.
_DRAFT_TUNING = (
    *("attention_backend", "moe_backend", "enforce_eager", "kv_cache_dtype", "code_revision", "max_model_len"),
    *("draft_tensor_parallel_size", "use_local_argmax_reduction", "draft_sample_method", "parallel_drafting"),
    *("disable_padded_drafter_batch", "disable_eagle_block_drop", "index_share_for_mtp_iteration"),
    *("num_speculative_tokens_per_batch_size", "enable_adaptive_verification", "dspark_draft_topk"),
    *("draft_load_config", "use_heterogeneous_vocab"),
)


def _whole_pages(block_size: int) -> int:
    if block_size % 16:
        raise ValueError("it must be a multiple of 16")
    return block_size


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    method: SpeculativeMethod = "auto"  # with draft_model, the model's config.json says which kind of drafter it is
    model: str | None = None
    revision: str | None = None
    quantization: Literal["int8", "int4", "fp8"] | None = None
    num_speculative_tokens: int | None = Field(None, ge=1, le=32)
    prompt_lookup_max: int = Field(16, ge=1, le=64)
    prompt_lookup_min: int = Field(1, ge=1, le=64)
    disable_by_batch_size: int | None = Field(None, ge=1)
    rejection_sample_method: Literal["standard", "block"] = "standard"  # both keep the model's distribution

    @model_validator(mode="before")
    @classmethod
    def _as_vllm_takes_it(cls, given: object) -> object:
        if isinstance(given, str) and given.strip().lower() == "none":
            return {"method": "none"}
        try:
            fields = json.loads(given) if isinstance(given, str) else given
        except json.JSONDecodeError as error:
            raise ValueError(f'it must be none or JSON, such as {{"method": "ngram"}} ({error})') from None
        if not isinstance(fields, dict):
            return {} if fields is None else fields
        fields = {str(name).replace("-", "_"): value for name, value in fields.items()}
        fields = {name: value for name, value in fields.items() if value is not None and name not in _DRAFT_TUNING}
        if fields.get("model") in ("ngram", "[ngram]"):
            fields["method"] = fields.pop("model").strip("[]")
        method = str(fields.get("method", "draft_model" if "model" in fields else "auto"))
        # vLLM also has a name for each family's head, and one for a lookup on the GPU.
        fields["method"] = method = "mtp" if method.endswith("_mtp") else method.replace("ngram_gpu", "ngram")
        if method not in get_args(SpeculativeMethod):
            known = ", ".join(get_args(SpeculativeMethod)[2:])
            raise ValueError(f"the method {method} is not implemented: use one of {known}")
        if method != "mtp" and ("model" in fields) != (method in _METHODS_WITH_A_MODEL):
            raise ValueError(f'the method {method} {"takes no" if "model" in fields else "needs a"} "model"')
        longest = fields.get("prompt_lookup_max")
        shortest = fields.get("prompt_lookup_min")
        if isinstance(longest, int) and isinstance(shortest, int) and shortest > longest:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return ({"prompt_lookup_max": max(16, shortest)} if isinstance(shortest, int) else {}) | fields


class WeightSettings(Settings):
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        BeforeValidator(lambda name: _DTYPE_ALIASES.get(str(name), name)),
    ] = Field(
        "auto", description="The type of the KV cache and, on a GPU, of weights and activations. `auto`: the model's."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        "auto", description="`dummy` makes random weights instead of reading any; `safetensors` refuses `.bin` files."
    )
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "gptq", "awq", "compressed-tensors", "modelopt", "mxfp4"] | None,
        BeforeValidator(lambda name: _QUANTIZATION_ALIASES.get(str(name), name)),
    ] = Field(
        None,
        description="`int8`, `int4` or `fp8` quantizes the weights as they load. A quantized checkpoint needs no flag. "
        "Also `-q`.",
    )


class CapacitySettings(Settings):
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], BeforeValidator(lambda name: "fp8" if name == "fp8_e4m3" else name)
    ] = Field(
        "auto", description="`fp8` keeps the KV cache in E4M3, with any scales of the checkpoint. `auto`: `--dtype`."
    )
    max_model_len: Annotated[
        Count | None, BeforeValidator(lambda length: None if length in ("auto", "-1", -1) else length)
    ] = Field(
        None,
        description="The most tokens in a request, prompt and output, such as `32k`. "
        "Default, or `auto`: the model's context, shortened to what the KV pool holds.",
    )
    block_size: Annotated[Count, AfterValidator(_whole_pages)] | None = Field(
        None,
        description="Tokens in a KV block: a multiple of 16, and for DeepSeek-V4 of 128. "
        "Default: 64 on a GPU, and 16 on a CPU or with --num-gpu-blocks-override, unless the family needs more.",
    )
    kv_cache_memory_bytes: Count | None = Field(
        None,
        description="The size of each rank's KV pool, such as `4G`. Default: on a GPU, what `--gpu-memory-utilization` "
        "leaves; on a CPU, half of the memory that the weights leave.",
    )
    num_gpu_blocks_override: Count | None = Field(None, description="The size of the KV pool, in blocks.")
    max_num_seqs: Count = Field(256, le=65536, description="The most requests that run at once. Others wait.")
    max_num_batched_tokens: Count | None = Field(
        None,
        le=2**20,
        description="The most tokens in one step; longer prompts are chunked. Default: 8192, or 512 on a CPU.",
    )


class OffloadSettings(Settings):
    kv_offloading_size: float | None = Field(
        None, ge=0, description="Host memory for evicted KV blocks, in GiB, for all of a replica's ranks together."
    )
    kv_offloading_dir: str | None = Field(None, description="A folder in which evicted blocks are kept too.")
    kv_offloading_disk_size: float = Field(32, gt=0, description="The most that a replica keeps there, in GiB.")

    @model_validator(mode="after")
    def _disk_behind_memory(self) -> Self:
        if self.kv_offloading_dir and not self.kv_offloading_size:
            raise ValueError("--kv-offloading-dir needs --kv-offloading-size, since blocks pass through host memory")
        return self


class DeviceSettings(Settings):
    device: Literal["auto", "cpu", "cuda", "interpreter"] = Field(
        "auto", description="`auto` takes GPUs if there are any. `interpreter` runs the GPU's kernels slowly on a CPU."
    )
    cpu_threads: Count | None = Field(
        None, description="Threads for each rank's CPU kernels. Default: its share of the usable cores."
    )
    cpu_bfloat16: bool | None = Field(
        None,
        description="Multiply in bfloat16 as a GPU does: faster, and less precise. "
        "Default: on for a bfloat16 model on a CPU with AVX512-BF16.",
    )
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of each GPU's memory to use.")
    enforce_eager: bool = Field(False, description="Do not use CUDA graphs.")
    enable_sleep_mode: bool = Field(
        False, description="Allocate a GPU's memory so that sleeping can give it back. A CPU needs no flag."
    )
    batch_invariant: bool = Field(
        False, description="Changes nothing: a request's tokens are always independent of the batch."
    )
    speculative_config: SpeculativeConfig = Field(
        default_factory=lambda: SpeculativeConfig.model_validate({}),
        description='`none`, or JSON such as `{"method": "ngram"}` or `{"model": "DRAFT"}`. '
        "By default, the model's MTP head and a lookup in the request's own tokens.",
    )


class OutputSettings(Settings):
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs",
        description="What logprobs hold. `processed` is after penalties, temperature, top-k, top-p and min-p.",
    )
    enable_return_routed_experts: bool = Field(
        False, description="Give each choice `routed_experts`: the experts that its tokens took in every layer."
    )


class ImageCacheSettings(ImageSettings):
    mm_processor_cache_gb: float = Field(
        2, ge=0, description="Host memory for encoded images, in GiB. Requests whose images find no room wait."
    )


class AdapterRoomSettings(AdapterSettings):
    max_loras: Count = Field(4, le=256, description="The most adapters in one batch. Others wait, and are swapped in.")
    max_lora_rank: Count = Field(16, le=512, description="The highest rank that an adapter may have.")


class RankSettings(Settings):
    tensor_parallel_size: Count = Field(1, description="Ranks to split the model over, one for each GPU. Also `-tp`.")
    enable_expert_parallel: bool = Field(
        False, description="Give each rank some whole experts, in place of a share of every expert."
    )
    nnodes: Count = Field(1, description="Machines that the ranks are spread over.")
    node_rank: int = Field(0, ge=0, description="This machine's number, from 0. The engine talks to node 0.")
    master_addr: str = Field("127.0.0.1", description="Node 0's address, as all nodes reach it.")
    master_port: int = Field(29501, gt=0, le=65535, description="The port on node 0 where nodes meet.")
    join_timeout: Count = Field(600, description="Seconds to wait for the other nodes.")

    @model_validator(mode="after")
    def _whole_nodes(self) -> Self:
        if self.tensor_parallel_size % self.nnodes:
            raise ValueError(
                f"--tensor-parallel-size {self.tensor_parallel_size} does not divide over --nnodes {self.nnodes}: "
                "it counts the ranks of all nodes together"
            )
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank is {self.node_rank}, but must be below --nnodes, which is {self.nnodes}")
        return self


class WorkerSettings(
    RankSettings,
    ImageCacheSettings,
    AdapterRoomSettings,
    DeviceSettings,
    CapacitySettings,
    OffloadSettings,
    OutputSettings,
    WeightSettings,
    WorkerLink,
    ModelSource,
    StatusPort,
):
    pass
