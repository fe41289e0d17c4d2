"""What the blocks of a Messages request become in its conversation."""

import pytest

from octavo_api.dialects.anthropic.reader import CountBody
from octavo_api.errors import InvalidRequestError

TOOLS = [{"name": "find"}, {"name": "sky", "defer_loading": True}, {"name": "now", "defer_loading": True}]
QUESTION = {"role": "user", "content": "oslo"}
CALLING = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {}}]}
TEXT = {"type": "text", "text": "It rains."}


def chat_of(*turns, **fields):
    return CountBody.model_validate({"messages": [QUESTION, *turns], "tools": TOOLS} | fields).conversation()


def result(*blocks):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}]}


def offered(*turns, **fields):
    return [tool.function.name for tool in chat_of(*turns, **fields).tools]


def change(kind, **tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


def test_a_deferred_tool_is_offered_once_it_is_referred_to():
    assert offered() == ["find"]
    assert offered(CALLING, result({"type": "tool_reference", "tool_name": "now"})) == ["find", "now"]
    assert offered(tool_choice={"type": "tool", "name": "sky"}) == ["find", "sky"]
    with pytest.raises(InvalidRequestError, match="'sea', which is not among the tools"):
        offered(CALLING, result({"type": "tool_reference", "tool_name": "sea"}))


def test_turns_add_and_remove_tools():
    changes = [
        change("tool_addition", type="tool_reference", name="sky"),
        change("tool_addition", type="tool_definition", definition={"name": "sea"}),
        change("tool_removal", type="tool_reference", name="find"),
    ]
    assert offered(*changes) == ["sky", "sea"]
    with pytest.raises(InvalidRequestError, match="hosts no tools"):
        offered(change("tool_addition", type="mcp_toolset_reference", server_name="s"))


def test_examples_join_the_description():
    (tool,) = chat_of(tools=[{"name": "sky", "description": "Weather.", "input_examples": [{"city": "ås"}]}]).tools
    assert tool.function.description == 'Weather.\nExample input: {"city":"ås"}'


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ({"type": "document", "source": {"type": "text", "data": "It rains."}, "title": "Oslo"}, "Title: Oslo\n"),
        ({"type": "document", "source": {"type": "content", "content": [TEXT]}, "context": "Old"}, "Context: Old\n"),
        ({"type": "search_result", "title": "Oslo", "source": "yr", "content": [TEXT]}, "Title: Oslo\nSource: yr\n"),
    ],
)
def test_a_document_is_its_labels_and_its_text(smol, block, text):
    def count(*turns):
        reply = smol.post("/v1/messages/count_tokens", {"messages": turns})
        assert reply.status_code == 200, reply.text
        return reply.json()

    plain = TEXT | {"text": text + "It rains."}
    assert count({"role": "user", "content": [block]}) == count({"role": "user", "content": [plain]})
    assert count(QUESTION, CALLING, result(block)) == count(QUESTION, CALLING, result(plain))
