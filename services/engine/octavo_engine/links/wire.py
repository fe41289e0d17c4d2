"""Between engine.proto and the scheduler's records. Nothing unchecked gets past here to the worker."""

from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakValueDictionary

from msgspec.structs import asdict, replace

from octavo_engine.scheduling.outputs import Outputs
from octavo_engine.scheduling.request import Request
from octavo_engine.settings import SchedulingSettings
from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, PROTOCOL_VERSION
from octavo_proto import engine_pb2 as pb
from octavo_proto.block_hashes import HASH_BYTES, marks_of
from octavo_proto.sampling import PARAMETERS
from octavo_proto.steps import Logprobs, Sampling, ThinkingBudget, WorkerInfo

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
_SHARED_FROM_BYTES = 4096  # for a smaller request, looking for its siblings would cost more than it saves


class MalformedError(Exception):
    """A gateway sent what no correct one would. It costs that gateway its stream."""


def greeting(worker: WorkerInfo, settings: SchedulingSettings) -> pb.EngineMessage:
    replica = pb.Replica(
        protocol=PROTOCOL_VERSION,
        model=worker.model,
        revision=worker.revision,
        tokenizer_hash=worker.tokenizer_hash,
        dtype=worker.dtype,
        vocab_size=worker.vocab_size,
        max_model_len=worker.capacity.max_model_len,
        config_hash=worker.config_hash,
        weights_hash=worker.weights_hash,
        quantization=worker.quantization,
        block_size=worker.capacity.block_size,
        max_requests=settings.max_num_queued_reqs,
        schedules_by_priority=settings.scheduling_policy == "priority",
        max_running=worker.capacity.max_num_seqs,
        resumes_at_snapshots=bool(worker.capacity.state_blocks) or len(worker.capacity.groups) > 1,
        vector_size=worker.capacity.vector_size,
        image_settings=worker.image_settings,
        image_arithmetic=worker.image_arithmetic,
        takes_adapters=worker.capacity.max_adapters > 0,
    )
    return pb.EngineMessage(replica=replica)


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
            max_length=max_length + pools,  # for the token that ends it
            token_types=message.token_types[:],
            sampling=replace(common.sampling, seed=message.sampling.seed),
            cache_salt=message.cache_salt,
            marks=marks_of(message),
            priority=message.priority,
            moved=bool(output or message.crashes),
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
    marks = [thinking.open_tokens, thinking.close_tokens] if thinking else []
    return {
        "tokens": bool(common.prompt) and max(common.prompt) < vocab,
        **_parameter_checks(sampling, vocab),
        "logit_bias": len(biases) <= MAX_LOGIT_BIASES and all(t < vocab and abs(b) <= 100 for t, b in biases.items()),
        "stop_tokens": len(stops) <= MAX_STOP_TOKENS and max(stops, default=0) < vocab,
        "logprobs": (sampling.logprobs or 0) <= vocab,
        "prompt_logprobs": (sampling.prompt_logprobs or 0) <= vocab,
        "allowed_tokens": max(sampling.allowed_tokens, default=0) < vocab,
        "bad_words": all(word and max(word) < vocab for word in sampling.bad_words),
        "thinking": all(mark and max(mark) < vocab for mark in marks),
        "vocab_limit": sampling.vocab_limit <= vocab,
    }


def _parameter_checks(sampling: Sampling, vocab_size: int) -> dict[str, bool]:
    checks = {}
    for name, parameter in PARAMETERS.items():
        value = getattr(sampling, name)
        exceeds_vocabulary = parameter.kind is int and value > vocab_size
        checks[name] = parameter.allows(value) and not exceeds_vocabulary
    return checks


def vocabulary_key(vocabulary: pb.Vocabulary) -> bytes:
    return sha256(vocabulary.SerializeToString()).digest()


def write_logprobs(logprobs: Logprobs) -> pb.Logprobs:
    return pb.Logprobs(**asdict(logprobs))


def write_outputs(outputs: Outputs) -> pb.EngineMessage:
    message = pb.EngineMessage(ids=outputs.ids, tokens=outputs.tokens)
    if outputs.started:
        message.started_ids.extend(outputs.started)
    for index, logprobs in outputs.logprobs.items():
        message.logprobs[index].MergeFrom(write_logprobs(logprobs))
    for request_id, cached_tokens in outputs.begun.items():
        if cached_tokens:
            message.cached_tokens[request_id] = cached_tokens
    for request_id, reason in outputs.finished.items():
        message.finished[request_id] = _FINISH_REASONS[reason]
    return message
