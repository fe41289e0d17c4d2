"""The fields of OpenAI and vLLM that Octavo does not act on. Any other of theirs is declared where it is honoured."""

from collections.abc import Mapping
from typing import Any

from octavo_api.errors import InvalidRequestError

_ANY = None

# The values that are let through, since they change no output. Any other is refused.
FOREIGN_FIELDS: dict[str, tuple[Any, ...] | None] = {
    # Labels and hints for a hosted service
    "metadata": _ANY,
    "prediction": _ANY,
    "prompt_cache_key": _ANY,
    "prompt_cache_options": _ANY,
    "prompt_cache_retention": _ANY,
    "safety_identifier": _ANY,
    "service_tier": _ANY,
    "session_id": _ANY,
    "store": _ANY,
    "user": _ANY,
    # How vLLM goes about the same output
    "ec_transfer_params": _ANY,
    "flat_logprobs": _ANY,
    "guided_decoding_backend": _ANY,
    "kv_transfer_params": _ANY,
    "output_text_buffer_length": _ANY,
    "skip_clone": _ANY,
    "skip_reading_prefix_cache": _ANY,
    "stream_interval": _ANY,
    # Options of what is itself refused or absent: beam search, video, and vLLM's other routes and replies
    "early_stopping": _ANY,
    "length_penalty": _ANY,
    "media_io_kwargs": _ANY,
    "mm_payload": _ANY,
    "return_mm_kwargs": _ANY,
    "return_token_offsets": _ANY,
    # What Octavo lacks
    "audio": (),
    "best_of": (),  # but see `screened`
    "chat_template": (),
    "documents": ([],),
    "extra_args": ({},),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prompt_embeds": (),
    "prompt_logprob_start": (0,),
    "prompt_logprob_token_ids": (),
    "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    "return_prompt_text": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "suffix": ("",),
    "trace_decode_token_ids": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}


def screened(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields without the foreign ones, none of which may ask for a different output."""
    for name in sorted(fields.keys() & FOREIGN_FIELDS.keys()):
        value = fields[name]
        neutral = FOREIGN_FIELDS[name]
        if value is None or neutral is None or value in neutral:
            continue
        if name != "best_of":
            raise InvalidRequestError(name, "Octavo does not support this")
        if value != (fields.get("n") or 1):
            raise InvalidRequestError(name, "Octavo supports it only when it equals n")
    return {name: value for name, value in fields.items() if name not in FOREIGN_FIELDS}
