"""Our own templates, and the value of --chat-template: Jinja, or JSON that holds it, given as it is or in a file."""

import json
import os
import re
from pathlib import Path
from typing import Any

from octavo_runtime.errors import StartupError
from octavo_runtime.text_files import read_text

Templates = str | dict[str, str]  # one, or several by name

_WRAPPED = re.compile(r"""["']chat_template["']\s*:""")
_FOLDER = Path(__file__).with_name("builtin")
# By model type, for the models that come with code in place of a template.
BUILTIN = {path.stem: path.read_text("utf-8") for path in _FOLDER.glob("*.jinja")}
# By a sign in a template's source.
_PRELUDES = {"tools_ts_str": "kimi_k25", "'<|tool|>' + message['tools']": "phi4_mini"}


def with_preludes(template: str) -> str:
    """A prelude is Jinja that does for a template what its makers leave to their own code or to the caller."""
    preludes = (_FOLDER / f"preludes/{name}.jinja" for sign, name in _PRELUDES.items() if sign in template)
    return "".join(path.read_text("utf-8") for path in preludes) + template


def given_templates(source: str) -> Templates:
    if source in BUILTIN:
        return BUILTIN[source]
    path = os.path.expanduser(source)
    is_file = os.path.isfile(path)
    flag = f"--chat-template {source!r}" if is_file or "{" not in source else "--chat-template"
    templates = _unwrapped(read_text(path, flag) if is_file else source, flag)
    if "{" not in (templates["default"] if isinstance(templates, dict) else templates):
        raise StartupError(f"{flag} is neither a Jinja template nor a file that holds one")
    return templates


def _unwrapped(text: str, flag: str) -> Templates:
    try:
        content = json.loads(text, strict=False)  # people paste a template between the quotes with its line ends
    except json.JSONDecodeError as error:
        if _WRAPPED.search(text):
            raise StartupError(f"{flag} is broken JSON: line {error.lineno}: {error.msg}") from None
        return text
    templates = _by_name(content.get("chat_template") if isinstance(content, dict) else content)
    if isinstance(templates, str):
        return templates
    if isinstance(templates, dict) and "default" in templates and all(isinstance(t, str) for t in templates.values()):
        return templates
    raise StartupError(f'{flag} is JSON, but its "chat_template" is not a template, nor several with a "default"')


def _by_name(templates: Any) -> Any:
    """tokenizer_config.json has several templates as a list."""
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        return {str(entry.get("name")): entry.get("template") for entry in templates}
    return templates
