"""Which grammar, if any, a request's fields ask for."""

from typing import Any

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.conversation import Conversation, GenerationFields, ResponseFormat
from octavo_api.requests.sampling_params import StructuredOutputsParams
from octavo_api.text.structured_output import grammar_check, grammars, json_schemas
from octavo_api.text.structured_output.grammars import Grammar, OutputSyntax
from octavo_api.text.tools import NamedTool, TextFunction
from octavo_api.threads import off_loop


def _schema_in(response_format: ResponseFormat) -> dict[str, Any] | None:
    """Wherever the client put it. What may have been meant as one is never passed over."""
    wrapper = response_format.json_schema
    if wrapper and wrapper.definition is not None:
        return wrapper.definition
    if response_format.definition is not None:
        return response_format.definition
    unwrapped = (wrapper.model_extra if wrapper else None) or {}
    if unwrapped.keys() & json_schemas.KEYWORDS:
        return unwrapped
    others = (response_format.model_extra or {}) | unwrapped
    if any(isinstance(value, dict) or name in json_schemas.KEYWORDS for name, value in others.items()):
        raise InvalidRequestError("response_format", "a schema belongs in json_schema.schema")
    return {} if wrapper else None


def _is_loose(response_format: ResponseFormat) -> bool:
    """Only `strict: false` in so many words gives up the promise that the output validates."""
    wrapper = response_format.json_schema
    strict = wrapper.strict if wrapper and wrapper.strict is not None else response_format.strict
    return strict is False


def _asked_for(fields: GenerationFields) -> dict[str, StructuredOutputsParams]:
    """Every constraint on the output that the request has, by the name of its field."""
    given: dict[str, dict[str, Any]] = {}
    for kind in ("json", "regex", "choice", "grammar"):
        value = getattr(fields, f"guided_{kind}")
        if value is not None:
            given[f"guided_{kind}"] = {kind: value}
    response_format = fields.response_format
    if response_format and response_format.type != "text":
        schema = _schema_in(response_format)
        if schema is not None:
            given["response_format"] = {"json": schema or {"type": "object"}}
        elif response_format.type == "json_schema":
            raise InvalidRequestError("response_format", "the type json_schema needs a json_schema")
        elif not given and not fields.structured_outputs:  # beside another constraint it says nothing new
            given["response_format"] = {"json_object": True}
    spacing = {"whitespace_pattern": fields.guided_whitespace_pattern}
    asked = {field: StructuredOutputsParams.model_validate(each | spacing) for field, each in given.items()}
    if fields.structured_outputs:
        asked["structured_outputs"] = fields.structured_outputs
    return asked


async def output_grammar(fields: GenerationFields) -> Grammar | None:
    """The grammar of the answer, if the request constrains it."""
    asked = _asked_for(fields)
    if not asked:
        return None
    if len(asked) > 1:
        raise InvalidRequestError(max(asked), f"it cannot be given together with {min(asked)}")
    field, params = asked.popitem()
    is_loose = field == "response_format" and fields.response_format is not None and _is_loose(fields.response_format)
    return await off_loop("grammars", grammars.for_output, params, field, is_loose)


def may_call(chat: Conversation) -> bool:
    """OpenAI's `response_format` is for answers and not calls. Any other constraint is for the whole output."""
    conflicts = _asked_for(chat).keys() - {"response_format"}
    if conflicts and chat.is_call_forced:
        raise InvalidRequestError(min(conflicts), "it cannot be given with a tool_choice that forces a call")
    return chat.is_call_forced or (bool(chat.tools) and chat.tool_choice == "auto" and not conflicts)


async def call_grammar(chat: Conversation, output_syntax: OutputSyntax) -> Grammar | None:
    """For a request that may call tools. None if the model is free in all that it writes."""
    choice = chat.tool_choice
    functions = [tool.function for tool in chat.tools]
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name][:1]
        if not functions:
            raise InvalidRequestError("tool_choice", f"{choice.function.name!r} is not among the tools")
    elif not functions:
        raise InvalidRequestError("tool_choice", "it is required, and there are no tools")
    answer = await output_grammar(chat) if choice == "auto" else None
    if answer:
        await grammar_check.check(answer.lark, answer.field)
    elif choice == "auto" and not any(function.strict or isinstance(function, TextFunction) for function in functions):
        return None
    parallel = chat.parallel_tool_calls and not isinstance(choice, NamedTool)
    text = choice == "auto" and not answer
    grammar = await off_loop("grammars", grammars.for_calls, functions, output_syntax, parallel, text, answer)
    try:
        await grammar_check.check(grammar.lark, grammar.field)
    except InvalidRequestError:
        await off_loop("large grammars", grammars.check_each_call, functions, output_syntax)  # to name the one at fault
        raise
    return grammar
