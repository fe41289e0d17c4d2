import pytest

from octavo_api.settings import HttpSettings
from octavo_api.tenants import Tenants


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
