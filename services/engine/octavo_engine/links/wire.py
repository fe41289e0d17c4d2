"""Between engine.proto and the scheduler's records. Nothing unchecked gets past here to the worker."""

from hashlib import sha256

from msgspec.structs import asdict

from octavo_engine.scheduling.outputs import Outputs
from octavo_engine.scheduling.request import Request
from octavo_engine.settings import SchedulingSettings
from octavo_proto import MAX_LOGIT_BIASES, MAX_STOP_TOKENS, PROTOCOL_VERSION, features
from octavo_proto import engine_pb2 as pb
from octavo_proto.sampling import PARAMETERS
from octavo_proto.steps import Logprobs, Sampling, ThinkingBudget, WorkerInfo

_FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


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
        features=sorted(worker.features & features.supported()),
    )
    return pb.EngineMessage(replica=replica)


def read_request(message: pb.Request, request_id: int, worker: WorkerInfo) -> Request:
    if missing := features.needed_by(message) - worker.features:
        raise MalformedError(f"request {message.id} needs {features.describe(missing)}, which the worker lacks")
    prompt_length = len(message.prompt_tokens)
    request = Request(
        id=request_id,
        tokens=message.prompt_tokens[:] + message.output_tokens[:],
        prompt_length=prompt_length,
        max_length=prompt_length + message.max_tokens,
        sampling=_read_sampling(message.sampling),
        cache_salt=message.cache_salt,
        priority=message.priority,
        moved=bool(message.output_tokens or message.crashes),
    )
    if request.sampling.prompt_logprobs is not None:
        request.scored = max(message.scored_tokens, 1)  # nothing predicts the first token, so it has no logprobs
    for name, is_valid in _checks(request, worker).items():
        if not is_valid:
            raise MalformedError(f"request {message.id} has invalid {name}")
    return request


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


def _checks(request: Request, worker: WorkerInfo) -> dict[str, bool]:
    """Whether each field is valid, by its name."""
    sampling = request.sampling
    vocab = worker.vocab_size
    biases = sampling.logit_bias
    stops = sampling.stop_tokens
    thinking = sampling.thinking
    marks = [thinking.open_tokens, thinking.close_tokens] if thinking else []
    return {
        "tokens": request.prompt_length > 0 and max(request.tokens) < vocab,
        "max_tokens": len(request.tokens) < request.max_length <= worker.capacity.max_model_len,
        "min_tokens": request.prompt_length + sampling.min_tokens <= request.max_length,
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
    for index, logprobs in outputs.logprobs.items():
        message.logprobs[index].MergeFrom(write_logprobs(logprobs))
    for request_id, cached_tokens in outputs.begun.items():
        if cached_tokens:
            message.cached_tokens[request_id] = cached_tokens
    for request_id, reason in outputs.finished.items():
        message.finished[request_id] = _FINISH_REASONS[reason]
    return message
