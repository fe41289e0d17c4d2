"""The formats that `--tool-call-parser` can name, for a template that does not show its own."""

from dataclasses import replace

from octavo_api.text.tool_formats.arguments import TaggedArguments
from octavo_api.text.tool_formats.base import ToolFormat
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.harmony import Harmony
from octavo_api.text.tool_formats.pythonic import PythonicArguments

_NAME = '{"name": "'
_ARGUMENTS = '", "arguments": '


def _json_list(trigger: str) -> FramedFormat:
    return FramedFormat(opening=f"{trigger}[{_NAME}", after_name=_ARGUMENTS, between=f"}}, {_NAME}", closing="}]")


# For calls that are forced on a model with no format of its own.
JSON_LIST = _json_list(trigger="")
HERMES = FramedFormat(
    opening=f"<tool_call>{_NAME}",
    after_name=_ARGUMENTS,
    between=f"}}</tool_call>\n<tool_call>{_NAME}",
    closing="}</tool_call>",
)
_GRANITE = replace(_json_list("<|tool_call|>"), other_trigger="<tool_call>")
_MISTRAL = FramedFormat(
    opening="[TOOL_CALLS]", after_name="[ARGS]", between="[TOOL_CALLS]", closing="", before_id="[CALL_ID]"
)
_LLAMA = FramedFormat(
    opening=_NAME,
    after_name='", "parameters": ',
    between=f"}}; {_NAME}",
    closing="}",
    optional_trigger="<|python_tag|>",
)
_PYTHONIC = FramedFormat(opening="[", after_name="", between=", ", closing="]", arguments=PythonicArguments())
_LFM = replace(_PYTHONIC, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>")
_QWEN_XML = FramedFormat(
    opening="<tool_call>\n<function=",
    after_name=">",
    between="\n</function>\n</tool_call>\n<tool_call>\n<function=",
    closing="\n</function>\n</tool_call>",
    arguments=TaggedArguments(
        before_key="\n<parameter=", before_text=">\n", before_other=">\n", after_value="\n</parameter>"
    ),
)

BY_NAME: dict[str, ToolFormat] = {
    "granite": _GRANITE,
    "hermes": HERMES,
    "lfm2": _LFM,
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "llama4_pythonic": _PYTHONIC,
    "mistral": _MISTRAL,
    "openai": Harmony(),
    "pythonic": _PYTHONIC,
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
}
# A template that only describes its format has one of these in its source.
BY_SIGN = {
    "[TOOL_CALLS]": _MISTRAL,
    "<|tool_call|>": _GRANITE,
    "<|tool_list_start|>": _LFM,
    "<function=": _QWEN_XML,
    "<tool_call>": HERMES,
    "<|python_tag|>": _LLAMA,
    '"parameters": ': _LLAMA,
    "List of tools: [": _LFM,
}
