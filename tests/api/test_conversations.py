"""Whatever an SDK can send reaches the prompt, under templates with the traits of published ones.

With OCTAVO_TEST_TEMPLATES set to a folder, random conversations go through its `*.jinja` files instead.
"""

import itertools
import json
import os
import random
import re
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from octavo_api.errors import InvalidRequestError
from octavo_api.generation.processor import Processor
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.settings import TextSettings
from octavo_api.text.parsers.message import Message, MessageParser, blocks_of
from octavo_api.text.parsers.reader import pieces_and_spaces
from octavo_api.text.prompt_images import PromptImages
from octavo_api.text.templates import sandbox
from octavo_api.text.templates.files import BUILTIN
from octavo_api.text.templates.image_parts import IMAGE_PART
from tests.support.templates import STRICT_TEMPLATES, TEMPLATES, load_template, save_tokenizer, templates_to_try

OWN = TEMPLATES | STRICT_TEMPLATES
NAMES = ["tool_a", "tool_b", "tool_c"]
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": name, "description": "d", "parameters": SCHEMA}} for name in NAMES]
QUESTION = {"role": "user", "content": "Why?"}
MENTION = "The tag </think> ends it."


def call(number, call_id, name=None):
    function = {"name": name or NAMES[number], "arguments": json.dumps({"x": f"call{number}_"})}
    return {"id": call_id, "type": "function", "function": function}


def calling(*calls, **fields):
    return {"role": "assistant", "tool_calls": list(calls), **fields}


def result(number, call_id, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": f"result{number}_"} | fields


def in_order(prompt):
    return " ".join(re.findall(r"((?:call|result)\d+)_", prompt))


@pytest.fixture(scope="module")
def template_of(tmp_path_factory):
    loaded = {}

    def load(source):
        if source not in loaded:
            loaded[source] = load_template(tmp_path_factory.mktemp("tokenizer"), source)[1]
        return loaded[source]

    return load


@pytest.fixture
def render(template_of):
    return lambda name, *messages: template_of(OWN[name]).render([QUESTION, *messages], tools=TOOLS).text


A, B = call(0, "a"), call(1, "b")
BOTH = "call0 call1 result0 result1"
PAIRINGS = {
    "reversed": ([calling(A, B), result(1, "b"), result(0, "a")], BOTH),
    "around a user's text": ([calling(A, B), result(1, "b"), QUESTION, result(0, "a")], BOTH),
    "no ids": ([calling(call(0, None), call(1, None)), result(0, None), result(1, None)], BOTH),
    "names alone": ([calling(call(0, ""), call(1, "")), result(1, "", name=NAMES[1]), result(0, "")], BOTH),
    "one id for both": ([calling(A, call(1, "a")), result(0, "a"), result(1, "a")], BOTH),
    "a result is missing": ([calling(A, B), result(1, "b")], "call1 call0 result1"),
    "late": ([calling(A), calling(B), result(0, "a"), result(1, "b")], "call0 result0 call1 result1"),
    "in parts": (
        [calling(A, B), result(1, "b"), result(0, "a"), result(2, "a")],
        "call0 call1 result0 result2 result1",
    ),
}


@pytest.mark.parametrize("case", PAIRINGS)
def test_results_follow_their_calls_in_order(render, case):
    messages, expected = PAIRINGS[case]
    assert in_order(render("keys and values", *messages)) == expected


def test_a_second_call_is_not_lost(render):
    prompt = render("first call only", calling(A, B), result(1, "b"), result(0, "a"))
    assert in_order(prompt) == "call0 result0 call1 result1"
    assert in_order(render("first call only", calling(A, B))) == "call0 call1"


def test_a_result_with_no_call_is_not_refused(render):
    assert "user<|message|>Tool result: result0_" in render("first call only", result(0, "gone"))


def test_a_result_gets_the_id_that_the_template_makes_up_for_its_call(render):
    messages = [calling(A, B), result(1, "b"), result(0, "a"), calling(call(2, "a")), result(2, "a")]
    ids = re.findall(r"functions\.(\w+:\d)", render("its own ids", *messages))
    assert ids == ["tool_a:0", "tool_b:1", "tool_a:0", "tool_b:1", "tool_c:0", "tool_c:0"]


def test_images_move_with_their_results(template_of):
    pictures = [SimpleNamespace(layout=SimpleNamespace(text=f"picture {n}")) for n in (1, 0)]
    images = PromptImages(pictures, SimpleNamespace(placeholder="<i>", in_text="<i>"), token_id=0, field="messages")
    results = [result(n, call_id, content=[f"result{n}_", IMAGE_PART]) for n, call_id in ((1, "b"), (0, "a"))]
    chat = template_of(OWN["objects"]).render([QUESTION, calling(A, B), *results], tools=TOOLS, images=images)
    assert re.findall(r"result(\d)_picture (\d)", chat.text) == [("0", "0"), ("1", "1")]
    assert chat.images.pictures == pictures[::-1]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_a_reply_with_a_thought_a_text_and_a_call_can_be_sent_back(render, field):
    prompt = render("first call only", calling(A, content="Wait.", **{field: "Hm."}), result(0, "a"))
    assert "<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>" in prompt


def says(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([QUESTION, calling(A), result(0, "a"), QUESTION], "user assistant tool assistant user"),
        ([QUESTION, calling(A), QUESTION], "user assistant assistant user"),
        (
            [QUESTION, says("Wait."), calling(A), result(0, "a"), says("So."), says("Yes.")],
            "user assistant tool assistant",
        ),
        ([QUESTION, says(None) | {"reasoning": "Cut off"}, QUESTION], "user assistant user"),
        ([says("Hello."), QUESTION], "user assistant user"),
        ([result(0, "gone"), says("So."), QUESTION], "user tool assistant user"),
    ],
    ids=["a text after a result", "a call is ignored", "two answers", "an empty answer", "a greeting", "trimmed"],
)
def test_turns_alternate_for_a_template_that_insists(template_of, messages, expected):
    prompt = template_of(OWN["alternating"]).render(messages, add_generation_prompt=False, tools=TOOLS).text
    assert re.findall(r"<\|turn\|>(\w+)", prompt) == expected.split()
    assert all(message.get("content") in prompt for message in messages if message.get("content"))


@pytest.mark.parametrize(
    ("effort", "expected"),
    [("high", "xhigh"), ("max", "xhigh"), ("medium", "medium"), ("minimal", "low"), ("none", "low")],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(template_of, effort, expected):
    check = "{{ raise_exception('no') if reasoning_effort|default('low') not in ('low', 'medium', 'xhigh') }}"
    template = template_of(check + "{{ reasoning_effort }}:" + OWN["objects"])
    assert template.render([QUESTION], variables={"reasoning_effort": effort}).text.startswith(f"{expected}:")


@pytest.mark.parametrize(("effort", "expected"), [("minimal", "Low"), ("medium", "High"), ("xhigh", "Max")])
def test_a_template_that_writes_its_default_for_an_effort_does_not_know_it(template_of, effort, expected):
    line = "{{ (reasoning_effort if reasoning_effort in ('low', 'high') else 'max')|capitalize }}:"
    template = template_of(line + OWN["objects"])
    assert template.render([QUESTION], variables={"reasoning_effort": effort}).text.startswith(f"{expected}:")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "on"), ({"enable_thinking": False}, "off"), ({"enable_thinking": False, "thinking": True}, "on")],
)
def test_thinking_is_turned_off_under_either_name(template_of, variables, expected):
    template = template_of("{{ 'off' if thinking is false else 'on' }}:" + OWN["objects"])
    assert template.render([QUESTION], variables=variables).text.startswith(f"{expected}:")


def test_harmony_has_three_efforts_and_other_templates_get_any(template_of):
    for name, expected in (("harmony", "high:"), ("objects", "max:")):
        template = template_of("{{ reasoning_effort }}:" + OWN[name])
        assert template.render([QUESTION], variables={"reasoning_effort": "max"}).text.startswith(expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (OWN["first call only"], {"<|call|>"}),
        (OWN["tags"].replace("</s>", "{{ '<|observation|>' if m.tool_calls else '</s>' }}"), {"<|observation|>"}),
        (OWN["keys and values"], set()),
    ],
    ids=["harmony", "learnt", "none"],
)
def test_a_formats_own_end_tokens_stop_the_output(tiny_llama, tmp_path, source, expected):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    save_tokenizer(folder, source)
    processor = Processor(TextSettings(model=str(folder)))
    sampling = processor.sampling_writer.write(SamplingParams(), processor.tokenizer.vocab_size)
    assert set(map(processor.tokenizer.token_text, sampling.stop_tokens)) == {"</s>", *expected}


@pytest.mark.parametrize("name", ["tools in the first message", "a user's query"])
@pytest.mark.parametrize("rest", [[], [says("Hello.")], [calling(A), result(0, "a")]])
def test_a_template_that_needs_a_users_turn_gets_one(template_of, name, rest):
    def render(*messages):
        return template_of(OWN[name]).render(messages, tools=TOOLS).text

    system = [] if rest else [{"role": "system", "content": "Be brief."}]
    assert render(*system, *rest) == render(*system, {"role": "user", "content": "..."}, *rest)


def test_a_legacy_call_and_its_result_are_a_tools(render):
    legacy = {"role": "assistant", "function_call": A["function"]}
    prompt = render("objects", legacy, {"role": "function", "name": NAMES[0], "content": None})
    assert prompt == render("objects", calling(A), result(0, "a", content=""))
    with pytest.raises(InvalidRequestError, match="with a name"):
        render("objects", legacy | {"function_call": "auto"})


def test_a_template_that_refuses_every_probe_gets_one_call_a_message(template_of):
    check = "{{ raise_exception('no') if messages[0].role != 'system' or messages[2].tool_calls|length > 1 }}"
    messages = [{"role": "system", "content": "a"}, QUESTION, calling(A, B), result(0, "a"), result(1, "b")]
    prompt = template_of(check + OWN["objects"]).render(messages, tools=TOOLS).text
    assert in_order(prompt) == "call0 result0 call1 result1"


@pytest.mark.parametrize("role", ["user", "system"])
def test_a_turn_that_holds_results_is_closed_before_the_next(render, role):
    prompt = render("results within the turn", calling(A), result(0, "a"), {"role": role, "content": "Stop."})
    assert f"<|result|>result0_</s><|turn|>{role}:Stop." in prompt


def test_an_assistants_text_stays_before_its_calls_and_within_its_turn(render):
    loop = render("results within the turn", calling(A, content="Wait."), result(0, "a"))
    assert loop.endswith('<|turn|>assistant:Wait.<|a|>tool_a<|b|>{"x": "call0_"}<|c|><|result|>result0_')
    assert "assistant:So.\n\nYes.</s>" in render("results within the turn", says("So."), says("Yes."), QUESTION)
    assert "assistant\nWait.<|a|>tool_a<|b|>" in render("a text or calls", calling(A, content="Wait."))


@pytest.mark.parametrize("name", ["a loop over no tools", "mapped tools", "functions and a date"])
def test_a_template_gets_the_tools_as_it_takes_them(template_of, name):
    template = template_of(OWN[name])
    assert "Why?" in template.render([QUESTION]).text
    assert template.render([QUESTION], tools=TOOLS).text.count("tool_c") == 1


@pytest.mark.parametrize(
    "change", ["messages.append(1)", "messages.pop()", "[1].extend([1])", "[].append.__self__.x()"]
)
def test_a_template_can_only_append_to_its_own_lists_and_pop_from_them(template_of, change):
    template = template_of("{% set own = [] %}{{ own.append(1) }}{{ " + change + " if change }}{{ own }}")
    assert [template.render([QUESTION]).text for _ in range(2)] == ["None[1]"] * 2
    with pytest.raises(InvalidRequestError, match="unsafe"):
        template.render([QUESTION], variables={"change": True})


def test_a_loop_that_feeds_itself_runs_out_of_time(template_of):
    template = template_of("{% set own = [1] %}{% for each in own if change and own.append(each) %}{% endfor %}.")
    with pytest.raises(InvalidRequestError, match="takes more than"):
        template.render([QUESTION], variables={"change": True})


@pytest.fixture
def count_renderings(monkeypatch):
    def counted(template):
        monkeypatch.setattr(template, "_apply_template", counter := Mock(wraps=template._apply_template))
        return counter

    return counted


NO_DESCRIPTION = {"type": "function", "function": {"name": "bare", "parameters": SCHEMA}}


@pytest.mark.parametrize(
    ("need", "messages", "tools", "filled"),
    [
        (
            "{% for t in tools or [] %}{{ '' + t.function.description }}{% endfor %}",
            [],
            [NO_DESCRIPTION],
            '"description": ""',
        ),
        (
            "{% for m in messages if m.role == 'tool' %}{{ 'of ' + m.name }}{% endfor %}",
            [calling(A), result(0, "a")],
            TOOLS,
            "of tool_a",
        ),
        (
            "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.arguments.keys() and '' }}{% endfor %}",
            [calling({"function": {"name": "tool_a", "arguments": '{"x": "cu'}})],
            TOOLS,
            '{"arguments": "{',
        ),
    ],
    ids=["a description", "a result's name", "an object for broken arguments"],
)
def test_only_a_template_that_needs_a_field_gets_it_and_in_one_rendering(
    template_of, count_renderings, need, messages, tools, filled
):
    strict = template_of(need + OWN["objects"])
    renderings = count_renderings(strict)
    assert filled in strict.render([QUESTION, *messages], tools=tools).text
    assert renderings.call_count == 1
    assert filled not in template_of(OWN["objects"]).render([QUESTION, *messages], tools=tools).text


@pytest.mark.parametrize(("role", "expected"), [("user", "Look[picture]"), ("tool", "Look(picture)")])
def test_an_image_goes_in_as_a_part_only_where_the_template_writes_one(template_of, count_renderings, role, expected):
    parts = "{% for part in m.content %}{{ part.text or '[<i>]' * (m.role == 'user') }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    template = template_of(OWN["objects"].replace("{{ m.content }}", content))
    renderings = count_renderings(template)
    picture = SimpleNamespace(layout=SimpleNamespace(text="picture"))
    images = PromptImages([picture], SimpleNamespace(placeholder="<i>", in_text="(<i>)"), token_id=0, field="messages")
    messages = [QUESTION, calling(A), result(0, "a", role=role, content=["Look", IMAGE_PART])]
    assert expected in template.render(messages, tools=TOOLS, images=images).text
    assert renderings.call_count == 1


def random_conversation(chance):
    """Also the tool of each call, by the number that the call and its result share."""
    messages = [{"role": "system", "content": "Be brief."}] * chance.randrange(2)
    lone = {"role": "tool", "tool_call_id": "gone", "content": "Left over."}
    messages += chance.choice([[QUESTION], [QUESTION], [], [lone], [lone, says("Hello."), QUESTION]])
    names = []
    id_of = chance.choice([lambda n, _: f"toolu_{n:024}", lambda _, place: f"call_{place}", lambda n, _: f"id{n:07}"])

    def some(**fields):
        return {name: value for name, value in fields.items() if chance.random() < 0.5}

    for _ in range(chance.randint(1, 4)):
        numbers = range(len(names), len(names) + chance.randint(1, 3))
        names += [chance.choice(NAMES) for _ in numbers]
        ids = {n: id_of(n, place) for place, n in enumerate(numbers)}
        calls = [call(n, ids[n], names[n]) for n in numbers]
        if len(calls) == 1 and chance.random() < 0.5:
            messages.append({"role": "assistant", "function_call": calls[0]["function"]})
            messages.append({"role": "function", "name": names[-1], "content": f"result{numbers[0]}_"})
        else:
            messages.append(calling(*calls, **some(content="Wait.", reasoning="Hm.")))
            messages += [result(n, ids[n]) for n in chance.sample(numbers, len(numbers))]
        answer = says(None) | some(content=MENTION, reasoning="So.")
        reminder = {"role": "system", "content": "Go on."}
        messages += chance.choice([[], [QUESTION], [reminder], [answer, QUESTION], [answer, answer, QUESTION]])
    return messages, names


def check_pairs(prompt, names):
    """Each is there once, the nth result answers the nth call, and any name or id beside a result is its call's."""
    found = list(re.finditer(r"(call|result)(\d+)_", prompt))
    numbers = {kind: [int(each[2]) for each in found if each[1] == kind] for kind in ("call", "result")}
    assert numbers["call"] == numbers["result"] == list(range(len(names)))
    labels = {}
    for start, each in zip([0, *(each.end() for each in found)], found, strict=False):
        number = int(each[2])
        before = prompt[start : each.start()]
        its_names = re.findall(r"tool_[abc]\b", before)[-1:]
        its_ids = re.findall(r'functions\.\w+:\d+|"tool_call_id": "\d+"|(?<=\])[a-z0-9]{9}(?=\[)', before)[-1:]
        if each[1] == "call":
            assert its_names == [names[number]]
            labels[number] = its_ids
        else:
            assert its_names in ([], [names[number]])
            assert its_ids in ([], labels[number])


def reply_of(template, chance, number):
    """What the parsers make of a call in the model's own format, perhaps with a thought and a text."""
    chat = template.render([QUESTION], tools=TOOLS)
    whole = template.render([QUESTION, calling(call(number, "a" * 9, NAMES[0]))], False, tools=TOOLS).text
    stages = template.tool_format.stages(thinking=None, may_call=True)
    start = len(os.path.commonprefix([pieces_and_spaces(chat.text), pieces_and_spaces(whole)]))  # noqa: RUF071
    output = "".join(pieces_and_spaces(whole)[start:]).removesuffix("</s>")
    parser = MessageParser(stages, Message(dict.fromkeys(NAMES, SCHEMA), parallel_calls=True))
    (block,) = (block for block in blocks_of(parser.feed(output, is_last=True)) if block.kind == "call")
    made = {"id": "call_x7", "type": "function", "function": {"name": block.name, "arguments": block.text}}
    return calling(made, content=chance.choice([None, "Wait."]), reasoning=chance.choice([None, "Hm."]))


SOURCES = templates_to_try(OWN | BUILTIN)
ODD_TYPES = {"x": {"type": ["string", "null"]}, "y": {"type": "null"}, "z": {"type": "float"}}
ODD_TOOL = {
    "type": "function",
    "function": {"name": "odd", "description": "d", "parameters": {"properties": ODD_TYPES}},
}


def test_a_type_that_a_template_does_not_know_is_not_a_list_of_types(template_of):
    prompt = template_of(OWN["recursive types"]).render([QUESTION], tools=[ODD_TOOL]).text
    assert prompt.startswith("(string,any,)(any)(any)" + json.dumps([ODD_TOOL]))


@pytest.mark.parametrize("name", SOURCES)
def test_every_call_and_result_of_a_random_conversation_is_in_the_prompt_with_its_pair(template_of, name):
    template = template_of(SOURCES[name])
    for seed in range(25):
        chance = random.Random(seed)
        messages, names = random_conversation(chance)
        prompt = template.render(messages, tools=chance.choice([TOOLS, [*TOOLS, ODD_TOOL]])).text
        check_pairs(prompt, names)
        for text in ("Left over.", "Hello.", MENTION):
            assert prompt.count(text) == sum(message.get("content") == text for message in messages)
        messages += [reply_of(template, chance, number=len(names)), result(len(names), "call_x7")]
        check_pairs(template.render(messages, tools=TOOLS).text, [*names, NAMES[0]])


TAGS = TEMPLATES["tags with types"]
ODD_TEMPLATES = {
    "a thought in every answer": TAGS.replace(
        "<|turn|>{{ m",
        "{{ raise_exception('no') if m.role == 'assistant' and m.reasoning_content is undefined }}<|turn|>{{ m",
    ),
    "CDATA": TAGS.replace("{{ value if", "{{ '<![CDATA[' ~ value ~ ']]>' if '<' in value|string else value if"),
    "pythonic calls that it cannot write": (
        "{% if tools %}List of tools: [{{ tools|tojson }}]{% endif %}"
        "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    ),
}


@pytest.mark.parametrize("name", ODD_TEMPLATES)
def test_the_calls_in_an_odd_templates_prompt_are_read_back(template_of, name):
    template = template_of(ODD_TEMPLATES[name])
    made = {"id": "a", "function": {"name": NAMES[0], "arguments": '{"x": "a < b"}'}}
    text = template.render([QUESTION, calling(made)], False, tools=TOOLS).text.partition(QUESTION["content"])[2]
    stages = template.capabilities.tool_format.stages(thinking=None, may_call=True)
    blocks = blocks_of(MessageParser(stages, Message({NAMES[0]: SCHEMA}, parallel_calls=True)).feed(text, is_last=True))
    assert [(block.name, block.text) for block in blocks if block.kind == "call"] == [tuple(made["function"].values())]


@pytest.mark.parametrize("condition", ["add_generation_prompt", "enable_thinking", "schema.type == 'array'"])
def test_a_description_is_supplied_to_a_template_that_reads_it_only_at_times(template_of, condition):
    properties = "{% for tool in tools or [] %}{% for schema in tool.function.parameters.properties.values() %}"
    source = properties + "{% if " + condition + " %}{{ '(' + schema.description + ')' }}{% endif %}{% endfor %}"
    source += "{% endfor %}{% for message in messages %}{{ message.content }}{% endfor %}"
    parameters = {"type": "object", "properties": {"x": {"type": "array", "items": {"type": "integer"}}}}
    tool = {"type": "function", "function": {"name": "bare", "parameters": parameters}}
    assert template_of(source).render([QUESTION], variables={"enable_thinking": True}, tools=[tool]).text == "()Why?"


def test_a_format_is_not_inferred_from_a_sign_if_the_templates_calls_look_otherwise(template_of):
    odd = TEMPLATES["objects"].replace("<use>{", "<tool_call>{").replace("arguments|tojson", "arguments.values()|join")
    assert template_of(odd).capabilities.tool_format is None


def test_a_models_broken_template_is_named_as_the_cause(template_of):
    with pytest.raises(InvalidRequestError, match=r"template is broken at line 2.*--chat-template"):
        template_of("a\n{% if %}").render([QUESTION])


def test_one_pause_does_not_change_what_is_learnt_of_a_template(tmp_path, monkeypatch):
    clock = itertools.chain([0.0], itertools.repeat(1.0))
    monkeypatch.setattr(sandbox, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    _, template = load_template(tmp_path, OWN["objects"])
    assert template.render([QUESTION], add_generation_prompt=False).text == "<|turn|>user\nWhy?</s>"
