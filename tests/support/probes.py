"""What the model tests ask of a loaded worker. Arguments and results are JSON, so that ranks can run them too."""

from collections import deque

import msgspec

from octavo_engine.scheduling.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import Sampling
from tests.support import in_process
from tests.support.outputs import each_output

FLAGS = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": "4M", "max_num_seqs": 3}


def load(model, **flags):
    return in_process.load(model, **FLAGS | flags)


def by_token_id(logprobs):
    return [value for _, value in sorted(zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True))]


def next_logprobs(model, tokens, **flags):
    """Of every token id, after `tokens`."""
    worker = load(model, **flags)
    ((output,),) = in_process.generate(worker, [(tokens, 1, Sampling(logprobs=worker[1].vocab_size))])
    return by_token_id(output.logprobs)


def _trace(worker, prompt, new_tokens, allowed=(), output=(), others=(), budget=None, cached=False):
    """A request's tokens, and the logprobs of every token id after each of them but the last.

    It resumes after `output`, whose logprobs are left out. The prompts in `others` are queued around it. If
    `cached`, the same prompt has run before it, and its own is not scored.
    """
    runner, info = worker
    runner.reset()
    capacity = msgspec.structs.replace(info.capacity, max_num_batched_tokens=budget) if budget else info.capacity
    scheduler = Scheduler(capacity, prefix_caching=cached)
    if cached:
        _run(runner, scheduler, [Request(-1, list(prompt), len(prompt), len(prompt) + 1, Sampling())])
    everything = {"logprobs": info.vocab_size, "prompt_logprobs": None if cached else info.vocab_size}
    sampling = Sampling(seed=7, temperature=1.5, allowed_tokens=list(allowed), **everything)
    ours = Request(1, [*prompt, *output], len(prompt), len(prompt) + new_tokens, sampling)
    ours.scored = None if cached else 1
    requests = [Request(2 * n, list(p), len(p), len(p) + new_tokens, Sampling()) for n, p in enumerate(others)]
    logprobs = _run(runner, scheduler, sorted([ours, *requests], key=lambda request: request.id))
    assert bool(ours.cached_tokens) == cached
    return {"tokens": ours.tokens, "logprobs": logprobs}


def _run(runner, scheduler, requests):
    """Returns the logprobs that they asked for."""
    for request in requests:
        scheduler.add(request)
    logprobs = []
    in_flight = deque()
    while scheduler.requests:
        while len(in_flight) < 2 and (step := scheduler.schedule()):
            in_flight.append(runner.launch(step))
        result = in_flight.popleft().wait()
        logprobs += [by_token_id(entry) for scores in result.prompt_logprobs for entry in scores.tokens]
        logprobs += [by_token_id(each.logprobs) for each in each_output(scheduler.update(result)) if each.logprobs]
    return logprobs


def traces(model, prompt, new_tokens, allowed, every_way, flags):
    """Of one request alone and, if `every_way`, also batched, chunked, cached, and resumed before its last token."""
    worker = load(model, **flags)
    request = {"prompt": prompt, "new_tokens": new_tokens, "allowed": allowed}
    found = {"alone": _trace(worker, **request)}
    if every_way:
        others = [prompt[:1], prompt[: len(prompt) // 2 : -1]]
        found["batched"] = _trace(worker, **request, others=others)
        found["chunked"] = _trace(worker, **request, budget=len(prompt) // 3 + 1)
        if len(prompt) >= 40:
            found["cached"] = _trace(worker, **request, cached=True)
        found["resumed"] = _trace(worker, **request, output=found["alone"]["tokens"][len(prompt) : -1])
    return found
