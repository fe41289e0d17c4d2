"""Passes the control state on among gateways, and brings the worker to that state. docs/training.md has the rules.

It does no I/O of its own and reads no clock. The worker has at most one command at a time.
"""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, get_args

from octavo_engine.links import wire
from octavo_engine.links.gateways import Gateway
from octavo_proto import HEARTBEAT_SECONDS
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import FLAGS_WEIGHTS, ControlState, Entries, model_key
from octavo_proto.steps import (
    CheckAdapter,
    Command,
    Done,
    DropWeights,
    MemoryTag,
    Sleep,
    StageWeights,
    SwapWeights,
    WakeUp,
    WorkerInfo,
)

log = logging.getLogger(__name__)

# In heartbeats. A gateway that is about to connect may have requests that need the worker as it is.
_GRACE = math.ceil(1.5 / HEARTBEAT_SECONDS)
_FIRST_RETRY = math.ceil(2 / HEARTBEAT_SECONDS)
_LONGEST_RETRY = math.ceil(300 / HEARTBEAT_SECONDS)

_Action = CheckAdapter | StageWeights | DropWeights | SwapWeights | Sleep | WakeUp
_RESETTING = (SwapWeights, Sleep, WakeUp)  # after these, nothing of the scheduler's holds


class Core(Protocol):
    """What the controller needs of its engine."""

    def is_idle(self) -> bool:
        """It has no request, and no step in flight."""

    def send_command(self, command: Command) -> None: ...

    def worker_reset(self, worker: WorkerInfo) -> None: ...

    def condition_changed(self) -> None: ...


class _Task(NamedTuple):
    action: _Action
    on_done: Callable[[Done], None]


class _Asked(NamedTuple):
    gateway: Gateway
    ask: pb.Ask
    epoch: int  # when it came


class Controller:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.state = ControlState()
        self._model = ""  # whose state it is; empty until a worker or a gateway has said
        self._epoch = 0  # counts the state's changes
        self._standings: dict[Gateway, pb.Standing | None] = {}  # of every open stream; None before its first
        self._for_worker: deque[_Asked] = deque()
        self._waits: list[_Asked] = []
        self._stager: Gateway | None = None  # whose change of weights is not yet decided
        self._grace = _GRACE
        self._retry_in = 0  # heartbeats, after a command of its own has failed
        self._next_retry = _FIRST_RETRY
        self._command_ids = itertools.count(1)
        self.condition = pb.Condition()
        self.detach()

    # What the core calls about its worker

    def attach(self, worker: WorkerInfo) -> None:
        model = model_key(worker.config_hash, worker.tokenizer_hash)
        if self._model not in ("", model):
            self.state = ControlState()
            self._standings = dict.fromkeys(self._standings)
        self._model = model
        self._worker: WorkerInfo | None = worker
        self._weights = pb.Weights(version=FLAGS_WEIGHTS.version, weights_hash=worker.weights_hash)
        self.condition = self._describe(worker)

    def detach(self) -> None:
        self._worker = None
        self._task: _Task | None = None
        self._weights = FLAGS_WEIGHTS  # that the worker has
        self._staged_hash = ""
        self._unreadable: set[int] = set()  # the stamps of old weights that it could not get back
        self._forget_problem()

    def serves(self, weights_stamp: int) -> bool:
        return not self.condition.is_resting and weights_stamp == self._weights.stamp

    def done(self, done: Done) -> None:
        task, self._task = self._task, None
        if done.worker:
            self._worker = done.worker
            self._core.worker_reset(done.worker)
        if task:
            task.on_done(done)

    def tick(self) -> None:
        self._grace = max(self._grace - 1, 0)
        self._retry_in = max(self._retry_in - 1, 0)

    def advance(self) -> None:
        """Do all that has become possible."""
        worker = self._worker
        if worker is None:
            return
        if self._task is None:
            self._task = self._next_asked_task() or self._next_own_task(worker)
            if self._task:
                self._core.send_command(Command(next(self._command_ids), self._task.action))
        if (condition := self._describe(worker)) != self.condition:
            self.condition = condition
            self._core.condition_changed()
        self._waits = [asked for asked in self._waits if not self._try_to_answer(asked, worker)]

    # What the core calls about a gateway's stream

    def open(self, gateway: Gateway) -> None:
        self._standings[gateway] = None

    def whole_state(self) -> pb.Control:
        return pb.Control(model=self._model, epoch=self._epoch, entries=self.state.entries, is_whole=True)

    def close(self, gateway: Gateway) -> None:
        if self._standings.pop(gateway, None):
            self._grace = _GRACE
        if self._stager is gateway:
            self._stager = None
        self._for_worker = deque(asked for asked in self._for_worker if asked.gateway is not gateway)
        self._waits = [asked for asked in self._waits if asked.gateway is not gateway]

    def receive(self, gateway: Gateway, message: pb.Control) -> None:
        if gateway not in self._standings or self._model not in ("", message.model):
            return
        self._model = message.model
        if news := self.state.merge(message.entries):
            self._pass_on(news)
        if message.HasField("standing"):
            self._standings[gateway] = message.standing
        for ask in message.asks:
            queue = self._waits if ask.HasField("until") else self._for_worker
            queue.append(_Asked(gateway, ask, self._epoch))

    def _pass_on(self, news: Entries) -> None:
        self._epoch += 1
        self._forget_problem()
        for gateway in self._standings:
            gateway.outbox.put(pb.EngineMessage(control=pb.Control(model=self._model, epoch=self._epoch, entries=news)))

    # What gateways ask for

    def _next_asked_task(self) -> _Task | None:
        while self._for_worker:
            asked = self._for_worker.popleft()
            ask = asked.ask
            if ask.HasField("check_adapter"):
                return _Task(CheckAdapter(wire.read_adapter(ask.check_adapter)), partial(self._relay, asked))
            if ask.HasField("stage"):
                self._stager = asked.gateway
                return _Task(StageWeights(ask.stage.source, ask.stage.revision), partial(self._relay, asked))
            if self._stager is asked.gateway:  # it has decided
                self._stager = None
        return None

    def _relay(self, asked: _Asked, done: Done) -> None:
        if asked.ask.HasField("stage") and not done.error:
            self._staged_hash = done.weights_hash
        self._answer(asked, error=done.error, weights_hash=done.weights_hash)

    def _answer(self, asked: _Asked, error: str = "", weights_hash: str = "") -> None:
        answer = pb.Answer(id=asked.ask.id, error=error, weights_hash=weights_hash)
        asked.gateway.outbox.put(pb.EngineMessage(control=pb.Control(model=self._model, answers=[answer])))

    def _try_to_answer(self, asked: _Asked, worker: WorkerInfo) -> bool:
        if not self._have_all_heard(asked.epoch):
            return False
        if asked.ask.until == pb.MILESTONE_RESTED:
            has_stopped = not self.state.pause or self._has_stopped()
            is_reached = has_stopped and set(worker.asleep) == self.state.asleep and not self._is_resetting
        elif asked.ask.until == pb.MILESTONE_SWAPPED:  # frozen requests put the swap off until they are resumed
            is_reached = self._weights.stamp == (self._target() if self.state.is_frozen else self.state.weights).stamp
        else:
            is_reached = True
        if is_reached or self._problem:
            self._answer(asked, error="" if is_reached else self._problem)
        return is_reached or bool(self._problem)

    # Following the state

    def _have_all_heard(self, epoch: int) -> bool:
        return all(standing and standing.epoch >= epoch for standing in self._standings.values())

    def _has_stopped(self) -> bool:
        """In a pause: no gateway will send another request."""
        return self._core.is_idle() and not any(standing and standing.is_busy for standing in self._standings.values())

    @property
    def _is_resetting(self) -> bool:
        return self._task is not None and isinstance(self._task.action, _RESETTING)

    def _wanted_weights(self) -> list[pb.Weights]:
        """The newest, and any that a request has begun on. A worker never goes back to older ones than it has."""
        in_use = [each for standing in self._standings.values() if standing for each in standing.old_weights]
        return [*filter(self._can_serve, in_use), self.state.weights]

    def _can_serve(self, old: pb.Weights) -> bool:
        can_be_had = bool(old.source) or old.weights_hash in ("", self._weights.weights_hash)
        return can_be_had and old.stamp >= self._weights.stamp and old.stamp not in self._unreadable

    def _target(self) -> pb.Weights:
        return min(self._wanted_weights(), key=lambda weights: weights.stamp)

    def _must_read(self, target: pb.Weights, worker: WorkerInfo) -> bool:
        is_at_hand = target.weights_hash in (worker.weights_hash, self._staged_hash)
        return target.stamp != self._weights.stamp and not is_at_hand

    def _next_own_task(self, worker: WorkerInfo) -> _Task | None:
        """It sleeps first and wakes last, so that it never reads weights again only to replace them."""
        if self._grace or self._retry_in or not (self._standings and self._have_all_heard(self._epoch)):
            return None
        pause = self.state.pause
        awake = set(get_args(MemoryTag)).difference(worker.asleep)
        if pause and awake & self.state.asleep and self._has_stopped():
            return self._own(Sleep(level=2 if pause.drops_weights else 1), "sleep")
        target = self._target()
        if self._must_read(target, worker):
            stage = StageWeights(target.source, target.revision)
            return None if self._stager else _Task(stage, partial(self._note_staged, target, self._epoch))
        if target.stamp != self._weights.stamp:
            if not self._core.is_idle():
                return None
            if target.weights_hash == self._staged_hash:  # even if they are equal, since their files are others
                return _Task(SwapWeights(), partial(self._note_swapped, target, self._epoch))
            self._adopt(target)
        upcoming = {each.weights_hash for each in self._wanted_weights() if each.stamp != self._weights.stamp}
        if self._staged_hash and not (self._stager or self._staged_hash in upcoming):
            self._staged_hash = ""
            return self._own(DropWeights(), "drop the staged weights")
        if tags := [tag for tag in worker.asleep if tag not in self.state.asleep]:
            return self._own(WakeUp(tags), "wake up")
        self._forget_problem()
        return None

    def _own(self, action: _Action, aim: str) -> _Task:
        epoch = self._epoch
        return _Task(action, lambda done: self._note_problem(epoch, aim, done.error) if done.error else None)

    def _note_staged(self, target: pb.Weights, epoch: int, done: Done) -> None:
        if not done.error:
            self._staged_hash = done.weights_hash
        if done.weights_hash == target.weights_hash:
            self._forget_problem()
            return
        aim = f"read the weights of version {target.version!r}"
        cause = done.error or f"the files in {target.source} have changed since the update"
        if target.stamp == self.state.weights.stamp:
            self._note_problem(epoch, aim, cause)
        else:
            log.warning("the worker could not %s, so it skips them: %s", aim, cause)
            self._unreadable.add(target.stamp)

    def _note_swapped(self, target: pb.Weights, epoch: int, done: Done) -> None:
        self._staged_hash = ""
        if done.error:
            self._note_problem(epoch, f"take the weights of version {target.version!r}", done.error)
        else:
            self._adopt(target)

    def _adopt(self, weights: pb.Weights) -> None:
        self._weights = weights
        log.info("the worker has the weights of version %r", weights.version)

    def _note_problem(self, epoch: int, aim: str, cause: str) -> None:
        """`epoch` is that of the attempt. One that the state has overtaken says nothing about the next."""
        log.error("the worker could not %s: %s", aim, cause)
        if epoch == self._epoch:
            self._problem = f"could not {aim}: {cause}"
            self._retry_in = self._next_retry
            self._next_retry = min(2 * self._next_retry, _LONGEST_RETRY)

    def _forget_problem(self) -> None:
        self._problem = ""
        self._retry_in = 0
        self._next_retry = _FIRST_RETRY

    def _describe(self, worker: WorkerInfo) -> pb.Condition:
        target = self._target()
        reading = f"is reading the weights of version {target.version!r}" if self._must_read(target, worker) else ""
        is_resting = bool(worker.asleep) or self._is_resetting
        return pb.Condition(weights=self._weights, is_resting=is_resting, problem=self._problem or reading)
