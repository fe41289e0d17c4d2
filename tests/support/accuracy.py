"""A server against transformers, with requests of mixed lengths in flight together."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.tiny_models import reference_logprobs

STORY = "The ferry left at dawn, and by noon the islands were a grey line behind it. "
PROMPTS = ["The", "def fibonacci(n):", "Water boils at a temperature of", STORY * 2, STORY * 9, STORY * 35]


def assert_matches_transformers(server, model):
    def complete(prompt, max_tokens):
        fields = {"logprobs": 5, "return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
        return server.complete(prompt, temperature=0, max_tokens=max_tokens, **fields)["choices"][0]

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        choices = list(pool.map(complete, PROMPTS, [40, 32, 9, 24, 16, 12]))
    references = reference_logprobs(model, [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices])
    worst = 0.0
    for choice, reference in zip(choices, references, strict=True):
        steps = reference[len(choice["prompt_token_ids"]) - 1 : -1]
        assert choice["token_ids"] == steps.argmax(-1).tolist()
        for step, top in zip(steps, choice["logprobs"]["top_logprobs"], strict=True):
            worst = max(worst, *(abs(step[int(name.split(":")[1])] - value) for name, value in top.items()))
    print(f"{model}: logprobs differ by at most {worst:.1e}")
    assert worst < 1e-3
