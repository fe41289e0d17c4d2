import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from octavo_api.generation.async_llm import AsyncLLM
from octavo_api.generation.call import Call
from octavo_api.generation.chat import prepare_chat
from octavo_api.generation.conversation import Conversation
from octavo_api.generation.processor import Processor
from octavo_api.requests.prepared import Limits
from octavo_api.settings import HttpSettings, TextSettings
from octavo_api.tenants import Claim, Tenants
from tests.support import pictures


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_tenant_hits_only_its_own_prefixes_and_those_of_tenants_joined_to_it(reciter, path):
    def hits(key, **fields):
        text = f"{path} is the secret of one tenant, and fills some blocks"
        body = {"prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 1, **fields}
        reply = reciter.post(path, body, headers={"x-api-key": key})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [hits(key) for key in ("unused", "unused", "ann", "bob", "team")] == [False, True, False, True, False]
    assert [hits(key, cache_salt="s") for key in ("ann", "bob", "unused")] == [False, True, False]


def test_a_keys_cache_follows_the_key_and_not_its_place():
    def scopes(*keys):
        return [tenant.cache_scope for tenant in Tenants(HttpSettings(api_key=list(keys))).all()]

    first, second = scopes("a", "b")
    assert first != second
    assert scopes("b", "a") == [second, first]


def test_replicas_know_a_tenants_image_and_grammar_by_keys_of_its_own(tmp_path):
    pictures.save_vision_model(tmp_path, "qwen3_vl")
    limits = Limits(max_model_len=512, vocab_size=4096, max_requests=1, schedules_by_priority=False)
    stand_in_fleet = MagicMock(limits=AsyncMock(return_value=limits))
    llm = AsyncLLM(Processor(TextSettings(model=str(tmp_path))), stand_in_fleet)
    entries = {name: {"api_key": name, "shared_cache": "team"} for name in ("ann", "bob")} | {"eve": {"api_key": "eve"}}
    tenants = Tenants(HttpSettings(tenants=entries))

    def sent(key, **fields):
        chat = Conversation(messages=pictures.asking(pictures.noise(40, 40)), guided_regex="a", **fields)
        call = Call(llm, model="m", claim=Claim(tenants.find(f"Bearer {key}")))
        (request,) = asyncio.run(prepare_chat(call, chat, id_prefix="")).requests
        return request.message

    messages = [sent("ann"), sent("bob"), sent("eve"), sent("eve", cache_salt="s")]
    for keys in ([each.images[0].digest for each in messages], [each.grammar for each in messages]):
        assert list(map(keys.index, keys)) == [0, 0, 2, 3]
