"""vLLM's route for token ids in and token ids out. Its reply is a completion's, with other fields."""

from itertools import islice
from typing import Annotated, Literal

from pydantic import Field, field_validator

from octavo_api.dialects.openai.reader import GenerationBody, StreamOptions
from octavo_api.dialects.openai.writer import ChoicesWriter
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.call import Call
from octavo_api.generation.conversation import CacheSalt, ReplyOptions, RequestFields, TokenIds
from octavo_api.generation.run import Delta, Run
from octavo_api.generation.sizes import Tally, cut_to_fit_reply
from octavo_api.http.routes import Json, Reply
from octavo_api.loop_budget import yield_if_busy
from octavo_api.requests.outputs import Logprob
from octavo_api.requests.sampling_params import SamplingFields


class SamplingBody(RequestFields, SamplingFields):
    max_tokens: int | None = Field(None, ge=0, lt=2**32)
    logprobs: int | None = Field(None, ge=-1, lt=2**32)
    detokenize: bool = True


class GenerateBody(RequestFields):
    token_ids: Annotated[TokenIds, Field(min_length=1)]
    sampling_params: SamplingBody
    output_mode: Literal["tokens", "text"] = "tokens"
    return_token_ids: bool = False  # the prompt's
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = Field(None, max_length=256)
    cache_salt: CacheSalt = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    reasoning_ended: bool = True
    # vLLM's two ways to give images, which are refused
    features: object = None
    content_parts: object = None

    @field_validator("sampling_params", mode="before")
    @classmethod
    def _an_object(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("it must be a JSON object")
        return value

    def flattened(self) -> GenerationBody:
        """Every parameter counts as given, since vLLM takes none from the model's generation_config.json here."""
        sampling = self.sampling_params
        if self.features or self.content_parts:
            field = "features" if self.features else "content_parts"
            raise InvalidRequestError(field, "Octavo takes images only in a chat")
        if sampling.structured_outputs and not self.reasoning_ended:
            raise InvalidRequestError("reasoning_ended", "on this route a grammar applies from the first token")
        if self.output_mode == "text" and not sampling.detokenize:
            raise InvalidRequestError("output_mode", "text needs sampling_params.detokenize to be true")
        fields = dict(sampling) | dict(self)
        fields["priority"] = self.priority or sampling.priority
        return GenerationBody.model_construct(**fields)


async def generate(body: GenerateBody, call: Call) -> Reply:
    fields = body.flattened()
    async with call.admitted_to_generate(fields) as limits:
        params = call.sampling_params(fields, max_tokens=fields.max_tokens, logprobs=body.sampling_params.logprobs)
        await yield_if_busy(size=len(body.token_ids))
        prompt = {"prompt_token_ids": body.token_ids, "cache_salt": body.cache_salt}
        request = await call.llm.prepare(prompt, params, call.route_options(field="token_ids"))
        cut_to_fit_reply(request)
        reply = ReplyOptions(has_prompt=body.return_token_ids)
        Tally(call.claim, reply, prompt_field="token_ids", prompt_copies=params.n if body.stream else 1).add(request)
        await yield_if_busy(size=params.n)  # for making the choices, while it still has its place
    run = Run(call, [request], limits, id_prefix="generate-tokens-", operation="text_completion")
    return await TokensWriter(run, fields, body.output_mode).reply()


class TokensWriter(ChoicesWriter):
    prompt_in_choice = False

    def __init__(self, run: Run, body: GenerationBody, output_mode: str) -> None:
        super().__init__(run, body, kind="generate")
        self._envelope |= {"request_id": run.id, "output_mode": output_mode}
        self._has_text = output_mode == "text"
        self._num_top = max(run.requests[0].message.sampling.logprobs, 1)

    def content(self, delta: Delta) -> Json:
        output = delta.output
        logprobs = None if output.logprobs is None else {"content": map(self._with_likeliest, output.logprobs)}
        content = {"token_ids": output.token_ids, "logprobs": logprobs}
        return content | {"text": output.text} if self._has_text else content

    def _with_likeliest(self, entry: dict[int, Logprob]) -> Json:
        """As in vLLM, the sampled token is the first of the likeliest, whatever its rank."""
        listed = [self._scored(token, logprob) for token, logprob in islice(entry.items(), self._num_top)]
        return listed[0] | {"top_logprobs": listed}

    def _scored(self, token: int, logprob: Logprob) -> Json:
        if self._has_text:
            return self._token(token, logprob)
        return {"token_id": token, "logprob": logprob.logprob, "rank": logprob.rank}
