"""The tool and reasoning parsers."""

import itertools
import json

import llguidance
import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo_api.text.parsers.message import Message, MessageParser, blocks_of
from octavo_api.text.parsers.reader import TAG
from octavo_api.text.parsers.reasoning import AnswerFinder, Reasoning
from octavo_api.text.structured_output import grammars
from octavo_api.text.tool_formats import harmony, named
from octavo_api.text.tool_formats.arguments import TaggedArguments
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.gemma import GemmaArguments
from octavo_api.text.tools import Function

GEMMA = FramedFormat("<c>call:", "", between="</c><c>call:", closing="</c>", arguments=GemmaArguments("<q>"))
INVOKE = FramedFormat(
    '<calls>\n<invoke name="',
    '">',
    between='\n</invoke>\n<invoke name="',
    closing="\n</invoke>\n</calls>",
    arguments=TaggedArguments('\n<p name="', '" string="true">', '" string="false">', after_value="</p>"),
)
FORMATS = {
    name: named.BY_NAME[name]
    for name in ("granite", "hermes", "llama3_json", "mistral", "openai", "pythonic", "qwen3_xml")
}
FORMATS |= {"gemma": GEMMA, "invoke": INVOKE, "enforced": named.JSON_LIST, "plain": named.HERMES}
TYPES = {"s": "string", "n": "integer", "b": "boolean", "o": ["string", "null"]}
SCHEMAS = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "g": {}}
ARGUMENTS = r'{"a": [1, {"b": "}\"</tool_call>"}]}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
BOTH = [["f", ARGUMENTS], ["g", "{}"]]


def blocks(stage, pieces, thinking="possible", is_stopped=False):
    stages = FORMATS[stage].stages(Reasoning(thinking), may_call=stage != "plain", is_forced=stage == "enforced")
    parser = MessageParser(stages, Message(SCHEMAS, parallel_calls=True))
    *first, last = pieces
    events = [event for piece in first for event in parser.feed(piece, is_last=False)]
    return blocks_of(events + parser.feed(last, is_last=True, is_stopped=is_stopped))


def stopped(stage, text):
    """The blocks of an output that the model ended. They are alike in two at every split, and letter by letter."""
    found = blocks(stage, [text], is_stopped=True)
    for pieces in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert blocks(stage, pieces, is_stopped=True) == found
    return found


def parse(stage, pieces, thinking="possible"):
    found = blocks(stage, pieces, thinking)
    texts = ("".join(block.text for block in found if block.kind == kind) for kind in ("reasoning", "content"))
    return *texts, [[block.name, block.text] for block in found if block.kind == "call"]


def xml(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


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
            ("", '{"name": "g", "arguments": {', [["g", "{"], BOTH[0]]),
        ),
        ("mistral", "[TOOL_CALLS]weather[CALL_ID]abc123XYZ[ARGS]{}", ("", "", [["weather", "{}"]])),
        ("hermes", f"<think>Look.<tool_call>{CALL}</tool_call>\n", ("Look.", "", BOTH[:1])),
        (
            "hermes",
            '<think>a <tool_call>{"name": "g"}</tool_call></think>b',
            ('a <tool_call>{"name": "g"}</tool_call>', "b", []),
        ),
        (
            "qwen3_xml",
            xml(s="12", n="12", b="True", o="null"),
            ("", "", [["f", '{"s": "12", "n": 12, "b": true, "o": null}']]),
        ),
        (
            "qwen3_xml",
            xml(s=' a\n"b"\n', o="7", z="[1]"),
            ("", "", [["f", '{"s": " a\\n\\"b\\"\\n", "o": "7", "z": [1]}']]),
        ),
        ("qwen3_xml", f"<tool_call>{CALL}</tool_call>", ("", "", BOTH[:1])),
        (
            "pythonic",
            "[f(s='a, \\')', o=None, z=[1, (2,)]), g()]",
            ("", "", [["f", '{"s": "a, \')", "o": null, "z": [1, [2]]}'], BOTH[1]]),
        ),
        ("granite", f'<tool_call>[{CALL}]<|tool_call|>[{{"name": "g"}}]', ("", "", BOTH)),
        ("pythonic", "[f is a letter]", ("", "[f is a letter]", [])),
        (
            "gemma",
            '<c>call:f{s:<q>a",}<q>,z:[1,{k:None}]}</c>',
            ("", "", [["f", '{"s": "a\\",}", "z": [1, {"k": null}]}']]),
        ),
        (
            "openai",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>analysis to=functions.g<|channel|>commentary <|constrain|>json<|message|>{}",
            ("Hm.", "Wait.", BOTH[1:]),
        ),
        ("openai", "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes.", ("Hm.", "Yes.", [])),
        ("plain", " a <think>b</think>\n", ("", " a <think>b</think>\n", [])),
        ("plain", "<think>cut off </thi", ("cut off </thi", "", [])),
    ],
)
def test_what_models_write(stage, text, expected):
    assert parse(stage, [text]) == parse(stage, list(text)) == expected


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"city": "Os'),
        ("qwen3_xml", xml(s="a").partition("</function>")[0]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"b": tru'),
        ("pythonic", "[f(s=1"),
        ("gemma", "<c>call:f{s:<q>a"),
        ("openai", '<|channel|>commentary to=functions.f<|message|>{"s": 1'),
    ],
)
def test_a_call_that_is_cut_off_is_not_whole_and_is_content_only_if_the_model_stopped(stage, text):
    assert [(block.name, block.is_whole) for block in blocks(stage, [text])] == [("f", False)]
    call, content = blocks(stage, [text], is_stopped=True)
    assert (call, content.kind) == (blocks(stage, [text])[0], "content")
    assert text.strip().endswith(content.text)


def whole_calls(stage, text):
    """And the content."""
    found = stopped(stage, text)
    assert all(block.is_whole for block in found)
    content = "".join(block.text for block in found if block.kind == "content")
    return [json.loads(block.text) for block in found if block.kind == "call"], content


TWO = xml(s="ls", o="/srv")
BARE_INVOKE = '<invoke name="f">\n<p name="s" string="true">ls</p>\n<p name="o" string="true">/srv</p>\n</invoke>'


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("qwen3_xml", TWO.replace("ls\n</parameter>", "ls")),
        ("qwen3_xml", TWO.replace("\n</parameter>", "")),
        ("qwen3_xml", TWO.replace("\n</function>", "")),
        ("qwen3_xml", TWO.replace("\n</tool_call>", "")),
        ("qwen3_xml", TWO.replace("<tool_call>\n", "")),
        ("qwen3_xml", TWO.replace("<tool_call>\n", "").replace("\n</tool_call>", "")),
        *(("qwen3_xml", TWO.replace(tag, f"{tag}\n{tag}")) for tag in TAG.findall(TWO) if "=" not in tag),
        ("qwen3_xml", TWO.replace("\n</parameter>", "</parameter></parameter>")),
        ("qwen3_xml", TWO.replace("</parameter>", "</parameter></parameter>")),
        ("qwen3_xml", TWO.replace("\n</parameter>\n</function>", "")),
        ("invoke", BARE_INVOKE.replace("</p>", "</p></p>")),
        ("invoke", BARE_INVOKE),
        ("invoke", f"<calls>\n{BARE_INVOKE.replace('</p>', '')}"),
    ],
)
def test_a_tag_may_be_missing_or_repeated(stage, text):
    arguments = {"s": "ls", "o": "/srv"}
    assert whole_calls(stage, f"Look.\n{text}") == ([arguments], "Look.")
    assert whole_calls(stage, f"<think>{text}") == ([arguments], "")


def test_calls_in_a_row_may_each_lack_a_tag():
    for missing in ("\n</parameter>", "\n</function>", "\n</tool_call>", "<tool_call>\n"):
        text = f"{xml(s='a')}\n{xml(s='b')}".replace(missing, "")
        assert whole_calls("qwen3_xml", text) == ([{"s": "a"}, {"s": "b"}], "")


def test_an_unclosed_value_ends_with_its_call():
    first, second = (xml(s=value).replace("\n</parameter>", "") for value in "ab")
    for between, content in (("\n</tool_call>\nNext.\n<tool_call>", "\nNext."), ("", "")):
        text = f"{first}\n{second}".replace("\n</tool_call>\n<tool_call>", between)
        assert whole_calls("qwen3_xml", text) == ([{"s": "a"}, {"s": "b"}], content)
    for text in (first, first.removesuffix("\n</tool_call>")):
        assert whole_calls("qwen3_xml", f"{text}\nDone.") == ([{"s": "a"}], "\nDone.")
    (cut_off,) = blocks("qwen3_xml", [first.replace("</tool_call>", "and so")])  # the tag may be the value's own
    assert not cut_off.is_whole


BARE = xml(s="rm x").removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")


@pytest.mark.parametrize(
    "quoting", ["```\n{}\n```", "As in ```xml\n{}\n```", "````\n```\n{}\n```\n````", "~~~\n{}\n~~~", "`{}", "`` `{}"]
)
def test_a_bare_call_within_code_is_an_example(quoting):
    for stage, call in (("qwen3_xml", BARE), ("invoke", BARE_INVOKE)):
        text = f"Example:\n{quoting.format(call)}\nShall I?"
        assert whole_calls(stage, text) == ([], text)
        calls, content = whole_calls(stage, f"{text}\nWith `rm`: {call}")
        assert (len(calls), content) == (1, f"{text}\nWith `rm`:")


BYTES = llguidance.LLTokenizer("byte")
PROSE = ["`", "```", "```\n", "````\n", "~~~\n", "\n", " ", "a", "<function=f>\n</function>"]


@settings(max_examples=50)
@given(st.lists(st.sampled_from(PROSE), max_size=8))
def test_a_grammar_holds_just_the_bare_calls_that_the_parser_reads(fragments):
    def allows(text):
        matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    functions = [Function(name="f", parameters=SCHEMAS["f"], strict=True)]
    output_syntax = grammars.OutputSyntax(FORMATS["qwen3_xml"], None, {})
    grammar = grammars.for_calls(functions, output_syntax, parallel=True, text=True).lark
    wrong = "".join(fragments) + BARE.replace("=s>", "=n>")
    assert allows(wrong) == (not parse("qwen3_xml", [wrong])[2])
    assert not allows(f"{wrong}\n{xml(n=1)}") or allows(wrong)
    if not parse("qwen3_xml", ["".join(fragments)])[2]:
        assert allows("".join(fragments) + xml(n=1))


@pytest.mark.parametrize("text", ["Write <function=f> and so on.", "<function=h>\n</function>", "a <function="])
def test_a_bare_tag_is_prose_unless_it_calls_an_offered_tool(text):
    assert whole_calls("qwen3_xml", text) == ([], text)


@pytest.mark.parametrize(
    "value",
    [
        "grep '</parameter>' a.xml",
        "</parameter>",
        "<a>\n<parameter=x>\n1\n</parameter>\n</a>",
        "grep '<parameter=o>' a.xml",
        "a\n</function>\n</tool_call>\nb",
        "grep '</p>' a.html",
        "grep -c </p>",
        "<p>a</p>",
        "<parameter>a</parameter>",
        xml(x=1),
    ],
)
def test_a_value_may_hold_the_formats_tags(value):
    assert whole_calls("qwen3_xml", xml(s=value, o=value)) == ([{"s": value, "o": value}], "")
    assert whole_calls("invoke", BARE_INVOKE.replace("ls", value)) == ([{"s": value, "o": "/srv"}], "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"s":"ls"}', {"s": "ls"}),
        ('{s:"echo a, b}"}', {"s": "echo a, b}"}),
        (
            '{ \'a:b\' : \'x < "y"\', "z": ["]", {"k": <q>"<q>}], n: 1, }',
            {"a:b": 'x < "y"', "z": ["]", {"k": '"'}], "n": 1},
        ),
        ('{<q>s<q>:"a\\nb\nc"}', {"s": "a\nb\nc"}),
    ],
)
def test_gemmas_keys_and_strings_may_be_in_quotes(arguments, expected):
    assert whole_calls("gemma", f"<c>call:f{arguments}</c>") == ([expected], "")


def json_calls(arguments):
    return {
        "hermes": f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>',
        "mistral": f"[TOOL_CALLS]f[ARGS]{arguments}",
        "openai": f"<|channel|>commentary to=functions.f<|message|>{arguments}",
    }.items()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"s": "a,}", "z": [1, {"k": 2,} ,\n], }', {"s": "a,}", "z": [1, {"k": 2}]}),
        ('{"s": "a\n\tb\x00"}', {"s": "a\n\tb\x00"}),
        (r'{"s": "\d+ \u12 \ud83e\udd9c \ud83e it\'s"}', {"s": "\\d+ \\u12 \U0001f99c \\ud83e it's"}),
        ("{'s': 'a \"b\"', b: True, o: None}", {"s": 'a "b"', "b": True, "o": None}),
        ("{'s': 'a < b }', 'o': '\"]'}", {"s": "a < b }", "o": '"]'}),
    ],
    ids=["trailing commas", "control characters", "escapes", "Python", "marks in single quotes"],
)
def test_arguments_are_mended(arguments, expected):
    for stage, text in json_calls(arguments):
        assert whole_calls(stage, text) == ([expected], "")
    assert whole_calls("qwen3_xml", xml(z=f"[true, {arguments}]")) == ([{"z": [True, expected]}], "")
    in_a_string = json.dumps(arguments).replace("\\n", "\n")
    assert whole_calls("hermes", f'<tool_call>{{"name": "f", "arguments": {in_a_string}}}') == ([expected], "")


def test_a_whole_call_may_be_in_single_quotes():
    assert whole_calls("hermes", "<tool_call>{'name': 'f', 'arguments': {'s': 'ls'}}</tool_call>") == (
        [{"s": "ls"}],
        "",
    )


UNMENDABLE = ['{"s": "say "hi" now"}', '{"n": 1 + 2}', '{"s": }', '{"n": NaN}', '{"z": [1,,2]}', '"ls"', '{"z": [1']


@pytest.mark.parametrize(
    ("stage", "text", "written"),
    [
        *((stage, text, arguments) for arguments in UNMENDABLE for stage, text in json_calls(arguments)),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "ls"\n</tool_call>', '{"s": "ls"'),
        ("hermes", '<tool_call>{"name": "f", "args": {"s": "ls"}}</tool_call>', '{"s": "ls"}'),
        ("hermes", '<tool_call>{"s": "ls", "name": "f"}</tool_call>', '"s": "ls"'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}, "s": "ls"}</tool_call>', '"s": "ls"'),
        ("gemma", "<c>call:f{s:ls -l}</c>", "{s:ls -l}"),
        ("pythonic", "[f(n=1, s=ls -l)]", "(n=1, s=ls -l)"),
        ("qwen3_xml", TWO.replace("ls\n</parameter>", "ls\n</parameter>,"), "ls\n</parameter>,\n<parameter=o>\n/srv"),
        ("qwen3_xml", xml(s="ls", z=5).replace("ls\n</parameter>", "ls"), "ls\n<parameter=z>\n5"),
        ("qwen3_xml", xml(s="ls", z=5).replace("ls\n</parameter>", "ls\n</parameter>,"), ",\n<parameter=z>\n5"),
        ("qwen3_xml", xml(s="a").replace("</parameter>", "</parameter>\n<n>1</n>"), "a\n</parameter>\n<n>1</n>"),
    ],
)
def test_arguments_that_cannot_be_mended_come_back_as_content(stage, text, written):
    call, content = stopped(stage, text)
    assert (call.is_whole, content.kind) == (False, "content")
    assert written in content.text
    assert isinstance(pydantic_core.from_json(call.text or "{", allow_partial=True, allow_inf_nan=False), dict)


def test_a_malformed_call_takes_nothing_from_the_next():
    found = stopped("mistral", '[TOOL_CALLS]f[ARGS]ls[TOOL_CALLS]g[ARGS]{"n": 1}')
    assert [(each.text, each.is_whole) for each in found] == [("", False), ("ls", True), ('{"n": 1}', True)]


FRAMES = {
    "gemma": "<c>call:f{%s</c>",
    "hermes": '<tool_call>{"name": "f", "arguments": {%s</tool_call>',
    "mistral": "[TOOL_CALLS]f[ARGS]{%s",
    "openai": "<|channel|>commentary to=functions.f<|message|>{%s",
    "pythonic": "[f(%s",
    "qwen3_xml": "<tool_call>\n<function=f>\n<parameter=s>\n%s",
}
MARKS = [*"{}[])\",:' \n<", '"s": ', "s:", "s=", "<q>", "\n</parameter>", "\n<parameter=o>\n", "\n</function>"]


@pytest.mark.parametrize("stage", FRAMES)
@given(st.lists(st.sampled_from([*MARKS, "Z", '"Z"', "'Z'"]), max_size=8))
def test_what_the_model_wrote_is_in_a_whole_call_or_in_the_content(stage, fragments):
    text = FRAMES[stage] % "".join(fragments)
    found = blocks(stage, [*text, ""], is_stopped=True)
    assert found == blocks(stage, [text], is_stopped=True)
    assert sum(block.text.count("Z") for block in found if block.is_whole) == text.count("Z")
    for call in (block for block in found if block.kind == "call"):
        for end in range(1, len(call.text) + 1):
            assert isinstance(pydantic_core.from_json(call.text[:end], allow_partial=True), dict)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.integers(-99, 99) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=6,
)


@given(JSON_VALUES, st.sampled_from([None, 1]), st.booleans())
def test_valid_arguments_pass_unchanged(value, indent, ensure_ascii):
    arguments = json.dumps({"z": value}, indent=indent, ensure_ascii=ensure_ascii)
    assert parse("mistral", list(f"[TOOL_CALLS]f[ARGS]{arguments}")) == ("", "", [["f", arguments]])


@given(st.lists(st.sampled_from([*"{}[]\",:'\\ \n1-.eu", '"k":', "true", "\\ud83e", "\\u00e9"]), max_size=12))
def test_the_deltas_of_any_arguments_parse_as_they_come(fragments):
    (call, *_) = blocks("openai", ["<|channel|>commentary to=functions.f<|message|>{", *fragments, ""])
    for end in range(1, len(call.text) + 1):
        assert isinstance(pydantic_core.from_json(call.text[:end], allow_partial=True), dict)


@pytest.mark.parametrize(
    ("reasoning", "text", "answer"),
    [
        (Reasoning("possible"), " <think>a</think>b", "b"),
        (Reasoning("begun"), "a</think>\n\n\nb", "\nb"),
        (Reasoning("possible"), " <thin", " <thin"),
        (Reasoning("begun"), "a</thin", ""),
        (harmony.Harmony().answer_start(Reasoning("possible")), "a<|end|><|channel|>final<|message|>b", "b"),
    ],
)
def test_the_answer_is_told_from_the_thought(reasoning, text, answer):
    finder = AnswerFinder(reasoning)
    parts = [("", each) if finder.is_over else finder.add(each, n == len(text)) for n, each in enumerate(text, 1)]
    assert ["".join(each) for each in zip(*parts, strict=True)] == [text.removesuffix(answer), answer]


def test_the_template_may_have_begun_or_ended_the_reasoning():
    states = [Reasoning.after(f"assistant{ending}") for ending in ("\n", "<think>\n", "<think>\n\n</think>\n\n")]
    assert states == [Reasoning("possible"), Reasoning("begun"), None]
    assert [Reasoning.after(text, text) for text in ("<think>Let me", "It is")] == [Reasoning("begun"), None]
    assert parse("plain", ["a</think>b"], "begun") == ("a", "b", [])


FRAGMENTS = [CALL, ARGUMENTS, '{"name": "g"', '"name"', ', "arguments": ', "null", "f", *'{}[]",;:\\ \n<é']
FRAGMENTS += ["<think>", "</think>", "<function=f>", "<parameter=s>", "call:f", "f(s=", " to=functions.f", "'"]
FRAGMENTS += ["<parameter=o>", "\n</parameter>", '<invoke name="f">', '<p name="s" string="true">']
FRAGMENTS += sorted({tag for each in FORMATS.values() for tag in TAG.findall(each.literals)})


@settings(max_examples=250)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from(["possible", "begun"]), st.data())
def test_deltas_join_to_the_whole_however_the_text_is_split(fragments, thinking, data):
    text = "".join(fragments)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8))), len(text)]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    for stage in FORMATS:
        whole = blocks(stage, [text], thinking)
        assert blocks(stage, pieces, thinking) == blocks(stage, [*text, ""], thinking) == whole, stage
