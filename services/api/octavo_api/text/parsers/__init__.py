"""From a model's output to a message: its reasoning, its content and its tool calls."""

from octavo_api.text.parsers import hermes, llama3_json, mistral
from octavo_api.text.parsers.calls import ToolFormat

# By the name that --tool-call-parser takes. The first whose sign is in the chat template is the default.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "mistral": mistral.FORMAT,
    "hermes": hermes.FORMAT,
    "llama3_json": llama3_json.FORMAT,
}
