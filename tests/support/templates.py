"""Small chat templates of our own, one for each way in which published ones write calls and thoughts."""

# ruff: noqa: E501 (a template reads best on one line)

import os
import re
from pathlib import Path

from tokenizers import AddedToken

from octavo_api.settings import TextSettings
from octavo_api.text.templates.chat import ChatTemplate
from octavo_api.text.templates.files import with_preludes
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_runtime.model_files import ModelFiles
from tests.support.tiny_models import sentencepiece_tokenizer

_EACH = "{% for key, value in call.function.arguments.items() %}"
_BARE = "{{ value if value is string else value|tojson }}"
_NAME = "{{ call.function.name }}"
_JSON = "{{ call.function.arguments|tojson }}"
_GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>"
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v|dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
)
_ELEMENTS = (
    "{% macro show(v) %}{% if v is mapping %}{% for k, x in v.items() %}]<]m[>[<{{ k }}>{{ show(x) }}]<]m[>[</{{ k }}>{% endfor %}"
    "{% elif v is iterable and v is not string %}{% for x in v %}]<]m[>[<item>{{ show(x) }}]<]m[>[</item>{% endfor %}"
    "{% else %}{{ v }}{% endif %}{% endmacro %}"
)
_TYPE = (
    "{{ 'string' if value is string else 'number' if value is number else 'object' if value is mapping else 'array' }}"
)


def _sections(thought, text, call):
    return (
        "{{ tools|tojson if tools }}{% for m in messages %}"
        "{% if m.reasoning_content %}<|model|>" + thought + "{{ m.reasoning_content }}<|e|>{% endif %}"
        "{% if m.content or not m.tool_calls %}{{ '<|model|>' if m.role == 'assistant' else '<|turn|>' ~ m.role }}" + text + "{{ m.content }}{{ '<|e|>' if m.tool_calls }}{% endif %}"
        "{% for call in m.tool_calls or [] %}<|model|>" + call + "{{ '<|e|>' if not loop.last }}{% endfor %}</s>{% endfor %}"
        "{{ '<|model|>' if add_generation_prompt }}"
    )  # fmt: skip


def _template(call, before="", between="", after="", think=("<think>", "</think>"), prelude=""):
    return (
        prelude + "{{ tools|tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}{{ '\n' }}"
        "{% if m.reasoning_content %}" + think[0] + "{{ m.reasoning_content }}" + think[1] + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for call in m.tool_calls %}" + call
        + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + after + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\n' }}{% endif %}"
    )  # fmt: skip


TEMPLATES = {
    "objects": _template('<use>{"name": "' + _NAME + '", "arguments": ' + _JSON + "}</use>"),
    "objects in a list, with other keys": _template(
        '{"n": "{{ loop.index0 }}", "verb": "' + _NAME + '", "with": ' + _JSON + "}", "<|do|>[", ", ", "]<|done|>"
    ),
    "the name as a key": _template('{"' + _NAME + '": ' + _JSON + "}", "<|do|>[", ", ", "]<|done|>"),
    "bare objects": _template('{"name": "' + _NAME + '", "parameters": ' + _JSON + "}", between="; "),
    "name, id and JSON": _template("[USE]" + _NAME + "[ID]{{ call.id }}[WITH]" + _JSON, think=("[HM]", "[/HM]")),
    "the name in the id": _template("<|a|>{{ call.id }}<|b|>" + _JSON + "<|c|>", "<|do|>", after="<|done|>"),
    "arguments as text": _template("<|a|>" + _NAME + "<|b|>{{ '' + call.function.arguments }}<|c|>"),
    "tags": _template("<use>\n<f=" + _NAME + ">\n" + _EACH + "<p={{ key }}>\n" + _BARE + "\n</p>\n{% endfor %}</f>\n</use>\n"),
    "tags with types": _template(
        '<f name="' + _NAME + '">' + _EACH + '<p name="{{ key }}" text="{{ value is string }}">' + _BARE + "</p>{% endfor %}</f>",
        before="<|do|>",
        after="<|done|>",
    ),
    "keys and values": _template("<|a|>" + _NAME + _EACH + "<|k|>{{ key }}<|v|>" + _BARE + "<|e|>{% endfor %}<|c|>"),
    "pythonic": _template(
        _NAME + "(" + _EACH + "{{ key }}={{ value|tojson }}{{ ', ' if not loop.last }}{% endfor %})", "[", ", ", "]"
    ),
    "gemma": _template(
        "<|a|>call:" + _NAME + "{{ show(call.function.arguments) }}<|c|>", think=("<|b|>hm ", "<|e|>"), prelude=_GEMMA_VALUE
    ),
    "elements": _template(
        ']<]m[>[<f name="' + _NAME + '">{{ show(call.function.arguments) }}]<]m[>[</f>', "]<]m[>[<do>", after="]<]m[>[</do>", prelude=_ELEMENTS
    ),
    "sections for recipients": _sections(
        " to=me<|b|>", " to=you<|b|>", " to=" + _NAME + '<|b|><f name="' + _NAME + '">' + _EACH + '<p name="{{ key }}">' + _BARE + "</p>{% endfor %}</f>"
    ),
    "sections that begin with a name": _sections("<|hm|>", "<|say|>", _NAME + '<|do|>{"name": "' + _NAME + '", "args": ' + _JSON + "}"),
    "sections with ids": _sections("<|hm|>", "<|say|>", "<|do|>{{ call.id }}<|a|>" + _NAME + "<|b|>" + _JSON + "<|c|>"),
    "sections in tags of three tokens": _template(
        '<|open|>f name="' + _NAME + '" n="{{ loop.index }}"<|sep|>' + _EACH + '<|open|>p key="{{ key }}" type="' + _TYPE + '"<|sep|>'
        + _BARE + "<|close|>p<|sep|>{% endfor %}<|close|>f<|sep|>",
        before="<|open|>do<|sep|>",
        after="<|close|>do<|sep|>",
        think=("<|open|>hm<|sep|>", "<|close|>hm<|sep|>"),
    ).replace("{{ m.content }}", "<|open|>say<|sep|>{{ m.content }}<|close|>say<|sep|>"),
    "a token within each tag": _template(
        '<|x|f name="' + _NAME + '">' + _EACH + '<|x|p name="{{ key }}">' + _BARE + "</|x|p>{% endfor %}</|x|f>", "<|x|do>", after="</|x|do>"
    ).replace("|x|", "\uff5cX\uff5c"),
    "harmony": (
        "{{ tools|tojson if tools }}{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% for call in (m.tool_calls or [])[:1] %}<|start|>assistant<|channel|>commentary to=functions." + _NAME
        + " <|constrain|>json<|message|>" + _JSON + "</s>{% else %}"
        "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}</s>{% endfor %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
}  # fmt: skip

# Each drops or refuses some conversations, as a published one does.
STRICT_TEMPLATES = {
    "first call only": (
        "{{ tools|tojson if tools }}{% set last = namespace(name=none) %}{% for m in messages %}{% if m.tool_calls %}"
        "{{ raise_exception('a thought or a text') if m.content and (m.thinking or m.reasoning_content) }}"
        "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
        "{% set call = m.tool_calls[0] %}{% set last.name = call.function.name %}"
        "<|start|>assistant to=functions." + _NAME + "<|channel|>commentary json<|message|>" + _JSON + "<|call|>"
        "{% elif m.role == 'tool' %}{{ raise_exception('no call') if not last.name }}"
        "<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>"
        "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    ),
    "alternating": (
        "{% set turns = namespace(n=0) %}{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{{ raise_exception('roles must alternate') if (m.role == 'user') != (turns.n is even) }}"
        "{{ raise_exception('it is empty') if not m.content }}{% set turns.n = turns.n + 1 %}{% endfor %}"
    ) + TEMPLATES["name, id and JSON"],
    "tools in the first message": "{% if tools %}<|turn|>user {{ messages[0].content }}</s>{% set messages = messages[1:] %}{% endif %}" + TEMPLATES["objects"],
    "a user's query": "{{ raise_exception('no query') if 'user' not in messages|map(attribute='role') }}" + TEMPLATES["tags"],
    "recursive types": (
        "{% macro name(s) %}{% if s.type in ('string', 'integer') %}{{ s.type }}{% elif s.type is iterable %}"
        "{% for each in s.type %}{{ name({'type': each}) }},{% endfor %}{% else %}any{% endif %}{% endmacro %}"
        "{% for tool in tools or [] %}{% for s in tool.function.parameters.properties.values() %}({{ name(s) }}){% endfor %}{% endfor %}"
    ) + TEMPLATES["objects"],
    "a list of its own": "{% set ids = [] %}" + _template(
        "{% set _ = ids.append(call.function.name) %}<|a|>" + _NAME + "<|b|>" + _JSON + "<|c|>"
    ).replace("{{ m.content }}", "{{ ids.pop(0) ~ ' ' if m.role == 'tool' }}{{ m.content }}"),
    "a loop over no tools": "{% for tool in tools %}{% endfor %}" + TEMPLATES["objects"],
    "mapped tools": TEMPLATES["objects"].replace("tools|tojson", "tools|map(attribute='function')|tojson"),
    "functions and a date": TEMPLATES["objects"].replace("{{ tools|tojson if tools }}", "{{ 'a' + functions + datetime }}"),
    "a text or calls": _template("<|a|>" + _NAME + "<|b|>" + _JSON + "<|c|>").replace("m.tool_calls %}", "m.tool_calls and not m.content %}", 1),
    "results within the turn": (
        "{{ tools|tojson if tools }}{% for m in messages %}{% if m.role != 'tool' %}"
        "{{ '<|turn|>' ~ m.role ~ ':' if m.role != 'assistant' or loop.first or loop.previtem.role not in ('assistant', 'tool') }}"
        "{% for call in m.tool_calls or [] %}<|a|>" + _NAME + "<|b|>" + _JSON + "<|c|>{% endfor %}"
        "{% set at = loop.index %}{% for call in m.tool_calls or [] if messages[at:] %}<|result|>{{ messages[at + loop.index0].content }}{% endfor %}"
        "{{ m.content ~ '</s>' if m.content or not m.tool_calls }}{% endif %}{% endfor %}"
        "{{ '<|turn|>assistant:' if add_generation_prompt and messages[-1].role != 'tool' }}"
    ),
    "its own ids": _template("<|a|>functions." + _NAME + ":{{ loop.index0 }}<|b|>" + _JSON + "<|c|>", "<|do|>", after="<|done|>").replace(
        "{{ m.content }}", "{{ m.tool_call_id ~ ' ' if m.role == 'tool' }}{{ m.content }}"
    ),
}  # fmt: skip


def save_tokenizer(folder, template, tags_are_tokens=True):
    """Tags with bars, or in capitals, are special tokens, and the thought's are added ones. The rest are text."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizer.backend_tokenizer.normalizer[1]  # no space after each tag
    if tags_are_tokens:
        special = re.findall(
            r"\uff5c(?:X|DSML)\uff5c|<(?!.(?:X|DSML)\uff5c)[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{2,}\]|\]<\]\w+\[>\[",
            with_preludes(template),
        )
        tokenizer.add_tokens([AddedToken(tag, special=True, normalized=False) for tag in sorted(set(special))], True)
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def templates_to_try(own):
    """With OCTAVO_TEST_TEMPLATES set to a folder, its `*.jinja` files take the place of our own."""
    folder = os.environ.get("OCTAVO_TEST_TEMPLATES")
    return {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))} if folder else own


def load_template(folder, source):
    """With a tokenizer that has its tags."""
    save_tokenizer(folder, source)
    tokenizer = Tokenizer(ModelFiles.open(str(folder)))
    return tokenizer, ChatTemplate(tokenizer, TextSettings(model="m"))
