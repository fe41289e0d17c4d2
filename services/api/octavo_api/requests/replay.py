"""What lets a client have the same tokens again: a request's seed, and a fingerprint of all else that decides them."""

import hashlib
import json
from functools import lru_cache

# They are exact in JavaScript, and few enough that a seed from elsewhere is hardly ever one of them.
DRAWN_SEEDS = range(9 * 10**15, 2**53)
MIXED = "mixed"  # the fingerprint of outputs from replicas that compute differently


def seeds_of_choices(seed: int, n: int, place: int = 0) -> list[int]:
    """For the prompt at `place` in its call. The first choice uses the seed itself, so it does not depend on `n`.

    All prompts of a call have one seed. A drawn one varies with their place, or equal prompts would get equal outputs.
    """
    first = _derived(f"{seed} prompt {place}") if place and seed in DRAWN_SEEDS else seed % 2**64
    return [first, *(_derived(f"{first} {index}") for index in range(1, n))]


def _derived(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def digest_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


@lru_cache(maxsize=256)
def fingerprint_of(of_gateway: str, of_replica: str) -> str:
    return f"fp_{digest_of(of_gateway, of_replica)[:20]}"


def merged(first: str | None, second: str | None) -> str | None:
    """The fingerprint of two outputs together. One that has not begun has None."""
    return MIXED if first and second and first != second else first or second
