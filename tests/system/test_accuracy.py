"""Published dense models against transformers."""

from tests.support.accuracy import assert_matches_transformers
from tests.support.servers import GPT2, SMOL


def test_smollm2(smol):
    assert_matches_transformers(smol, SMOL)


def test_gpt2(gpt2):
    assert_matches_transformers(gpt2, GPT2)


def test_gpt2_refuses_empty_prompts_and_chat(gpt2):
    assert {gpt2.post("/v1/completions", {"prompt": prompt}).status_code for prompt in ("", [], [[]])} == {400}
    reply = gpt2.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
    assert (reply.status_code, "--chat-template" in reply.text) == (400, True)
