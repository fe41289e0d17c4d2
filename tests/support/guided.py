"""Requests with grammars through a runner and the real scheduler, in this process or as one of two ranks."""

import json
import os
import random
import subprocess
import sys
import time
import zlib
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import msgspec
import torch.distributed as dist

from octavo_engine.scheduling.request import Request
from octavo_engine.scheduling.scheduler import Scheduler
from octavo_proto.steps import GrammarSource, Load, Sampling, ThinkingBudget
from octavo_worker.parallel import collectives
from octavo_worker.parallel.shard import Shard
from octavo_worker.readouts.grammars import Parser
from octavo_worker.step import masking
from tests.support import in_process, probes
from tests.support.outputs import each_output
from tests.support.tiny_models import TOKENIZER_SIZE

END = 2
AMBIGUOUS = "start: e\ne: e e | /[a-zA-Z ]/"
WORDS = "start: /[a-z ]{300}/"


class Run:
    """An engine's part, with two steps in flight and the prefix cache on."""

    def __init__(self, worker, model, may_postpone=True, **capacity):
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


def erratic_masks(seed):
    """A stand-in for `Parser.next_mask` on a busy machine: one mask in four is late."""
    chance = random.Random(seed)
    # Longer than a step waits even when it has no other work, as when the pool holds only one request.
    delay = 2 * (masking._PATIENCE_SECONDS + masking._IDLE_SECONDS)

    def next_mask(parser, next_mask=Parser.next_mask):
        time.sleep(delay * (chance.random() < 0.25))
        return next_mask(parser)

    return next_mask


def mixed_requests(run):
    run.add(0, 40, WORDS).add(1, 40, WORDS, bad_words=[[291], [292, 293]]).add(2, 40)
    return run.add(3, 20, thinking=ThinkingBudget(5, [7], [8, 9], starts_open=True))


def on_two_ranks(model, folder):
    """Each rank's tokens for `mixed_requests`, with masks in time and then with masks that are late on it alone."""
    ranks = [subprocess.Popen([sys.executable, "-m", __name__, str(rank), model, folder]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"results-{rank}").read_text()) for rank in range(2)]


def _run_rank(rank, model, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = collectives._interface_of("127.0.0.1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    collectives.connect = lambda *_: None
    stand_in = SimpleNamespace(
        shard=Shard(rank, 2), machine=Shard(rank, 2), local_rank=rank, local_size=2, lasting_folder=None
    )
    in_process.Group = lambda _: stand_in
    worker = probes.load(model, cpu_threads=1, max_num_seqs=4)
    in_time = mixed_requests(Run(worker, model, may_postpone=False)).finish()
    Parser.next_mask = erratic_masks(seed=rank)
    late = mixed_requests(Run(worker, model)).finish()
    results = {"in time": in_time.tokens, "late": late.tokens, "postponed": late.postponed}
    (folder / f"results-{rank}").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
