"""A request's salt, which decides whose cached prefixes, encoded images and compiled grammars it can hit."""

import hashlib

# No text has this byte in UTF-8, so a client of a gateway with no keys cannot spell a tenant's salt.
_SCOPED = b"\xff"


def scoped_salt(scope: bytes, cache_salt: str) -> bytes:
    """`scope` is the tenant's, and is empty where there are no keys. `cache_salt` divides it further."""
    salt = cache_salt.encode(errors="replace")
    return _SCOPED + hashlib.sha256(scope + salt).digest() if scope else salt


def salted_grammar(grammar: str, salt: bytes) -> str:
    """An engine keeps compiled grammars by their text, a JSON object, in which llguidance skips an unknown key."""
    if not grammar or not salt:
        return grammar
    return f'{{"salt": "{hashlib.sha256(salt).hexdigest()}", {grammar.removeprefix("{")}'
