"""Requests with grammars through a runner and the real scheduler, in this process or as one of two ranks."""

import contextlib
import itertools
import json
import math
import time
import zlib
from collections import Counter, defaultdict, deque
from pathlib import Path
from unittest.mock import patch

import msgspec
import torch.distributed as dist

from octavo_engine.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import GrammarSource, Load, Sampling, ThinkingBudget
from octavo_worker.readouts import guides, masking
from octavo_worker.readouts.grammars import Parser
from tests.support import probes
from tests.support.outputs import each_output
from tests.support.shapes.basic import TOKENIZER_SIZE

END = 2
AMBIGUOUS = "start: e\ne: e e | /[a-zA-Z ]/"
WORDS = "start: /[a-z ]{300}/"


class Run:
    """An engine's part, with two steps in flight and the prefix cache on."""

    def __init__(self, worker, model, **capacity):
        self.runner, info = worker
        self.runner.reset()
        self.scheduler = Scheduler(msgspec.structs.replace(info.capacity, **capacity), prefix_caching=True)
        self.tokens = defaultdict(list)
        self.logprobs = defaultdict(list)
        self.failed = {}
        self.model_faults = []
        self.postponed = Counter()
        self.accepted = 0
        self._tokenizer = zlib.compress((Path(model) / "tokenizer.json").read_bytes())
        self._grammars = {}
        self._in_flight = deque()

    def add(self, request_id, max_tokens, grammar=None, prompt=(1, 270), output=(), call=None, tenant="", **fields):
        usual = {"temperature": 1.0, "seed": request_id, "logprobs": 0, "vocab_limit": TOKENIZER_SIZE}
        sampling = Sampling(**usual | ({"stop_tokens": [END]} if grammar else {}) | fields)
        request = Request(
            request_id, [*prompt, *output], len(prompt), len(prompt) + max_tokens, sampling, call=call, tenant=tenant
        )
        request.grammar = self._compiled(grammar) if grammar else 0
        self.tokens[request_id] = list(output)
        self.scheduler.add(request)
        return self

    def step(self):
        while len(self._in_flight) < 2 and (step := self.scheduler.schedule()):
            self._in_flight.append(self.runner.launch(step))
        result = self._in_flight.popleft().wait()
        self.postponed.update(result.postponed)
        self.accepted += result.accepted
        for request_id, reason in result.failed.items():
            if request_id in self.scheduler.requests:
                self.failed[request_id] = reason
                self.model_faults += [request_id] * (request_id in result.model_faults)
                self.scheduler.abort(request_id)
        for output in each_output(self.scheduler.update(result)):
            self.tokens[output.request_id].append(output.token)
            self.logprobs[output.request_id].append(output.logprobs.logprob)

    def finish(self, *request_ids):
        while self.scheduler.requests.keys() & request_ids if request_ids else self.scheduler.requests:
            self.step()
        return self

    def _compiled(self, lark):
        if lark not in self._grammars:
            self._grammars[lark] = len(self._grammars) + 1
            text = json.dumps({"grammars": [{"lark_grammar": lark}]})
            self.runner.resources.load(Load(self._grammars[lark], GrammarSource(text, b"key", self._tokenizer, [END])))
            while not (answers := self.runner.resources.take_loaded()):
                time.sleep(0.001)
            assert not answers[0].error
        return self._grammars[lark]


def erratic_masks(offset, every=4):
    """A stand-in for `Parser.next_mask` on a busy machine: some of a request's masks are late."""
    counts = defaultdict(lambda: itertools.count(offset))
    # Longer than a step waits even when it has no other work, as when the pool holds only one request.
    delay = 2 * (masking._PATIENCE_SECONDS + masking._IDLE_SECONDS)

    def next_mask(parser, next_mask=Parser.next_mask):
        time.sleep(delay * (next(counts[parser]) % every == 2))
        return next_mask(parser)

    return next_mask


def mixed_requests(run):
    run.add(0, 20, WORDS).add(1, 20, WORDS, bad_words=[[291], [292, 293]]).add(2, 20)
    return run.add(3, 20, thinking=ThinkingBudget(5, [7], [8, 9], starts_open=True))


@contextlib.contextmanager
def masks_in_time():
    """Meanwhile every step waits for all its masks, those of its draft tokens too, however busy the machine is."""
    with (
        patch.object(masking, "_PATIENCE_SECONDS", 60),
        patch.multiple(guides, _SLOW_SECONDS=math.inf, _DRAFT_SECONDS=math.inf),
    ):
        yield


def with_late_masks(model):
    """For each of two ranks: its tokens with masks in time, and then with masks that are late on it alone."""
    worker = probes.load(model, max_num_seqs=4)
    with masks_in_time():
        in_time = mixed_requests(Run(worker, model)).finish()
    with patch.object(Parser, "next_mask", erratic_masks(offset=dist.get_rank())):
        late = mixed_requests(Run(worker, model)).finish()
    return {"in time": in_time.tokens, "late": late.tokens, "postponed": late.postponed}
