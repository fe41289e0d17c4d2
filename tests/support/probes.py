"""What the model tests ask of a loaded worker. Arguments and results are JSON, so that ranks can run them too."""

import time
from collections import deque
from pathlib import Path

import msgspec

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import AdapterSource, Image, ImageSource, Load, Sampling
from octavo_runtime.adapters import AdapterFiles
from octavo_runtime.settings import ModelSource
from tests.support import in_process
from tests.support.outputs import each_output

FLAGS = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": "4M", "max_num_seqs": 3}


def load(model, loader=in_process.load, **flags):
    """On one thread, since a tiny model's second mostly spins. It speculates only if it is told to."""
    return loader(model, **FLAGS | {"cpu_threads": 1, "speculative_config": "none"} | flags)


def load_executor(model, **flags):
    return load(model, in_process.load_executor, **flags)


def by_token_id(logprobs):
    return [value for _, value in sorted(zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True))]


def next_logprobs(model, tokens, **flags):
    """Of every token id, after `tokens`."""
    worker = load(model, **flags)
    ((output,),) = in_process.generate(worker, [(tokens, 1, Sampling(logprobs=worker[1].vocab_size))])
    return by_token_id(output.logprobs)


def _load(runner, message):
    runner.resources.load(message)
    while runner.resources.unreported:
        assert not [answer.error for answer in runner.resources.take_loaded() if answer.error]
        time.sleep(0.001)
    return message.id


def _load_images(runner, images):
    """Each has the fields of `Image`, and a `path` in place of the id."""
    placed = []
    for number, image in enumerate(images, start=100):
        size = len(image["starts"]) * image["run_length"]
        _load(runner, Load(number, ImageSource(data=Path(image["path"]).read_bytes(), num_tokens=size)))
        placed.append(
            Image(id=number, starts=image["starts"], run_length=image["run_length"], columns=image["columns"])
        )
    return placed


def _load_adapter(runner, number, folder):
    if folder is None:
        return 0
    digest = AdapterFiles.open(str(folder), ModelSource(model="unused")).digest()
    return _load(runner, Load(number, AdapterSource(digest=digest, source=str(folder), revision="")))


def trace(
    worker, prompt, new_tokens, allowed=(), output=(), others=(), budget=None, cached=False, images=(), adapters=()
):
    """A request's tokens, and the logprobs of every token id after each of them but the last.

    It resumes after `output`, whose logprobs are left out. The prompts in `others` are queued around it. If
    `cached`, the same prompt has run before it, and its own is not scored. The first of `adapters` is its own,
    and the rest are the others'.
    """
    runner, info = worker
    runner.reset()
    capacity = msgspec.structs.replace(info.capacity, max_num_batched_tokens=budget) if budget else info.capacity
    scheduler = Scheduler(capacity, prefix_caching=cached)
    adapter, *other_adapters = [_load_adapter(runner, *each) for each in enumerate(adapters, start=1)] or [0]
    loaded = {"images": _load_images(runner, images), "adapter": adapter}
    if cached:
        _run(runner, scheduler, [Request(-1, list(prompt), len(prompt), len(prompt) + 1, Sampling(), **loaded)])
    everything = {"logprobs": info.vocab_size, "prompt_logprobs": None if cached else info.vocab_size}
    sampling = Sampling(seed=7, temperature=1.5, allowed_tokens=list(allowed), **everything)
    ours = Request(1, [*prompt, *output], len(prompt), len(prompt) + new_tokens, sampling, **loaded)
    ours.scored = None if cached else 1
    requests = [Request(2 * n, list(p), len(p), len(p) + new_tokens, Sampling()) for n, p in enumerate(others)]
    for request, its_adapter in zip(requests, other_adapters, strict=False):
        request.adapter = its_adapter
    logprobs = _run(runner, scheduler, sorted([ours, *requests], key=lambda request: request.id))
    assert bool(ours.cached_tokens) == cached
    return {"tokens": ours.tokens, "logprobs": logprobs}


def two_turns(worker, prompt, new_tokens, sampling):
    """The tokens of a request whose prompt is an earlier request's, with its answer, and how many were cached."""
    runner, info = worker
    runner.reset()
    scheduler = Scheduler(info.capacity, prefix_caching=True)
    for turn in range(2):
        request = Request(turn, list(prompt), len(prompt), len(prompt) + new_tokens, sampling)
        _run(runner, scheduler, [request])
        prompt = request.tokens
    return {"tokens": request.tokens, "cached_tokens": request.cached_tokens}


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


def _chunk_tokens(prompt_length, capacity):
    """Fewer than the runner holds, so that the chunks end elsewhere than they do alone. An image stays whole."""
    return max(min(prompt_length // 3 + 1, capacity.max_num_batched_tokens - 1), capacity.longest_run)


def traces(model, prompt, new_tokens, allowed, every_way, flags, **loaded):
    """Of one request alone and, if `every_way`, also batched, chunked, cached, and resumed before its last token."""
    worker = load(model, **{"cpu_threads": 2} | flags)
    request = {"prompt": prompt, "new_tokens": new_tokens, "allowed": allowed, **loaded}
    found = {"alone": trace(worker, **request)}
    if every_way:
        others = [prompt[:1], prompt[: len(prompt) // 2 : -1]]
        found["batched"] = trace(worker, **request, others=others)
        found["chunked"] = trace(worker, **request, budget=_chunk_tokens(len(prompt), worker[1].capacity))
        capacity = worker[1].capacity
        # A snapshot is taken 8 tokens before the prompt's end, and not within its first 32.
        if len(prompt) >= (max(capacity.block_size, 32) + 8 if capacity.state_blocks else capacity.block_size + 1):
            found["cached"] = trace(worker, **request, cached=True)
        found["resumed"] = trace(worker, **request, output=found["alone"]["tokens"][len(prompt) : -1])
    return found


def assert_same_every_way(found):
    alone = found["alone"]
    assert found["batched"] == alone
    assert found["chunked"] == alone
    if cached := found.get("cached"):
        assert cached == {"tokens": alone["tokens"], "logprobs": alone["logprobs"][-len(cached["logprobs"]) :]}
    assert found["resumed"]["tokens"] == alone["tokens"]
    *of_prompt, of_last_token = found["resumed"]["logprobs"]
    assert of_prompt == alone["logprobs"][: len(of_prompt)]
    assert of_last_token == alone["logprobs"][-1]
