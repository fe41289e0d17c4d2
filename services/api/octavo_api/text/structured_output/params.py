from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_ALTERNATIVES = 1 << 17  # of a `choice`

Alternatives = Annotated[list[str], Field(min_length=1, max_length=MAX_ALTERNATIVES, fail_fast=True)]


class StructuredOutputsParams(BaseModel):
    """What the output must match. Give exactly one of `json`, `regex`, `choice`, `grammar` and `json_object`."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Alternatives | None = None
    grammar: str | None = None
    json_object: bool | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None  # white space is limited anyway
    disable_additional_properties: bool | None = None  # objects are closed anyway
    disable_fallback: bool | None = None  # there is only one back end

    @model_validator(mode="before")
    @classmethod
    def _unset_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and value is not False}

    @field_validator("json_schema", mode="before")
    @classmethod
    def _from_model_class(cls, schema: object) -> object:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            return schema.model_json_schema()
        return schema

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        kinds = self.json_schema, self.regex, self.choice, self.grammar, self.json_object or None
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError("give exactly one of json, regex, choice, grammar and json_object")
        return self
