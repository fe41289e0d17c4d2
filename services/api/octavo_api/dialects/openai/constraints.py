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
    given: dict[str, dict[str, Any]] = {}
    for kind in ("json", "regex", "choice", "grammar"):
        if (value := getattr(body, f"guided_{kind}")) is not None:
            given[f"guided_{kind}"] = {kind: value, "whitespace_pattern": body.guided_whitespace_pattern}
    if (form := body.response_format) and form.type == "json_schema":
        if form.json_schema is None:
            raise InvalidRequestError("response_format", "the type json_schema needs a json_schema")
        given["response_format"] = {"json": form.json_schema.definition or {"type": "object"}}
    elif form and form.type == "json_object" and not (given or body.structured_outputs):  # else it says nothing new
        given["response_format"] = {"json_object": True}
    asked = {field: StructuredOutputsParams.model_validate(fields) for field, fields in given.items()}
    return asked | ({"structured_outputs": body.structured_outputs} if body.structured_outputs else {})


async def output_grammar(body: GenerationBody) -> Grammar | None:
    asked = _asked_for(body)
    if len(asked) > 1:
        raise InvalidRequestError(max(asked), f"it cannot be given together with {min(asked)}")
    for field, params in asked.items():
        return await off_loop("grammars", grammars.for_output, params, field)
    return None


async def call_grammar(body: ChatBody) -> Grammar | None:
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name][:1]
        if not functions:
            raise InvalidRequestError("tool_choice", f"{choice.function.name!r} is not among the tools")
    elif choice != "required":
        return None
    elif not functions:
        raise InvalidRequestError("tool_choice", "it is required, and there are no tools")
    if asked := _asked_for(body).keys() - {
        "response_format"
    }:  # which, as with OpenAI, is for answers and not for calls
        raise InvalidRequestError(min(asked), "it cannot be given with a tool_choice that forces a call")
    grammar = await off_loop(
        "grammars", grammars.for_calls, functions, body.parallel_tool_calls and choice == "required"
    )
    try:
        await grammar.check()
    except InvalidRequestError:
        for function in functions:  # to name the one at fault
            await replace(grammars.for_calls([function], False), subject=f"in {function.name}, ").check()
        raise
    return grammar
