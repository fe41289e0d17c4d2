"""From engine.proto to the engine's records. Nothing unchecked gets past here to the worker."""

from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakValueDictionary

from msgspec.structs import replace

from octavo_engine.admission.resource_cache import Key, Need
from octavo_engine.admission.resources import Needs
from octavo_engine.request import Request
from octavo_engine.settings import SchedulingSettings
from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import HASH_BYTES, marks_of
from octavo_proto.sampling import PARAMETERS
from octavo_proto.steps import AdapterSource, GrammarSource, Image, ImageSource, Sampling, ThinkingBudget, WorkerInfo

_SHARED_FROM_BYTES = 4096  # for a smaller request, looking for its siblings would cost more than it saves
# What a greeting passes on from the worker, under the same names.
_OF_MODEL = ("model", "revision", "config_hash", "tokenizer_hash", "vocab_size", "image_settings")
_OF_ARITHMETIC = ("weights_hash", "dtype", "quantization", "image_arithmetic", "build")
_OF_OUTPUTS = ("logprobs_mode", "experts_shape")


class MalformedError(Exception):
    """A gateway sent what no correct one would. It costs that gateway its stream."""


def describe(worker: WorkerInfo, settings: SchedulingSettings, condition: pb.Condition) -> pb.Replica:
    return pb.Replica(
        protocol=PROTOCOL_VERSION,
        **{name: getattr(worker, name) for name in (*_OF_MODEL, *_OF_ARITHMETIC, *_OF_OUTPUTS)},
        max_model_len=worker.capacity.max_model_len,
        block_size=worker.capacity.block_size,
        max_requests=settings.max_num_queued_reqs,
        schedules_by_priority=settings.scheduling_policy == "priority",
        max_running=worker.capacity.max_num_seqs,
        resumes_at_snapshots=bool(worker.capacity.state_blocks) or len(worker.capacity.groups) > 1,
        vector_size=worker.capacity.vector_size,
        max_loras=worker.capacity.max_adapters,
        max_lora_rank=worker.capacity.max_lora_rank,
        condition=condition,
    )


@dataclass
class _Common:
    """What the choices of one prompt have in common, checked. Their samplings differ only in the seed."""

    prompt: list[int]
    sampling: Sampling


class RequestReader:
    """Reads and checks requests for one worker. Siblings share their long lists, which are read only once."""

    def __init__(self, worker: WorkerInfo) -> None:
        self._worker = worker
        self._shared: WeakValueDictionary[bytes, _Common] = WeakValueDictionary()

    def read(self, message: pb.Request, request_id: int) -> Request:
        if message.images and not self._worker.image_settings:
            raise MalformedError(f"request {message.id} has images, and the worker takes none")
        if message.HasField("adapter") and not self._worker.capacity.max_adapters:
            raise MalformedError(f"request {message.id} has an adapter, and the worker takes none")
        if message.sampling.HasField("routed_experts_start") and not self._worker.experts_shape:
            raise MalformedError(f"request {message.id} asks for routed experts, and the worker reports none")
        common = self._common(message)
        output = message.output_tokens[:]
        prompt_length = len(common.prompt)
        max_length = prompt_length + message.max_tokens
        pools = bool(self._worker.capacity.vector_size)
        has_output_left = not (output or message.max_tokens) if pools else len(output) < message.max_tokens
        checks = {
            "tokens": max(output, default=0) < self._worker.vocab_size,
            "max_tokens": has_output_left and max_length <= self._worker.capacity.max_model_len,
            "min_tokens": common.sampling.min_tokens <= message.max_tokens,
            "grammar": not (pools and message.grammar),
            "token_types": len(message.token_types) in (0, prompt_length) and max(message.token_types, default=0) <= 1,
            "images": _are_within_prompt(message, longest_run=self._worker.capacity.longest_run),
            "adapter": not message.HasField("adapter") or len(message.adapter.digest) == HASH_BYTES,
        }
        _require(checks, message)
        request = Request(
            id=request_id,
            tokens=common.prompt + output,
            prompt_length=prompt_length,
            max_length=max_length,
            token_types=message.token_types[:],
            images=[Image(0, each.starts[:], each.run_length, each.columns) for each in message.images],
            sampling=replace(common.sampling, seed=message.sampling.seed),
            cache_salt=message.cache_salt,
            marks=marks_of(message),
            priority=message.priority,
            moved=bool(output or message.is_suspect),
            tenant=message.tenant,
            shared=common,
        )
        if request.sampling.prompt_logprobs is not None:
            request.scored = max(message.scored_tokens, 1)  # nothing predicts the first token, so it has no logprobs
        return request

    def _common(self, message: pb.Request) -> _Common:
        if message.ByteSize() < _SHARED_FROM_BYTES:
            return self._read_common(message)
        key = _common_key(message)
        common = self._shared.get(key) or self._read_common(message)
        self._shared[key] = common
        return common

    def _read_common(self, message: pb.Request) -> _Common:
        common = _Common(prompt=message.prompt_tokens[:], sampling=_read_sampling(message.sampling))
        _require(_checks(common, vocab=self._worker.vocab_size), message)
        return common


def _common_key(message: pb.Request) -> bytes:
    common = pb.Request()
    common.CopyFrom(message)
    common.sampling.ClearField("seed")
    for field, _ in common.ListFields():
        if field.name not in ("prompt_tokens", "sampling"):
            common.ClearField(field.name)
    return sha256(common.SerializeToString(deterministic=True)).digest()


def _are_within_prompt(message: pb.Request, longest_run: int) -> bool:
    """Whether its images' runs are whole grids, and follow each other within the prompt."""
    end = 0
    for image in message.images:
        is_whole = (
            0 < image.run_length <= (longest_run or image.run_length) and image.run_length % (image.columns or 1) == 0
        )
        if not (is_whole and image.starts and len(image.digest) == HASH_BYTES):
            return False
        for start in image.starts:
            if start < end:
                return False
            end = start + image.run_length
    return end <= len(message.prompt_tokens)


def _require(checks: dict[str, bool], message: pb.Request) -> None:
    for name, is_valid in checks.items():
        if not is_valid:
            raise MalformedError(f"request {message.id} has invalid {name}")


def _read_sampling(message: pb.Sampling) -> Sampling:
    """Fields are matched by name, and one that is absent takes the step message's default."""
    fields = {field.name: value for field, value in message.ListFields()}
    # MessagePack cannot encode protobuf's own containers.
    fields["logit_bias"] = dict(message.logit_bias)
    fields["stop_tokens"] = list(message.stop_tokens)
    fields["allowed_tokens"] = list(message.allowed_tokens)
    fields["bad_words"] = [list(word.ids) for word in message.bad_words]
    if message.HasField("thinking"):
        thinking = message.thinking
        fields["thinking"] = ThinkingBudget(
            max_tokens=thinking.max_tokens,
            open_tokens=list(thinking.open_tokens),
            close_tokens=list(thinking.close_tokens),
            starts_open=thinking.starts_open,
        )
    return Sampling(**fields)


def _checks(common: _Common, vocab: int) -> dict[str, bool]:
    """Whether each field is valid, by its name."""
    sampling = common.sampling
    biases = sampling.logit_bias
    stops = sampling.stop_tokens
    thinking = sampling.thinking
    markers = [thinking.open_tokens, thinking.close_tokens] if thinking else []
    return {
        "tokens": bool(common.prompt) and max(common.prompt) < vocab,
        **{name: _is_in_range(name, getattr(sampling, name), vocab) for name in PARAMETERS},
        "logit_bias": len(biases) <= MAX_LOGIT_BIASES and all(t < vocab and abs(b) <= 100 for t, b in biases.items()),
        "stop_tokens": len(stops) <= MAX_STOP_TOKENS and max(stops, default=0) < vocab,
        "logprobs": (sampling.logprobs or 0) <= vocab,
        "prompt_logprobs": (sampling.prompt_logprobs or 0) <= vocab,
        "allowed_tokens": max(sampling.allowed_tokens, default=0) < vocab,
        "bad_words": all(word and max(word) < vocab for word in sampling.bad_words),
        "thinking": all(marker and max(marker) < vocab for marker in markers),
        "vocab_limit": sampling.vocab_limit <= vocab,
    }


def _is_in_range(name: str, value: float, vocab_size: int) -> bool:
    exceeds_vocabulary = PARAMETERS[name].kind is int and value > vocab_size
    return PARAMETERS[name].allows(value) and not exceeds_vocabulary


def read_vocabulary(message: pb.Vocabulary) -> GrammarSource:
    key = sha256(message.SerializeToString()).digest()
    return GrammarSource(grammar="", vocabulary_key=key, tokenizer=message.tokenizer, end_tokens=message.end_tokens[:])


def read_adapter(message: pb.Adapter) -> AdapterSource:
    return AdapterSource(digest=message.digest, source=message.source, revision=message.revision)


def read_needs(message: pb.Request, vocabulary: GrammarSource | None) -> Needs:
    needs = Needs(grammar=[], adapter=[], images=[])
    if text := message.grammar:
        if vocabulary is None:
            raise MalformedError(f"request {message.id} has a grammar, and no vocabulary came before it")
        digest = sha256(vocabulary.vocabulary_key + text.encode()).digest()
        needs.grammar.append(Need(Key(digest, size=len(text)), replace(vocabulary, grammar=text)))
    if message.HasField("adapter"):
        needs.adapter.append(Need(Key(message.adapter.digest, size=0), read_adapter(message.adapter)))
    for image in message.images:
        num_tokens = len(image.starts) * image.run_length
        needs.images.append(Need(Key(image.digest, size=num_tokens), ImageSource(image.data, num_tokens)))
    return needs
