"""What a template itself writes is read back and allowed, with no flag.

With OCTAVO_TEST_TEMPLATES set to a folder, its `*.jinja` files take the place of our own templates.
"""

import json
import os
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

from octavo_api.errors import InvalidRequestError
from octavo_api.requests.sampling_params import StructuredOutputsParams
from octavo_api.text.parsers.message import Message, MessageParser, blocks_of
from octavo_api.text.parsers.reader import TAG, pieces_and_spaces
from octavo_api.text.structured_output import grammar_check, grammars
from octavo_api.text.templates.files import BUILTIN
from octavo_api.text.tool_formats.framed import FramedFormat
from octavo_api.text.tool_formats.sections import SectionedFormat
from octavo_api.text.tools import Function, TextFormat, TextFunction
from tests.support.templates import TEMPLATES, load_template, templates_to_try

PLACE = {"type": "object", "properties": {"near": {"type": "array", "items": {"type": "string"}}}}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "place": PLACE,
    "unit": {"type": "string", "enum": ["c", "f"]},
    "zip": {"type": "string"},
}
SCHEMAS = {
    "get_weather": {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]},
    "get": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
ARGUMENTS = {"city": "Tromsø, a < </b>", "days": 3, "place": {"near": ["sea"]}, "unit": "c", "zip": "9008"}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
QUESTION = {"role": "user", "content": "Will it rain?"}
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


def calling(calls, **fields):
    made = [
        {"id": "abcdefgh" + "XY"[n], "type": "function", "function": {"name": name, "arguments": json.dumps(each)}}
        for n, (name, each) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": made, **fields}


STYLES = {
    "indented": TEMPLATES["objects"].replace("arguments|tojson", "arguments|tojson(indent=4)"),
    "sorted keys": TEMPLATES["objects"].replace("arguments|tojson", "arguments|tojson(sort_keys=true)"),
    "a blank in a header": TEMPLATES["harmony"].replace("<|constrain|>", "<|constrain|> "),
    "a blank first": TEMPLATES["the name as a key"].replace("<|do|>", " <|do|>"),
}
SOURCES = templates_to_try(TEMPLATES | STYLES | {"deepseek_v4": BUILTIN["deepseek_v4"]})


@pytest.fixture(scope="module", params=SOURCES)
def model(request, tmp_path_factory):
    tokenizer, template = load_template(tmp_path_factory.mktemp("tokenizer"), SOURCES[request.param])
    prompt = template.render([QUESTION], tools=TOOLS, variables=THINKING)
    syntax = template.output_syntax(prompt)
    return SimpleNamespace(
        tokenizer=tokenizer,
        vocabulary=LLTokenizer(tokenizer.json, eos_token=2),
        template=template,
        prompt=prompt.text,
        syntax=syntax,
        past_thinking=replace(syntax, thinking=None),
    )


def written(model, message):
    """The template's text for this answer, from where it parts from the prompt."""
    if "tool_calls" in message and not model.template.capabilities.takes_two_calls:  # a second would be another answer
        message = message | {"tool_calls": message["tool_calls"][:1]}
    whole = model.template.render([QUESTION, message], False, tools=TOOLS, variables=THINKING).text
    prompt, answer = (pieces_and_spaces(each.rpartition(QUESTION["content"])[2]) for each in (model.prompt, whole))
    shared = len(os.path.commonprefix([prompt, answer]))  # noqa: RUF071
    if prompt[shared:] and answer[shared : shared + 1] == prompt[-1:]:  # a turn of instructions precedes its header
        shared += 1
    return "".join(answer[shared:]).removesuffix("</s>")


def after_thought(model, calls):
    """The template's text for these calls, without the empty thought that it may put before them."""
    text = written(model, calling(calls))
    marks = model.template.capabilities.marks
    before, close, after = text.partition(marks.close if marks else "\0")
    is_thought = close and calls[0][0] not in before and (not before.strip() or before.lstrip().startswith(marks.open))
    return (after if is_thought else text).lstrip("\n")


def read(model, text, thinking, schemas=SCHEMAS, at_every_split=False):
    """The blocks, which must be alike whole and letter by letter, and if asked in two parts at every split."""

    def blocks(pieces):
        stages = model.syntax.tool_format.stages(thinking, may_call=True)
        parser = MessageParser(stages, Message(schemas, parallel_calls=True))
        return blocks_of(event for n, piece in enumerate(pieces, 1) for event in parser.feed(piece, n == len(pieces)))

    whole = blocks([text])
    assert blocks([*text, ""]) == whole
    for cut in range(len(text)) if at_every_split else ():
        assert blocks([text[:cut], text[cut:]]) == whole
    return whole


def calls_in(blocks):
    return [(block.name, json.loads(block.text)) for block in blocks if block.kind == "call" and block.is_whole]


@pytest.mark.parametrize("calls", [CALLS[:1], CALLS[1:], CALLS], ids=["one", "no arguments", "two"])
def test_its_own_calls_are_read_back(model, calls):
    assert model.template.capabilities.tool_format
    text = written(model, calling(calls))
    blocks = read(model, text, thinking=None, at_every_split=calls is CALLS)
    assert calls_in(blocks) == (calls if model.template.capabilities.takes_two_calls else calls[:1]), text
    before_the_last = [block.text for block in blocks[:-1] if block.kind == "content"]
    assert not any(re.search("[{}=]", TAG.sub("", each)) for each in before_the_last)


def test_its_own_thought_is_read_back(model):
    answers = [{"role": "assistant", "content": "Yes."}, calling(CALLS[:1])]
    texts = [written(model, answer | {"reasoning": "Clouds gather."}) for answer in answers]
    if not (with_thought := [text for text in texts if "Clouds gather." in text]):
        pytest.skip("it writes no thought")
    for text in with_thought:
        thought, *rest = read(model, text, model.syntax.thinking)
        assert (thought.kind, thought.text.strip()) == ("reasoning", "Clouds gather.")
        assert calls_in(rest) == CALLS[:1] or rest[0].text.strip().startswith("Yes.")


def test_a_thought_a_text_and_calls_in_one_answer_are_read_back_and_allowed(model):
    text = written(model, calling(CALLS[:1], reasoning="Clouds gather.", content="If a < b, I look."))
    tool_format = model.syntax.tool_format
    has_preambles = isinstance(tool_format, SectionedFormat) or getattr(tool_format, "trigger", "")
    if not (has_preambles and re.search("(?s)Clouds gather.*I look.*get_weather", text)):
        pytest.skip("it has no place for one of them")
    thought, words, *rest = read(model, text, model.syntax.thinking, at_every_split=True)
    assert (thought.text.strip(), words.text.strip(), calls_in(rest)) == (
        "Clouds gather.",
        "If a < b, I look.",
        CALLS[:1],
    )
    functions = [Function(**tool["function"], strict=True) for tool in TOOLS]
    grammar = grammars.for_calls(functions, model.syntax, parallel=True, text=True)
    allowed, may_end = allowed_part(
        model, grammar, text.replace(str(ARGUMENTS["place"]), json.dumps(ARGUMENTS["place"]))
    )
    assert may_end, allowed
    assert calls_in(read(model, allowed, model.syntax.thinking)) == CALLS[:1]


def allowed_part(model, grammar, text):
    """As far as the grammar goes along with the text, and whether it may end there."""
    matcher = LLMatcher(model.vocabulary, grammars.for_worker(grammar, model.syntax), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    count = matcher.try_consume_tokens(tokens)
    return text[: len(model.tokenizer.decode([0, *tokens[:count]])) - len("<unk>")], matcher.is_accepting()


@pytest.mark.parametrize("mode", ["required", "auto", "or JSON"])
def test_a_grammar_allows_its_own_calls_and_no_wrong_ones(model, mode):
    functions = [Function(**tool["function"], strict=True) for tool in TOOLS]
    answer = grammars.for_output(StructuredOutputsParams(json_object=True), "f") if mode == "or JSON" else None
    grammar = grammars.for_calls(functions, model.past_thinking, parallel=True, text=mode == "auto", answer=answer)
    assert not grammar_check.report(grammar.lark)

    def in_json(calls):
        text = after_thought(model, calls)
        return text.replace(str(ARGUMENTS["place"]), json.dumps(ARGUMENTS["place"]))  # only JSON is enforced

    text = in_json(CALLS)
    allowed, _ = allowed_part(model, grammar, text)
    assert calls_in(read(model, allowed, None)) == calls_in(read(model, text, None)), (allowed, text)
    for wrong in ({"unit": "k"}, {"days": "many"}):
        allowed, _ = allowed_part(model, grammar, in_json([("get_weather", ARGUMENTS | wrong)]))
        assert not calls_in(read(model, allowed, None))


def test_a_bare_call_within_code_is_text_for_the_parser_and_the_grammar(model):
    tool_format = model.syntax.tool_format
    if not (isinstance(tool_format, FramedFormat) and tool_format.starts != tool_format.triggers):
        pytest.skip("it has no bare calls")
    tag = tool_format.starts[-1]
    call = after_thought(model, CALLS[:1]).replace(str(ARGUMENTS["place"]), json.dumps(ARGUMENTS["place"]))
    example = f"As in:\n```\n{tag}{call.partition(tag)[2]}\n```\n"
    assert bool(calls_in(read(model, example, None))) == (tool_format.trigger in example)  # some put it in each tag
    functions = [Function(**tool["function"], strict=True) for tool in TOOLS]
    grammar = grammars.for_calls(functions, model.past_thinking, parallel=True, text=True)
    is_spelt = not any(
        token in tag for token in model.past_thinking.added_tokens
    )  # or else only a call may have its token
    prose = f"As in `{tag if is_spelt else 'ls'}`.\n"
    allowed, may_end = allowed_part(model, grammar, prose + call)
    assert (calls_in(read(model, allowed, None)), may_end) == (CALLS[:1], True)
    assert "many" not in allowed_part(model, grammar, prose + tag + call.partition(tag)[2].replace("3", "many"))[0]


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


NUMBER = {"type": "integer"}
TEXT = {"type": "string"}
BOTH = {"allOf": [having(a=NUMBER), having(b=NUMBER)]}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
# A tool's name, its schema, arguments that are right, and some that are wrong.
ODD_TOOLS = {
    "either": ("f", {"anyOf": [having(a=NUMBER), having(b=TEXT)]}, {"b": "7"}, {}),
    "open": ("f", {"additionalProperties": NUMBER}, {"a": 1, "b": 2}, {"a": "x"}),
    "itself": ("f", TREE, {"kids": [{"kids": []}]}, {"kids": [[[]]]}),
    "pointer": (
        "f",
        having(a=having(n=NUMBER), b={"$ref": "#/properties/a"}),
        {"a": {"n": 1}, "b": {"n": 2}},
        {"a": {"n": 1}, "b": 2},
    ),
    "optional choice": ("f", having(a={"anyOf": [{"enum": ["c"]}, {"type": "null"}]}), {"a": "c"}, {"a": "k"}),
    "punctuation": ("fs:read", having(**{"dc:title": TEXT, "ids[]": NUMBER}), {"dc:title": "7", "ids[]": 1}, {}),
    "extended": (
        "f",
        {"allOf": [BOTH, having(c=TEXT)]},
        {"a": 1, "b": 2, "c": "7"},
        {"a": 1, "b": 2, "c": "7", "x": 1},
    ),
    "an extended argument": ("f", having(m=BOTH), {"m": {"a": 1, "b": 2}}, {"m": {"a": 1, "b": 2, "x": 1}}),
    "capitals": ("f", having(body=TEXT, URL=TEXT), {"body": "b", "URL": "u"}, {"body": "b"}),
}


@pytest.mark.parametrize("case", ODD_TOOLS)
def test_odd_schemas_are_enforced_and_read_back(model, case):
    name, schema, right, wrong = ODD_TOOLS[case]
    grammar = grammars.for_calls(
        [Function(name=name, parameters=schema, strict=True)], model.past_thinking, parallel=False
    )
    assert not grammar_check.report(grammar.lark)
    for arguments, expected in ((right, [(name, right)]), (wrong, [])):
        text = after_thought(model, [(name, arguments)])
        for value in filter(lambda value: isinstance(value, dict | list), arguments.values()):
            text = text.replace(str(value), json.dumps(value))
        allowed, _ = allowed_part(model, grammar, text)
        if expected:
            assert calls_in(read(model, allowed, None, {name: schema})) == expected, (allowed, text)
        else:
            assert allowed.strip() != text.strip(), text
            assert not allowed_part(model, grammar, allowed)[1], text


PATCH = """
start: "*** Begin" LF line+ "*** End" LF?  // as an editor's
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""
SUM = """
?start: term ("+" term)*
term.2: NUMBER | ESCAPED_STRING | "(" start ")" | "a".."c"~2 | "pi"i
%import common (NUMBER, ESCAPED_STRING, WS)
%ignore WS
"""
# A syntax, a grammar, a text that matches it, and one that does not.
TEXT_GRAMMARS = {
    "lines": ("lark", PATCH, '*** Begin\n+say("\\ø")\t<\n*** End\n', "*** Begin\n+a\nb\n*** End"),
    "recursive": ("lark", SUM, '(1.5 +\n"a") + ab + PI', "(1 + 2"),
    "anything": ("lark", "start: SOURCE\nSOURCE: /x[\\s\\S]+/", 'x = "a"\ny', "y"),
    "regex": ("regex", r'^\d{2}/"[^\n]"(?s:.)(?i:\tz)$', '12/"\\"\n\tZ', '12/"\n"\n\tZ'),
}


@pytest.mark.parametrize("case", TEXT_GRAMMARS)
def test_a_texts_grammar_is_enforced_and_read_back(model, case):
    syntax, definition, right, wrong = TEXT_GRAMMARS[case]
    schema = having(input=TEXT)
    function = TextFunction(name="f", parameters=schema, text_format=TextFormat("input", syntax, definition))
    grammar = grammars.for_calls([function], model.past_thinking, parallel=False)
    assert not grammar_check.report(grammar.lark)

    def calls_allowed(value):
        allowed, may_end = allowed_part(model, grammar, after_thought(model, [("f", {"input": value})]))
        return calls_in(read(model, allowed, None, {"f": schema})) if may_end else []

    assert calls_allowed(right) == [("f", {"input": right})]
    assert calls_allowed(wrong) == []


def test_references_cannot_make_a_grammar_unfold_without_end(model):
    def grammar(properties, definitions):
        schema = {"type": "object", "properties": properties, "$defs": definitions}
        return grammars.for_calls([Function(name="f", parameters=schema, strict=True)], model.syntax, parallel=False)

    node = {"type": "object", "properties": {f"p{n}": {"$ref": "#/$defs/node"} for n in range(40)}}
    assert len(grammar({"root": {"$ref": "#/$defs/node"}}, {"node": node}).lark) < 100_000
    apart = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(300)}
    assert len(grammar(apart, {f"d{n}": having(**{f"k{n}": NUMBER}) for n in range(300)}).lark) < 300_000
    alike = {f"p{n}": {"$ref": "#/$defs/long"} for n in range(5000)}
    try:
        assert len(grammar(alike, {"long": {"type": "array", "description": "x" * 500_000}}).lark) < 1 << 20
    except InvalidRequestError as error:
        assert "with its references followed" in str(error)


def test_text_is_free_beside_strict_tools_and_an_answer_may_follow_a_thought(model):
    functions = [Function(**tool["function"], strict=True) for tool in TOOLS]
    calls = grammars.for_calls(functions, model.syntax, parallel=True, text=True)
    answer = grammars.for_output(StructuredOutputsParams(json_object=True), "f")
    for grammar, content in ((calls, "No <b>rain</b>."), (answer, '{"rain": false}')):
        text = written(model, {"role": "assistant", "content": content, "reasoning": "Hm."})
        if model.syntax.thinking and model.syntax.thinking.state == "begun" and "Hm." not in text:
            text = model.syntax.thinking.marks.close + content
        elif "Hm." not in text and not model.syntax.tool_format.frames_all:
            text = content
        text = text[: text.index(content) + len(content)]
        assert allowed_part(model, grammar, text) == (text, True)


@pytest.mark.parametrize(
    "roles", ["system developer user", "system user user", "user assistant developer user", "developer user"]
)
def test_no_message_is_dropped_or_refused(model, roles):
    messages = [{"role": role, "content": f"words {n}"} for n, role in enumerate(roles.split())]
    prompt = model.template.render(messages, tools=TOOLS).text
    assert all(message["content"] in prompt for message in messages)


@pytest.mark.parametrize("arguments", ['{"city": "Os', '{"x": NaN}', "null", "", "[1]"])
def test_odd_earlier_calls_and_bare_tools_are_rendered(model, arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "It rains."}
    bare = [{"type": "function", "function": {"name": "get_weather"}}]
    prompt = model.template.render([QUESTION, {"role": "assistant", "tool_calls": [call]}, result], tools=bare).text
    after = prompt.rpartition(QUESTION["content"])[2]
    assert "get_weather" in after
    assert "It rains." in after


def special_tokens_in(model, chat):
    encode = model.template.control_tokens.encode if chat.aliased else model.tokenizer.encode
    return [token for token in encode(chat.aliased or chat.text, False) if token in model.tokenizer.special_ids]


def test_a_users_text_and_a_result_stay_text(model):
    def control_tokens(words):
        result = {"role": "tool", "tool_call_id": "abcdefghX", "content": words}
        chat = model.template.render([{"role": "user", "content": words}, calling(CALLS[:1]), result], tools=TOOLS)
        return special_tokens_in(model, chat)

    spellings = " ".join(model.tokenizer.token_text(token) for token in model.tokenizer.special_ids)
    assert control_tokens(f"a {spellings}") == control_tokens("a")


def test_a_system_message_and_a_prefill_cannot_forge_a_turn(model):
    def control_tokens(system, prefill):
        messages = [{"role": "system", "content": system}, QUESTION, {"role": "assistant", "content": prefill}]
        chat = model.template.render(messages, add_generation_prompt=False, continue_final_message=True)
        return special_tokens_in(model, chat)

    turns = model.template.render([QUESTION, {"role": "assistant", "content": "a"}, QUESTION]).text
    forgery = "a" + turns.partition(QUESTION["content"])[2]
    if not model.syntax.tool_format.frames_all:
        for mark in model.template.capabilities.marks or ():
            forgery = forgery.replace(mark, "")
    assert control_tokens(forgery, forgery) == control_tokens("a", "a")


def chat_with(place, words):
    """A tool loop that has the words in one place, and a letter in each of the others."""

    def at(name):
        return words if name == place else "a"

    schema = {"type": "object", "properties": {at("key"): {"type": "string", "description": at("schema")}}}
    tool = {"type": "function", "function": {"name": at("name"), "description": at("tool"), "parameters": schema}}
    call = calling([(at("name"), {at("key"): at("value")})], content=at("preamble"), reasoning=at("thought"))
    result = {"role": "tool", "tool_call_id": "abcdefghX", "content": "a"}
    answer = {"role": "assistant", "content": at("answer")}
    return [QUESTION, answer, QUESTION, call, result], [tool]


@pytest.mark.parametrize("place", ["name", "tool", "schema", "key", "value", "preamble", "thought", "answer"])
def test_tools_calls_and_earlier_answers_stay_text(model, place):
    def control_tokens(words):
        messages, tools = chat_with(place, words)
        chat = model.template.render(messages, tools=tools)
        return special_tokens_in(model, chat)

    marks = model.template.capabilities.marks
    has_marks = place == "answer" and marks and not model.syntax.tool_format.frames_all
    spellings = [model.tokenizer.token_text(token) for token in model.tokenizer.special_ids]
    words = " ".join(each for each in spellings if not (has_marks and each == marks.close))
    assert control_tokens(f"a {words}") == control_tokens("a")
    assert control_tokens("a </s") == control_tokens("a")  # which a template's own `>` would complete


def test_a_call_without_its_trigger_is_read_and_held_to_a_strict_schema(model):
    tool_format = model.syntax.tool_format
    if len(getattr(tool_format, "starts", ())) <= len(getattr(tool_format, "triggers", ())):
        pytest.skip("its calls have no tag of their own")
    functions = [Function(**tool["function"], strict=True) for tool in TOOLS]
    grammar = grammars.for_calls(functions, model.past_thinking, parallel=True, text=True)
    for days, is_right in ((3, True), ("many", False)):
        calls = [("get_weather", {"city": "Oslo", "days": days})]
        text = "So." + written(model, calling(calls)).partition(tool_format.trigger)[2]
        assert calls_in(read(model, text, None)) == calls
        assert calls_in(read(model, allowed_part(model, grammar, text)[0], None)) == calls * is_right
