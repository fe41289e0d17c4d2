"""From a model's files to a runner that is ready for steps."""

import gc
import importlib.metadata
import logging
import math
from dataclasses import dataclass
from functools import partial

import torch

from octavo_proto import PROTOCOL_VERSION
from octavo_proto.steps import Capacity, WorkerInfo
from octavo_runtime import __version__
from octavo_runtime.errors import StartupError, first_line
from octavo_runtime.image_processor import reason_for_no_images
from octavo_runtime.model_files import ModelFiles
from octavo_worker.adapters.bank import AdapterBank
from octavo_worker.adapters.reading import load_adapter
from octavo_worker.checkpoint.checksum import Checksum
from octavo_worker.checkpoint.loader import DTYPES, Checkpoint, RandomWeights
from octavo_worker.checkpoint.matrices import MatrixLoader
from octavo_worker.checkpoint.quantization.formats import choose_quantization
from octavo_worker.commands.executor import Executor
from octavo_worker.commands.inventory import Inventory
from octavo_worker.commands.staging import Origin, Stager
from octavo_worker.kernels.interface import PAGE
from octavo_worker.layers.builder import LayerBuilder
from octavo_worker.layers.decoder import PagedCache
from octavo_worker.models.base import ModelConfig
from octavo_worker.models.completeness import check_all_read, check_has_head
from octavo_worker.offload import tiers
from octavo_worker.parallel import collectives, rdma
from octavo_worker.parallel.collectives import Agreement
from octavo_worker.parallel.group import Group
from octavo_worker.readouts.masking import Masking
from octavo_worker.readouts.pooling import PoolingReadout
from octavo_worker.readouts.sampler import Sampler
from octavo_worker.readouts.tokens import TokenReadout, most_samples
from octavo_worker.settings import WorkerSettings
from octavo_worker.speculation.interface import Target
from octavo_worker.speculation.loading import cache_identity, check_speculator, load_speculators
from octavo_worker.speculation.readout import SpeculativeReadout
from octavo_worker.startup.devices import choose_device
from octavo_worker.startup.memory import check_fit, plan_pool, wanted_length
from octavo_worker.step.adapters import load_adapters
from octavo_worker.step.images import load_tower, load_vision
from octavo_worker.step.kv_pool import PoolLayout
from octavo_worker.step.routed_experts import load_routed_experts
from octavo_worker.step.runner import MakePart, Runner, StepContext
from octavo_worker.step.states import StateInputs
from octavo_worker.vision.description import Vision

log = logging.getLogger(__name__)


def load(settings: WorkerSettings, files: ModelFiles, config: ModelConfig, group: Group, threads: int) -> Executor:
    """The result holds the runner, and what an engine is told of it."""
    startup = _Startup(settings, files, config, group, threads)
    startup.check_flags()
    startup.connect_ranks()
    try:
        startup.open_weights()
        startup.build_model()
        runner = startup.fit_and_start()
    except torch.OutOfMemoryError as error:
        cause = ". ".join(first_line(error).split(". ")[:3])
        raise StartupError(f"{cause}: lower --max-num-batched-tokens, or {startup.device.more_memory}") from None
    drafter = cache_identity(settings, startup.speculators) if settings.kv_offloading_dir else ""
    info = tiers.add_tiers(runner, startup.describe(runner), settings, group, startup.layout.blocks, drafter)
    startup.announce(info.capacity)
    return startup.start_executor(runner, info)


@dataclass
class _Startup:
    """The stages of a start, in their order. Each leaves in attributes what the later ones need."""

    settings: WorkerSettings
    files: ModelFiles
    config: ModelConfig
    group: Group
    threads: int

    def check_flags(self) -> None:
        """Settle all that needs no weights, so that a refusal comes before any download."""
        settings, files, config = self.settings, self.files, self.config
        if files.pooling and settings.enable_lora:
            raise StartupError("--enable-lora is only for models that generate: merge the adapter into this one")
        if settings.enable_return_routed_experts and (files.pooling or not config.expert_count):
            raise StartupError("--enable-return-routed-experts is only for models that generate and have experts")
        usual_length = files.pooling.max_length if files.pooling else config.usual_length
        self.max_length = wanted_length(settings, config.context_length, usual=usual_length)
        self.vision = None if reason_for_no_images(files, settings) else Vision.of(files, config, settings)
        check_speculator(settings, files, config)
        self.origin = Origin(files, is_dummy=settings.load_format == "dummy" or files.is_shape)
        self.executor: Executor | None = None
        self.quantization = choose_quantization(settings.quantization, config.quantization_config)
        self.device = choose_device(settings, self.group, self.threads)

        # A number of blocks that the user gave means the same on every device.
        usual_block_size = PAGE if settings.num_gpu_blocks_override else self.device.block_size
        self.block_size = settings.block_size or math.lcm(usual_block_size, config.block_multiple)
        if self.block_size % config.block_multiple:
            raise StartupError(
                f"--block-size is {self.block_size}, but a {config.architecture} needs a multiple of "
                f"{config.block_multiple}: drop the flag"
            )
        self.step_tokens = settings.max_num_batched_tokens or self.device.step_tokens
        self.longest_run = self.vision.longest_run if self.vision else 0
        if self.longest_run:  # an image that cannot be cut must fit beside a token of every stream
            self.step_tokens = max(self.step_tokens, self.longest_run + settings.max_num_seqs)

    def connect_ranks(self) -> None:
        self.leads = self.group.shard.rank == 0
        if self.settings.nnodes > 1 and self.device.where.type == "cuda":
            rdma.allow_locked_memory()
        if self.group.shard.size > 1:
            collectives.connect(self.group, self.device.where)
        torch.set_num_threads(1)  # its pool would compete with the kernels'

    def open_weights(self) -> None:
        """If config.json gives their type, they are downloaded only once it is known that they fit."""
        config, device, group = self.config, self.device, self.group
        declared = DTYPES.get(config.dtype or "")
        checkpoint = None if declared else self._fetch()
        self.stored_dtype = declared or (checkpoint.stored_dtype() if checkpoint else torch.float32)
        self.dtype = self._dtype_for(self.stored_dtype)
        check_fit(
            config,
            self.quantization,
            itemsize=device.weight_itemsize(self.stored_dtype, self.dtype),
            ranks=group.shard.size,
            usable=device.usable_bytes(),
            on_gpu=device.where.type == "cuda",
            more_memory=device.more_memory,
        )
        if self.leads:
            log.info("loading %s (the first start also compiles kernels)", self.files.name)
        self.checkpoint = checkpoint or self._fetch()
        self.checksum = None
        self.checksum_threads = self.threads * group.local_size if group.local_rank == 0 else 0
        if self.checkpoint:
            check_has_head(self.checkpoint, self.files, config)
            if self.checksum_threads:
                self.checksum = Checksum(self.checkpoint.paths, self.checksum_threads)

    def _dtype_for(self, stored: torch.dtype) -> torch.dtype:
        # A vector or a score shows every rounding, and float16 has three more bits than bfloat16.
        prefers_float16 = self.files.pooling is not None and not self.config.overflows_float16
        return DTYPES.get(self.settings.dtype) or self.device.default_dtype(stored, prefers_float16)

    def _fetch(self) -> Checkpoint | None:
        """The checkpoint that the model has now."""
        return (self.executor.origin if self.executor else self.origin).open(self.settings, self.config)

    def build_model(self) -> None:
        """And all else that has weights."""
        settings, config, vision = self.settings, self.config, self.vision
        weights = self.checkpoint or RandomWeights(config, dtype=self.stored_dtype, device=self.device.where)
        self.kernels = kernels = self.device.kernels(self.dtype, fp8_products=self.quantization.has_fp8_activations)
        matrices = MatrixLoader.for_model(weights, kernels, self.dtype, self.quantization, stored=self.stored_dtype)
        bank = None
        self.check_adapter = None
        if settings.enable_lora:
            bank = AdapterBank(kernels, matrices, settings.max_loras, settings.max_lora_rank, config.tensor_renames)
            self.check_adapter = partial(load_adapter, bank=bank, settings=settings, open_base=self._fetch)
        self.builder = builder = LayerBuilder(
            weights,
            matrices,
            kernels,
            self.group.shard,
            hidden_size=config.hidden_size,
            expert_parallel=settings.enable_expert_parallel,
            fp8_cache=settings.kv_cache_dtype == "fp8",
            max_length=self.max_length,
            spare_rotary_rows=self.step_tokens if vision and vision.wiring.sections else 0,
            adapters=bank,
        )
        with kernels.memory.collecting() as self.weight_regions:
            self.model = config.build(builder)
        own_ropes = [rope for rope, _ in builder.rotary_tables]
        target = Target(self.files.name, config, self.model, builder)
        self.speculators = [] if self.files.pooling else load_speculators(settings, target)
        self.parts: list[MakePart] = []
        self.caches_of_parts: list[PagedCache] = []
        if settings.enable_return_routed_experts:
            part, cache = load_routed_experts(config, top_k=max((spec.top_k for spec in builder.routers), default=1))
            self.parts.append(part)
            self.caches_of_parts.append(cache)
        tower = None
        if vision:
            tower = load_tower(vision, builder, self.threads)
            self.parts.append(load_vision(settings, vision, builder, tower))
        # Of the speculators with no checkpoint of their own, only the MTP head has a cache.
        heads = (each.start for each in self.speculators if each.caches and not settings.speculative_config.model)
        self.inventory = Inventory.of(kernels, model=self.model, tower=tower and tower.tensors, mtp=next(heads, None))
        if bank:
            self.parts.append(load_adapters(settings, bank, open_base=self._fetch))
        if self.leads:
            form = self.quantization.name or "stored"
            log.info("the weights take %.1f MiB on each rank, as %s", matrices.bytes / 2**20, form)
            if self.checkpoint:
                check_all_read(self.checkpoint, self.files, config)
        weights.close()
        self.numerics = self.device.numerics(self.dtype, has_integer_codes=matrices.has_integer_codes)._replace(
            float32_routers=matrices.has_wider_routers,
            fp8_cache=settings.kv_cache_dtype == "fp8",
            long_rope_factors=any(self.max_length > (rope.short_context or math.inf) for rope in own_ropes),
        )

    def fit_and_start(self) -> Runner:
        """Speculators take memory. Those that nobody asked for give way, the head first, if the model needs it."""
        cause = None
        while True:
            try:
                runner = self.start_runner(*self.size_pool())
                break
            except (StartupError, torch.OutOfMemoryError) as error:
                if not self.speculators or self.settings.speculative_config.method != "auto":
                    raise
                cause = first_line(error)
            del self.speculators[0]
            self.inventory = self.inventory.without("mtp")
            gc.collect()  # a runner's recordings refer to it in a circle
        if cause:
            log.warning("not speculating%s, since %s", " with the MTP head" if self.speculators else "", cause)
        return runner

    def size_pool(self) -> tuple[int, int]:
        """The KV pool's blocks, and the longest context that they hold."""
        device, pooling = self.device, self.files.pooling
        self.layout = layout = PoolLayout(
            [*self.model.caches, *self.caches_of_parts, *(cache for each in self.speculators for cache in each.caches)],
            dtype=torch.float8_e4m3fn if self.numerics.fp8_cache else self.dtype,
            longest_run=self.longest_run,
        )
        self.state_blocks = math.ceil(layout.state_pages * PAGE / self.block_size)
        self.whole_prompts = pooling is not None and (self.config.is_encoder or pooling.mode != "last")
        if self.whole_prompts and (self.state_blocks or any(spec.window for spec in layout.specs)):
            raise StartupError("a model with windows or a recurrent state can be pooled only by its last token")

        collectives.smallest(0, device.where)  # measure only when every rank has its weights
        default, limit = device.pool_bytes(rehearse=lambda: self.start_runner(1, self.max_length, largest_step=True))
        if device.where.type == "cpu":  # whose pool and host tier share one memory
            default = max(default - tiers.host_bytes(self.settings) // 2, default // 8)
        return plan_pool(
            self.settings,
            length=self.max_length,
            block_size=self.block_size,
            groups=layout.specs,
            state_blocks=self.state_blocks,
            block_bytes=self.block_size // PAGE * layout.page_bytes,
            default=collectives.smallest(default, device.where),
            limit=collectives.smallest(limit, device.where),
            pool_flags=device.pool_flags,
        )

    def start_runner(self, num_blocks: int, max_length: int, largest_step: bool = False) -> Runner:
        pooling = self.files.pooling
        with self.kernels.memory.collecting() as self.pool_regions:
            self.layout.allocate(self.kernels, num_blocks, pages_per_block=self.block_size // PAGE)
        capacity = Capacity(
            num_blocks=num_blocks,
            block_size=self.block_size,
            max_model_len=max_length,
            max_num_seqs=self.settings.max_num_seqs,
            max_num_batched_tokens=max(self.step_tokens, max_length) if self.whole_prompts else self.step_tokens,
            max_draft_tokens=max((each.longest for each in self.speculators), default=0),
            groups=self.layout.specs,
            state_blocks=self.state_blocks,
            vector_size=(1 if pooling.scores else self.config.hidden_size) if pooling else 0,
            whole_prompts=self.whole_prompts,
        )
        context = StepContext(self.model, self.config, self.kernels, capacity)
        parts = [make(context) for make in self.parts]
        if self.state_blocks:
            parts.insert(0, StateInputs(context, most_tentative=most_samples(capacity) if self.speculators else 0))
        if pooling:
            runner = Runner(context, parts, PoolingReadout(context, pooling))
        else:
            sizes = capacity.max_num_seqs, self.config.vocab_size, most_samples(capacity)
            sampler = Sampler(self.kernels, *sizes, logprobs_mode=self.settings.logprobs_mode)
            masking = Masking(context, sampler)
            readout = (
                SpeculativeReadout(context, sampler, masking, self.settings.speculative_config, self.speculators)
                if self.speculators
                else TokenReadout(context, sampler)
            )
            runner = Runner(context, [*parts, masking], readout)
        runner.warm_up(largest_step)
        return runner

    def describe(self, runner: Runner) -> WorkerInfo:
        own_checksum = self.checksum.wait() if self.checksum else None
        info = WorkerInfo(
            protocol=PROTOCOL_VERSION,
            model=self.files.name,
            revision=self.files.commit,
            tokenizer_hash=self.files.tokenizer_hash(),
            dtype=str(self.numerics),
            vocab_size=self.config.vocab_size,
            capacity=runner.context.capacity,
            config_hash=self.files.config_hash(),
            weights_hash=self.origin.agreed_hash(own_checksum, Agreement(), self.settings.node_rank),
            quantization=self.quantization.name,
            build=self._build(),
            logprobs_mode=self.settings.logprobs_mode,
        )
        return runner.describe(info)

    def _build(self) -> str:
        compilers = ["triton"] if self.numerics.gpu_kernels else ["numba", "llvmlite"]
        libraries = ["llguidance", "torch", "transformers", *compilers]
        releases = [each.version for name in libraries for each in importlib.metadata.distributions(name=name)]
        return repr([self.group.shard.size, self.settings.enable_expert_parallel, __version__, releases])

    def start_executor(self, runner: Runner, info: WorkerInfo) -> Executor:
        stager = Stager(
            self.settings,
            self.files,
            self.config,
            self.builder,
            self.quantization,
            self.vision,
            self.inventory,
            dtype_for=self._dtype_for,
            checksum_threads=self.checksum_threads,
        )
        self.executor = Executor(
            runner,
            info,
            self.origin,
            stager,
            regions={"weights": self.weight_regions, "kv_cache": self.pool_regions},
            can_sleep=self.device.can_sleep,
            check_adapter=self.check_adapter,
            ranks_here=self.group.local_size,
        )
        return self.executor

    def announce(self, capacity: Capacity) -> None:
        if not self.leads:
            return
        if self.numerics.bfloat16_products:
            log.info("multiplying in bfloat16")
        log.info(
            "ready on %d x %s; the KV pool holds %d tokens of every layer, in %s",
            self.group.shard.size,
            self.device.where.type,
            capacity.num_blocks * capacity.block_size,
            "fp8" if self.numerics.fp8_cache else self.numerics.dtype_name,
        )
