"""The requests that both trees answer, and what it means for their answers to be the same."""

import re
from concurrent.futures import ThreadPoolExecutor

from checks.compat.client import Client

_HEXADECIMAL = re.compile(r"-?0x[0-9a-f.]+p[+-]\d+")  # how the client gives a float
_SMALLEST_VOCABULARY = 32  # that of the quantized samples
REPORTED = {"logprobs": 20, "return_token_ids": True, "return_tokens_as_token_ids": True}
EVERY_PARAMETER = {
    "seed": 7,
    "temperature": 1.3,
    "top_k": 24,
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.4,
    "logit_bias": {"5": 1.5, "9": -2.0},
}


def _prompt(length: int) -> list[int]:
    return [3 + (place * place + place // 5) % (_SMALLEST_VOCABULARY - 3) for place in range(length)]


def _completion(prompt_length: int, **fields: object) -> dict:
    return {"prompt": _prompt(prompt_length), "max_tokens": 24, "ignore_eos": True} | REPORTED | fields


# Each parameter is also alone, since among the others a filter may never bind.
SAMPLING = {
    # Longer than the window, a step, and the ropes' original context.
    "greedy": _completion(200, temperature=0, prompt_logprobs=20),
    "one token": _completion(1, temperature=0),
    "seeded": _completion(17, seed=1, n=2),
    "temperature": _completion(16, seed=2, temperature=0.6),
    "top_k": _completion(15, seed=3, top_k=3),
    "top_p": _completion(33, seed=4, top_p=0.5),
    "min_p": _completion(5, seed=5, min_p=0.4),
    "repetition_penalty": _completion(9, temperature=0, repetition_penalty=1.7),
    "frequency_penalty": _completion(9, temperature=0, frequency_penalty=0.8),
    "presence_penalty": _completion(9, temperature=0, presence_penalty=1.5),
    "logit_bias": _completion(7, seed=6, logit_bias={"4": 5.0, "11": 4.0}),
    # The bias would end it at once, with the end token.
    "min_tokens": _completion(7, seed=8, min_tokens=6, logit_bias={"2": 100.0}, ignore_eos=False),
    "stop_token_ids": _completion(7, seed=9, min_tokens=3, logit_bias={"6": 100.0}, stop_token_ids=[6]),
    "allowed_token_ids": _completion(7, seed=10, allowed_token_ids=[4, 8, 15, 16, 23]),
    "every parameter": _completion(70, **EVERY_PARAMETER, min_tokens=4, prompt_logprobs=2),
}

# Triton's interpreter takes seconds for each step.
BRIEF = {"every parameter": _completion(7, **EVERY_PARAMETER, max_tokens=2, min_tokens=2, prompt_logprobs=20)}

_SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}
# These need a tokenizer that can spell.
TEXT = {
    "regex": {"prompt": "a list:", "seed": 11, "structured_outputs": {"regex": "([a-m]{3},){4}"}} | REPORTED,
    "schema": {"prompt": "a", "seed": 12, "max_tokens": 40, "structured_outputs": {"json": _SCHEMA}} | REPORTED,
    "stop": {"prompt": "a", "seed": 13, "max_tokens": 200, "stop": ["e", "t"], "echo": True} | REPORTED,
    "chat": {
        "messages": [{"role": "user", "content": "Monday, Tuesday"}],
        "seed": 14,
        "max_tokens": 24,
        "logprobs": True,
        "top_logprobs": 5,
        "return_token_ids": True,
    },
}


def answer(client: Client, workload: dict[str, dict]) -> dict[str, list[dict]]:
    """The choices of each request. They are sent together, so that they share steps."""
    with ThreadPoolExecutor(len(workload)) as pool:
        answers = dict(zip(workload, pool.map(client.choices, workload.values()), strict=True))
    for name, choices in answers.items():
        assert choices[0]["token_ids"] and choices[0]["logprobs"], f"{name} gave nothing to compare"
    return answers


def _are_close(old: object, new: object, tolerance: float) -> bool:
    are_floats = all(isinstance(value, str) and _HEXADECIMAL.fullmatch(value) for value in (old, new))
    return are_floats and abs(float.fromhex(old) - float.fromhex(new)) < tolerance


def differences(old: object, new: object, place: str = "", tolerance: float = 0.0) -> list[str]:
    """Where `new` does not say what `old` says. A reply may gain fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, "(missing)")) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = [(index, value, new[index]) for index, value in enumerate(old)]
    else:
        is_same = old == new or _are_close(old, new, tolerance)
        return [] if is_same else [f"{place}: {old!s:.200} became {new!s:.200}"]
    return [found for key, before, after in pairs for found in differences(before, after, f"{place}/{key}", tolerance)]


def assert_same(old: object, new: object, tolerance: float = 0.0) -> None:
    found = differences(old, new, tolerance=tolerance)
    if found:
        raise AssertionError("\n".join([f"{len(found)} values differ from the release's:", *found[:10]]))
