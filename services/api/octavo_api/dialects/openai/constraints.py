"""Which grammar, if any, a request's fields ask for."""

from dataclasses import replace
from typing import Any

from octavo_api.dialects.openai.schemas import ChatBody, GenerationBody
from octavo_api.errors import InvalidRequestError
from octavo_api.generation.sampling_params import StructuredOutputsParams
from octavo_api.text import grammars
from octavo_api.text.grammars import Grammar
from octavo_api.text.tools import NamedTool
from octavo_api.threads import off_loop


def _asked_for(body: GenerationBody) -> dict[str, StructuredOutputsParams]:
    """Every constraint on the output that the body has, by the name of its field."""
    given: dict[str, dict[str, Any]] = {}
    for kind in ("json", "regex", "choice", "grammar"):
        value = getattr(body, f"guided_{kind}")
        if value is not None:
            given[f"guided_{kind}"] = {kind: value, "whitespace_pattern": body.guided_whitespace_pattern}
    response_format = body.response_format
    if response_format and response_format.type == "json_schema":
        if response_format.json_schema is None:
            raise InvalidRequestError("response_format", "the type json_schema needs a json_schema")
        given["response_format"] = {"json": response_format.json_schema.definition or {"type": "object"}}
    elif response_format and response_format.type == "json_object":
        is_redundant = bool(given or body.structured_outputs)  # beside another constraint it says nothing new
        if not is_redundant:
            given["response_format"] = {"json_object": True}
    asked = {field: StructuredOutputsParams.model_validate(fields) for field, fields in given.items()}
    if body.structured_outputs:
        asked["structured_outputs"] = body.structured_outputs
    return asked


async def output_grammar(body: GenerationBody) -> Grammar | None:
    """The grammar of the answer, if the body constrains it."""
    asked = _asked_for(body)
    if not asked:
        return None
    if len(asked) > 1:
        raise InvalidRequestError(max(asked), f"it cannot be given together with {min(asked)}")
    field, params = asked.popitem()
    return await off_loop("grammars", grammars.for_output, params, field)


async def call_grammar(body: ChatBody) -> Grammar | None:
    """The grammar of the calls, if `tool_choice` forces one."""
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools]
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name][:1]
        if not functions:
            raise InvalidRequestError("tool_choice", f"{choice.function.name!r} is not among the tools")
    elif choice != "required":
        return None
    elif not functions:
        raise InvalidRequestError("tool_choice", "it is required, and there are no tools")
    conflicts = _asked_for(body).keys() - {"response_format"}  # which, as with OpenAI, is for answers and not calls
    if conflicts:
        raise InvalidRequestError(min(conflicts), "it cannot be given with a tool_choice that forces a call")
    parallel = body.parallel_tool_calls and choice == "required"
    grammar = await off_loop("grammars", grammars.for_calls, functions, parallel)
    try:
        await grammar.check()
    except InvalidRequestError:
        for function in functions:  # to name the one at fault
            alone = grammars.for_calls([function], parallel=False)
            await replace(alone, subject=f"in {function.name}, ").check()
        raise
    return grammar
