"""From a model's files to a runner that is ready for steps."""

import logging
import math
from typing import NamedTuple

import torch
from msgspec.structs import replace

from octavo_proto.steps import Capacity, WorkerInfo
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.image_processor import reason_for_no_images
from octavo_runtime.model_files import ModelFiles
from octavo_runtime.pooling import Pooling
from octavo_worker.adapters.bank import AdapterBank
from octavo_worker.checkpoint.checksum import Checksum
from octavo_worker.checkpoint.completeness import check_all_read, check_has_head
from octavo_worker.checkpoint.loader import DTYPES, Checkpoint, RandomWeights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.quantization.formats import Quantization, choose_quantization
from octavo_worker.kernels.interface import PAGE, Kernels
from octavo_worker.layers.catalog import LayerCatalog
from octavo_worker.layers.decoder import Model
from octavo_worker.models.base import ModelConfig
from octavo_worker.offload.copier import Copier
from octavo_worker.parallel import collectives, rdma
from octavo_worker.parallel.group import Group
from octavo_worker.parallel.shard import Shard
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.draft_model import Draft
from octavo_worker.speculation.mtp import MtpHead
from octavo_worker.startup import offloading
from octavo_worker.startup.capacity import plan_pool, wanted_length
from octavo_worker.startup.devices import Device, choose_device
from octavo_worker.startup.draft import DraftFiles, report
from octavo_worker.startup.extras import Extras
from octavo_worker.startup.fit import check_fit
from octavo_worker.startup.identity import agreed_weights_hash, describe
from octavo_worker.startup.mtp import load_mtp_head
from octavo_worker.startup.pool import PoolLayout
from octavo_worker.step.pooling_runner import PoolingRunner
from octavo_worker.step.runner import ModelRunner, Runner
from octavo_worker.vision.description import Vision

log = logging.getLogger(__name__)


class _Plan(NamedTuple):
    """What is settled before any weight is read."""

    settings: WorkerSettings
    config: ModelConfig
    shard: Shard
    device: Device
    quantization: Quantization
    is_dummy: bool
    max_length: int
    pooling: Pooling | None
    vision: Vision | None
    draft: DraftFiles | None
    threads: int

    @property
    def longest_run(self) -> int:
        """As in Capacity."""
        return self.vision.longest_run if self.vision else 0

    @property
    def block_size(self) -> int:
        """A number of blocks that the user gave means the same on every device."""
        return self.settings.block_size or (PAGE if self.settings.num_gpu_blocks_override else self.device.block_size)

    @property
    def step_tokens(self) -> int:
        """An image that cannot be cut must fit beside a token of every stream."""
        least = self.longest_run + self.settings.max_num_seqs if self.longest_run else 0
        return max(self.settings.max_num_batched_tokens or self.device.step_tokens, least)


class _Loaded(NamedTuple):
    model: Model
    kernels: Kernels
    dtype: torch.dtype
    arithmetic: str  # as in Device
    checksum: Checksum | None  # on the first rank of each node
    extras: Extras
    draft: Draft | MtpHead | None


class _Started(NamedTuple):
    runner: Runner
    capacity: Capacity
    blocks: torch.Tensor  # the pool, by block


def load(
    settings: WorkerSettings, files: ModelFiles, config: ModelConfig, group: Group, threads: int
) -> tuple[Runner, WorkerInfo]:
    is_dummy = settings.load_format == "dummy" or files.is_shape
    if files.pooling and settings.enable_lora:
        raise StartupError("--enable-lora is only for models that generate: merge the adapter into this one")
    plan = _Plan(
        settings=settings,
        config=config,
        shard=group.shard,
        max_length=wanted_length(
            settings, config.context_length, usual=files.pooling.max_length if files.pooling else None
        ),
        pooling=files.pooling,
        vision=None if reason_for_no_images(files, settings) else Vision.of(files, config, settings),
        draft=DraftFiles.of(settings, files, config),
        threads=threads,
        quantization=choose_quantization(settings.quantization, config.quantization_config, is_dummy),
        is_dummy=is_dummy,
        device=choose_device(settings, group, threads),
    )
    if settings.nnodes > 1 and plan.device.where.type == "cuda":
        rdma.allow_locked_memory()
    if group.shard.size > 1:
        collectives.connect(group, plan.device.where)
    torch.set_num_threads(1)  # its pool would compete with the kernels'
    try:
        loaded = _load_model(plan, files, group)
        started = _start_runner(plan, loaded)
        capacity = offloading.with_tiers(
            started.capacity, settings, block_bytes=started.blocks[0].numel(), ranks_here=group.machine.size
        )
    except torch.OutOfMemoryError as error:
        cause = ". ".join(first_line(error).split(". ")[:3])
        raise StartupError(f"{cause}: lower --max-num-batched-tokens, or {plan.device.more_memory}") from None

    weights_hash = "dummy" if is_dummy else agreed_weights_hash(loaded.checksum, settings.node_rank, plan.device.where)
    dtype_name = str(loaded.dtype).removeprefix("torch.")
    has_fp8_cache = settings.kv_cache_dtype == "fp8"
    arithmetic = dtype_name + loaded.arithmetic
    if group.shard.rank == 0:
        if arithmetic.startswith("bfloat16 products"):
            log.info("multiplying in bfloat16")
        log.info(
            "ready on %d x %s; the KV pool holds %d tokens of every layer, in %s",
            group.shard.size,
            plan.device.where.type,
            capacity.num_blocks * capacity.block_size,
            "fp8" if has_fp8_cache else dtype_name,
        )
    info = describe(
        files=files,
        weights_hash=weights_hash,
        # Streams move only among equals.
        dtype=arithmetic + (", with an FP8 cache" if has_fp8_cache else ""),
        quantization=plan.quantization.name,
        vocab_size=config.vocab_size,
        capacity=capacity,
    )
    info = loaded.extras.in_info(info)
    disk = offloading.open_disk(settings, info, blocks=started.blocks, shard=group.shard)
    if disk is None:
        info = replace(info, capacity=replace(capacity, disk_blocks=0))
    if capacity.host_blocks:
        started.runner.copier = Copier(started.blocks, num_slots=capacity.host_blocks, disk=disk)
    return started.runner, info


def _load_model(plan: _Plan, files: ModelFiles, group: Group) -> _Loaded:
    settings = plan.settings
    leads = plan.shard.rank == 0

    def fetch() -> Checkpoint:
        return Checkpoint(files, safetensors_only=settings.load_format == "safetensors")

    # If config.json gives the weights' type, they are downloaded only once it is known that they fit.
    declared = DTYPES.get(plan.config.dtype or "")
    checkpoint = None if declared or plan.is_dummy else fetch()
    stored = declared or (checkpoint.stored_dtype() if checkpoint else torch.float32)
    # A vector or a score shows every rounding, and float16 has three more bits than bfloat16.
    prefers_float16 = plan.pooling is not None and not plan.config.overflows_float16
    dtype = DTYPES.get(settings.dtype) or plan.device.default_dtype(stored, prefers_float16=prefers_float16)
    check_fit(
        config=plan.config,
        quantization=plan.quantization,
        itemsize=plan.device.weight_itemsize(stored, dtype),
        ranks=plan.shard.size,
        device=plan.device,
    )
    if leads:
        log.info("loading %s (the first start also compiles kernels)", files.name)
    checksum = None
    if not plan.is_dummy:
        checkpoint = checkpoint or fetch()
        check_has_head(checkpoint, files, plan.config)
        if group.local_rank == 0:
            checksum = Checksum(checkpoint.paths, threads=plan.threads * group.local_size)

    weights = checkpoint or RandomWeights(plan.config, dtype=stored, device=plan.device.where)
    kernels = plan.device.kernels(dtype, fp8_products=plan.quantization.has_fp8_activations)
    matrices = MatrixLoader(
        weights,
        kernels,
        dtype=dtype,
        quantization=plan.quantization,
        keeps_float32_routers=stored != torch.float32,  # where the model's maker left them wider than the rest
    )
    adapters = None
    if settings.enable_lora:
        adapters = AdapterBank(kernels, matrices, num_slots=settings.max_loras, max_rank=settings.max_lora_rank)
    builder = LayerCatalog(
        plan.config,
        weights,
        matrices,
        kernels,
        plan.shard,
        expert_parallel=settings.enable_expert_parallel,
        fp8_cache=settings.kv_cache_dtype == "fp8",
        max_length=plan.max_length,
        spare_rotary_rows=plan.step_tokens if plan.vision and plan.vision.wiring.sections else 0,
        adapters=adapters,
    )
    model = plan.config.build(builder)
    draft: Draft | MtpHead | None = None
    if settings.speculative_config and settings.speculative_config.method == "mtp":
        draft = load_mtp_head(builder, model, model_name=files.name)
    extras = Extras(
        settings,
        builder,
        vision=plan.vision,
        adapters=adapters,
        open_base=lambda: None if plan.is_dummy else fetch(),
        threads=plan.threads,
    )
    if leads:
        form = plan.quantization.name or "stored"
        log.info("the weights take %.1f MiB on each rank, as %s", matrices.bytes / 2**20, form)
        if checkpoint:
            check_all_read(checkpoint, files, plan.config)
    weights.close()
    if plan.draft:
        draft = plan.draft.load(settings, kernels, dtype, max_length=plan.max_length, target_bytes=matrices.bytes)
        if leads:
            report(draft, name=plan.draft.files.name, device=kernels.device)
    arithmetic = plan.device.arithmetic(dtype, has_integer_codes=matrices.has_integer_codes)
    if matrices.has_wider_routers:
        arithmetic += ", with float32 routers"
    return _Loaded(
        model=model,
        kernels=kernels,
        dtype=dtype,
        arithmetic=arithmetic,
        checksum=checksum,
        extras=extras,
        draft=draft,
    )


def _new_runner(plan: _Plan, loaded: _Loaded, capacity: Capacity) -> Runner:
    if plan.pooling:
        return PoolingRunner(
            model=loaded.model,
            kernels=loaded.kernels,
            capacity=capacity,
            pooling=plan.pooling,
            hidden_size=plan.config.hidden_size,
            vocab_size=plan.config.vocab_size,
        )
    return ModelRunner(
        model=loaded.model,
        kernels=loaded.kernels,
        capacity=capacity,
        hidden_size=plan.config.hidden_size,
        vocab_size=plan.config.vocab_size,
        loads=loaded.extras.loads,
        speculation=plan.settings.speculative_config,
        draft=loaded.draft,
        adapters=loaded.extras.adapters,
        make_images=loaded.extras.image_inputs(num_positions=plan.max_length),
    )


def _start_runner(plan: _Plan, loaded: _Loaded) -> _Started:
    settings = plan.settings
    device = plan.device
    speculation = settings.speculative_config
    pages_per_block = plan.block_size // PAGE
    layout = PoolLayout(
        loaded.model.caches + (loaded.draft.layer.decoder.caches if isinstance(loaded.draft, MtpHead) else []),
        dtype=torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else loaded.dtype,
        longest_run=plan.longest_run,
    )
    state_blocks = math.ceil(layout.state_pages / pages_per_block)
    has_windows = any(spec.window for spec in layout.specs)
    pooling = plan.pooling
    whole_prompts = pooling is not None and (plan.config.is_encoder or pooling.mode != "last")
    if pooling and speculation:
        raise StartupError("a model that embeds or scores generates nothing to guess: leave out --speculative-config")
    if whole_prompts and (has_windows or state_blocks):
        raise StartupError("a model with windows or a recurrent state can be pooled only by its last token")
    step_tokens = plan.step_tokens

    def start(num_blocks: int, max_length: int, largest_step: bool) -> tuple[Runner, Capacity]:
        layout.allocate(loaded.kernels, blocks_for_each_group=num_blocks, pages_per_block=pages_per_block)
        capacity = Capacity(
            num_blocks=num_blocks,
            block_size=plan.block_size,
            max_model_len=max_length,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=max(step_tokens, max_length) if whole_prompts else step_tokens,
            max_draft_tokens=speculation.num_speculative_tokens if speculation else 0,
            groups=layout.specs,
            state_blocks=state_blocks,
            vector_size=(1 if pooling.scores else plan.config.hidden_size) if pooling else 0,
            whole_prompts=whole_prompts,
        )
        capacity = loaded.extras.in_capacity(capacity)
        runner = _new_runner(plan, loaded, capacity)
        if largest_step:
            loaded.extras.rehearse()
        runner.warm_up(largest_step)
        return runner, capacity

    collectives.smallest(0, device.where)  # measure only when every rank has its weights
    measured = device.pool_bytes(rehearse=lambda: start(num_blocks=1, max_length=plan.max_length, largest_step=True))
    default = measured.default
    if device.where.type == "cpu":  # whose pool and host tier share one memory
        default = max(default - offloading.host_bytes(settings) // 2, default // 8)
    num_blocks, max_length = plan_pool(
        settings,
        length=plan.max_length,
        block_size=plan.block_size,
        groups=layout.specs,
        state_blocks=state_blocks,
        block_bytes=pages_per_block * layout.page_bytes,
        default=collectives.smallest(default, device.where),
        limit=collectives.smallest(measured.limit, device.where),
        pool_flags=device.pool_flags,
    )
    runner, capacity = start(num_blocks=num_blocks, max_length=max_length, largest_step=False)
    return _Started(runner=runner, capacity=capacity, blocks=layout.as_blocks(pages_per_block))
