"""What to do about a model's replicas. No I/O: a snapshot goes in, and a count and pods to delete come out.

Engine i owns worker group i: the worker pods i*k to i*k+k-1.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    ready: bool
    outdated: bool  # made from an earlier template
    terminating: bool
    stranded: bool = False  # it should be gone, and its node has stopped reporting
    writes_to_claim: bool = False

    @property
    def serving(self) -> bool:
        return self.ready and not self.terminating


@dataclass(frozen=True)
class Workload:
    """A StatefulSet."""

    name: str
    replicas: int
    observed: bool  # its controller has seen the latest spec, so `outdated` can be believed
    pods: Mapping[int, Pod]
    partition: int = 0  # pods below this ordinal are left out of an upgrade

    def serving(self, ordinal: int) -> bool:
        return ordinal in self.pods and self.pods[ordinal].serving


@dataclass(frozen=True)
class Handover:
    """The gateways during an upgrade across a change of protocol, whose steps are in handover.py."""

    deployment: str
    is_paused: bool  # no new gateway starts
    keeps_old_gateways: bool  # even once new ones are ready
    has_old_gateway: bool  # one that runs, if only to finish its streams
    has_new_gateway: bool  # one that takes traffic
    has_all_holds: bool = True  # Helm sets them one model after another


@dataclass(frozen=True)
class Model:
    """The replicas of one of a release's models."""

    engines: Workload
    workers: Workload
    group_size: int
    name: str | None = None  # as the gateways' metrics have it; None stands for all of their models
    quiet_seconds: float | None = None  # after which the replicas go; None if the scaler never removes them
    wake_replicas: int = 0  # the fewest while awake; 0 if the scaler never wakes them
    has_hold: bool = False  # a handover keeps some of its replicas old

    def group_serving(self, group: int) -> bool:
        return all(self.workers.serving(group * self.group_size + node) for node in range(self.group_size))


@dataclass(frozen=True)
class Release:
    models: Sequence[Model]
    problems: Sequence[str] = ()  # why a model is left out, as it is for a moment while Helm adds or removes it
    handover: Handover | None = None


class Demand(NamedTuple):
    """What one gateway says of one model."""

    held: float  # requests that wait for a replica
    idle_seconds: float


def engine_count(model: Model, gateways: Sequence[Demand | None], is_handover: bool = False) -> int:
    """Zero, or at least `wake_replicas`. An HPA leaves zero alone, and has all other counts. None did not answer."""
    engines, quiet_seconds = model.engines, model.quiet_seconds
    if quiet_seconds is None:  # they may have been asleep when sleeping was turned off
        return engines.replicas or model.wake_replicas
    if not engines.replicas:
        return model.wake_replicas if any(gateway and gateway.held for gateway in gateways) else 0
    is_quiet = bool(gateways) and all(gateway and gateway.idle_seconds >= quiet_seconds for gateway in gateways)
    has_started = any(pod.serving for pod in engines.pods.values())  # or a failed install would look like a sleep
    # In a handover, an old gateway could wake only new replicas, which it cannot use.
    may_sleep = has_started and not is_handover
    return 0 if is_quiet and may_sleep else max(engines.replicas, model.wake_replicas)


def stranded_pods(model: Model) -> list[Pod]:
    return [pod for workload in (model.engines, model.workers) for pod in workload.pods.values() if pod.stranded]


def pods_to_forget(model: Model) -> list[Pod]:
    """Those that may be replaced although they might still run.

    Gateways find engines by address, and a worker takes one engine at a time, so a second copy does no harm unless both
    write to one volume.
    """
    return [pod for pod in stranded_pods(model) if not pod.writes_to_claim]


def worker_count(model: Model) -> int:
    """A group stays for as long as its engine's pod exists, since until then the engine may be draining."""
    engines = model.engines
    return max(engines.replicas, max(engines.pods, default=-1) + 1) * model.group_size


def outdated_groups(model: Model) -> dict[int, list[Pod]]:
    """The pods yet to be replaced, by group. Groups that are about to be removed need no upgrade."""
    groups = defaultdict(list)
    for ordinal, pod in sorted(model.workers.pods.items()):
        group = ordinal // model.group_size
        if pod.outdated and not pod.terminating and group < model.engines.replicas:
            groups[group].append(pod)
    return dict(groups)


def pods_to_replace(model: Model) -> list[Pod]:
    """The outdated pods to delete now. At most one working group is ever down for an upgrade."""
    engines, workers = model.engines, model.workers
    outdated = outdated_groups(model)
    replicas = range(engines.partition, engines.replicas)  # an engine that stays old needs its old workers
    if not (outdated and engines.observed and workers.observed):
        return []

    down = [group for group in replicas if not model.group_serving(group)]
    if down:
        # Replacing these costs nothing, and is how a bad upgrade gets rolled back. The others wait for them.
        return [pod for group in down for pod in outdated.get(group, ())]

    if any(pod.terminating for pod in engines.pods.values()):
        return []
    # A replica whose engine is restarting is out of service anyway, so this is its turn.
    idle = [group for group in replicas if not engines.serving(group)]
    if idle:
        return next((outdated[group] for group in reversed(idle) if group in outdated), [])
    if any(pod.outdated for pod in engines.pods.values()):
        return []  # the engines' own rollout is about to take a replica down, or waits at its partition
    return next((outdated[group] for group in reversed(replicas) if group in outdated), [])
