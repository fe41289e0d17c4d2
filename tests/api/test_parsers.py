"""The tool and reasoning parsers."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_api.text.parsers import TOOL_FORMATS, calls
from octavo_api.text.parsers.message import Message, MessageParser, plain
from octavo_api.text.parsers.reasoning import Reasoning

STAGES = {name: form.parse for name, form in TOOL_FORMATS.items()} | {"enforced": calls.enforced, "plain": plain}
ARGUMENTS = r'{"a": [1, {"b": "}\"</tool_call>"}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
BOTH = [["f", ARGUMENTS], ["g", "{}"]]


def parse(stage, pieces, thinking="possible"):
    parser = MessageParser([Reasoning(thinking).parse, STAGES[stage]], Message({"f", "g"}, parallel_calls=True))
    reasoning, content, found = "", "", []
    for index, piece in enumerate(pieces):
        delta = parser.feed(piece, is_last=index == len(pieces) - 1)
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            found += [[call.name, ""]] if call.name else []
            found[call.index][1] += call.arguments
    return reasoning, content, found


@pytest.mark.parametrize(
    ("stage", "text", "expected"),
    [
        (
            "hermes",
            f'Sure.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "g"}}</tool_call>\n',
            ("", "Sure.", BOTH),
        ),
        ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call>', ("", "", BOTH[:1])),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}', ("", "", [["f", '{"a": 1}']])),
        ("hermes", "Write <tool_call> and then {JSON}. ", ("", "Write <tool_call> and then {JSON}. ", [])),
        ("hermes", f"<think>a {CALL}</think>\n\nb <", (f"a {CALL}", "b <", [])),
        ("llama3_json", f'<|python_tag|>{CALL}; {{"name": "g", "parameters": {{}}}}', ("", "", BOTH)),
        ("llama3_json", CALL.replace("arguments", "parameters"), ("", "", BOTH[:1])),
        ("llama3_json", '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        ("mistral", f'[TOOL_CALLS] [{CALL}, {{"name": "g", "arguments": {{}}}}]', ("", "", BOTH)),
        ("mistral", f"Hm.[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", ("", "Hm.", BOTH)),
        ("enforced", f"<think></think>[{CALL[:32]}", ("", "", [["f", '{"a":']])),
        ("enforced", '[{"name": "f", "argu', ("", "", [["f", ""]])),
        (
            "hermes",
            f'<tool_call>{{"name": "g", "arguments": {{</tool_call><tool_call>{CALL}',
            ("", "", [["g", "{"], BOTH[0]]),
        ),
        ("plain", " a <think>b</think>\n", ("", " a <think>b</think>\n", [])),
        ("plain", "<think>cut off </thi", ("cut off </thi", "", [])),
    ],
)
def test_what_models_write(stage, text, expected):
    assert parse(stage, [text]) == parse(stage, list(text)) == expected


def test_the_template_may_have_begun_or_ended_the_reasoning():
    states = [Reasoning.after(f"assistant{ending}") for ending in ("\n", "<think>\n", "<think>\n\n</think>\n\n")]
    assert states == [Reasoning("possible"), Reasoning("begun"), None]
    assert [Reasoning.after(text, text) for text in ("<think>Let me", "It is")] == [Reasoning("begun"), None]
    assert parse("plain", ["a</think>b"], "begun") == ("a", "b", [])


FRAGMENTS = [CALL, ARGUMENTS, '{"name": "g"', '"name"', ', "arguments": ', "null", "f", *'{}[]",;:\\ \n<é']
FRAGMENTS += ["<think>", "</think>", *(marker for form in TOOL_FORMATS.values() for marker in form.markers)]


@pytest.mark.parametrize("stage", STAGES)
@settings(max_examples=250)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from(["possible", "begun"]), st.data())
def test_deltas_join_to_the_whole_however_the_text_is_split(stage, fragments, thinking, data):
    text = "".join(fragments)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8))), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    assert parse(stage, pieces, thinking) == parse(stage, [*text, ""], thinking) == parse(stage, [text], thinking)
