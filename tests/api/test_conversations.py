"""Whatever an SDK can send reaches the prompt, under templates with the traits of published ones."""

import json
import re
from types import SimpleNamespace

import pytest

from octavo_api.images.prompts import PromptImages
from octavo_api.text.image_parts import IMAGE_PART
from tests.support.templates import STRICT_TEMPLATES, TEMPLATES, load_template

OWN = TEMPLATES | STRICT_TEMPLATES
NAMES = ["tool_a", "tool_b", "tool_c"]
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": name, "description": "d", "parameters": SCHEMA}} for name in NAMES]
QUESTION = {"role": "user", "content": "Why?"}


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
