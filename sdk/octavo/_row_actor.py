"""What one of Ray Data's actors does: it keeps an `LLM`, and adds columns to each Arrow table that it is given."""

import asyncio
import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec
import pyarrow as pa

from octavo import _arguments
from octavo._engine_args import EngineArgs
from octavo._llm import LLM
from octavo._local import submit
from octavo_api.errors import ModelError, PoisonedRequestError
from octavo_api.generation.conversation import Conversation
from octavo_api.generation.processor import Prompt, RouteOptions
from octavo_api.requests.sampling_params import RequestOutputKind, SamplingParams

Row = dict[str, Any]

_INPUTS = ("prompt", "prompt_token_ids", "messages")
# Where Ray's own stage for vLLM has one of these, it has the same name.
_OUTPUTS = pa.schema(
    {
        "generated_text": pa.large_string(),
        "generated_tokens": pa.list_(pa.int32()),
        "generated_logprobs": pa.list_(pa.float64()),
        "num_input_tokens": pa.int64(),
        "num_generated_tokens": pa.int64(),
        "finish_reason": pa.string(),
        "sampling_seed": pa.uint64(),
        "generation_error": pa.string(),
    }
)
_SEED_BYTES = 6  # so that a seed survives a float64, which pandas and JSON's readers may make of it


def check_fits_a_row(params: SamplingParams) -> None:
    if params.n > 1:
        raise ValueError("n: a row has one output, so repeat the row, with a column that tells the copies apart")
    if params.prompt_logprobs is not None:
        raise ValueError("prompt_logprobs: a row has no column for them")


def _as_written(value: Any) -> Any:
    """Undoes what a row's neighbours do to it in a table: their keys appear as None, and 1 may become 1.0."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_written(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_written, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**63 else value


def _seed_of(row: Row, salt: int | None) -> int:
    """An object with no JSON form counts only by its type, since its repr or pickle may differ among processes."""
    text = msgspec.json.encode([salt, row], order="sorted", enc_hook=lambda value: type(value).__name__)
    return int.from_bytes(hashlib.blake2b(text, digest_size=_SEED_BYTES).digest())


class RowActor(LLM):
    def __init__(self, engine_args: EngineArgs, sampling_params: SamplingParams | None) -> None:
        super().__init__(**vars(engine_args))
        self._params = sampling_params or self.get_default_sampling_params()
        self._no_bar = _arguments.progress_bar(False, total=0, title="")

    async def __call__(self, batch: pa.Table) -> pa.Table:
        if not set(_INPUTS) & set(batch.column_names):
            raise ValueError(f"the dataset needs one of the columns {', '.join(_INPUTS)}, and has {batch.column_names}")
        if taken := set(_OUTPUTS.names) & set(batch.column_names):
            raise ValueError(f"the dataset has a column {min(taken)}, which this stage adds: rename or drop it")
        rows = map(_as_written, batch.to_pylist())
        outputs = await asyncio.gather(*(asyncio.wrap_future(submit(self._outputs_or_error(row))) for row in rows))
        for field in _OUTPUTS:
            batch = batch.append_column(field, pa.array([each.get(field.name) for each in outputs], field.type))
        return batch

    async def _outputs_or_error(self, row: Row) -> Row:
        try:
            return await self._outputs(row)
        except (ValueError, ModelError, PoisonedRequestError) as error:
            return {"generation_error": str(error)}

    async def _outputs(self, row: Row) -> Row:
        own = row.get("sampling_params", {})
        if not isinstance(own, dict):
            raise ValueError(f"sampling_params: expected a dict, not {type(own).__name__}")
        params = _arguments.checked(self._params, **own | {"output_kind": RequestOutputKind.FINAL_ONLY})
        check_fits_a_row(params)
        seed = _seed_of(row, self._server.settings.seed) if params.seed is None or params.seed == -1 else params.seed
        (result,) = await self._run([await self._prompt(row)], [params.model_copy(update={"seed": seed})], self._no_bar)
        (output,) = result.outputs
        logprobs = None
        if output.logprobs is not None:
            logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
        return {
            "generated_text": output.text,
            "generated_tokens": output.token_ids,
            "generated_logprobs": logprobs,
            "num_input_tokens": len(result.prompt_token_ids),
            "num_generated_tokens": len(output.token_ids),
            "finish_reason": output.finish_reason,
            "sampling_seed": seed % 2**64,
        }

    async def _prompt(self, row: Row) -> tuple[Prompt, RouteOptions]:
        """Of several inputs, the one that is furthest from text wins, since the others are often its source."""
        if "prompt_token_ids" in row:
            return {"prompt_token_ids": row["prompt_token_ids"]}, RouteOptions()
        messages = row.get("messages", row.get("prompt"))  # TRL's datasets have chats as `prompt`
        if isinstance(messages, list):
            chat = Conversation.model_construct(messages=messages)  # the template checks them
            (rendered,) = await self._render(iter([chat]), self._llm.processor.chat_template, adapters=[None])
            return rendered
        if "messages" in row or not isinstance(row.get("prompt"), str):
            raise ValueError("the row needs a string as prompt, a list as messages, or prompt_token_ids")
        return row["prompt"], RouteOptions()
