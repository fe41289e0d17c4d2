"""Request bodies, and the replies as `/openapi.json` describes them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import TokenIds, without_nulls
from octavo_api.generation.pooling import PoolingFields
from octavo_api.generation.sizes import MAX_SEQUENCES
from octavo_api.http.routes import ReplySchema
from octavo_runtime.pooling import Pooling

# vLLM's fields that would change the result.
_LACKING = ("activation", "softmax", "chat_template", "chat_template_kwargs", "instruction", "messages")

_SOME = Field(min_length=1, max_length=MAX_SEQUENCES, fail_fast=True)


def _listed(given: Any) -> Any:
    """One text, or one list of token ids, as a list of one."""
    is_one = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
    return [given] if is_one else given


_Texts = Annotated[list[str], _SOME]
_Inputs = Annotated[list[str | TokenIds], _SOME]
Texts = Annotated[_Texts, BeforeValidator(_listed, json_schema_input_type=str | _Texts)]
Inputs = Annotated[_Inputs, BeforeValidator(_listed, json_schema_input_type=str | TokenIds | _Inputs)]


class Document(BaseModel):
    text: str


def _text_of(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


class RetrievalBody(PoolingFields):
    """A null is an absent field, and a field that we have never heard of is ignored."""

    model: str | None = None
    request_id: str | None = Field(None, max_length=256)
    # vLLM's switches, which may only ask for what the model does anyway
    normalize: bool | None = None
    use_activation: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        given = without_nulls(fields)
        for name in _LACKING:
            if name in given:
                raise InvalidRequestError(name, "Octavo does not support this")
        return given

    def check_switches(self, pooling: Pooling) -> None:
        fixed = {
            "normalize": pooling.normalizes,
            "use_activation": pooling.has_sigmoid if pooling.scores else pooling.normalizes,
        }
        for name, value in fixed.items():
            if getattr(self, name) not in (None, value):
                raise InvalidRequestError(name, f"it can only be {str(value).lower()} for this model")


class EmbeddingBody(RetrievalBody):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


class PairsBody(RetrievalBody):
    # Each text is cut to its own limit first. 0 is none.
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)

    @property
    def max_tokens(self) -> tuple[int, int]:
        return self.max_tokens_per_query, self.max_tokens_per_doc


class ScoreBody(PairsBody):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class RerankBody(PairsBody):
    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_text_of, json_schema_input_type=str | Document)]], _SOME]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    rank_fields: list[Literal["text"]] = Field([], fail_fast=True)  # Cohere's; a document's other keys are not read


class CohereRerankBody(RerankBody):
    """Cohere's second version truncates what is too long."""

    truncate_prompt_tokens: int | None = Field(-1, ge=-1)
    max_tokens_per_doc: int = Field(4096, ge=0)


class PoolingUsage(ReplySchema):
    prompt_tokens: int
    total_tokens: int


class _Envelope(ReplySchema):
    id: str
    model: str
    system_fingerprint: str | None
    usage: PoolingUsage


class _Listing(_Envelope):
    object: Literal["list"]
    created: int


class Embedding(ReplySchema):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class Embeddings(_Listing):
    data: list[Embedding]


class Score(ReplySchema):
    index: int
    object: Literal["score"]
    score: float


class Scores(_Listing):
    data: list[Score]


class Ranked(ReplySchema):
    index: int
    relevance_score: float
    document: Document | None


class Ranking(_Envelope):
    results: list[Ranked]
