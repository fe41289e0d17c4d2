"""The order of an upgrade across a change of protocol. No I/O: a snapshot goes in, and the next step comes out.

A gateway can use only the replicas of its own protocol, so the chart begins such an upgrade with three holds:

- Each model's StatefulSet of engines has a partition, which keeps the lower half of the replicas old.
- The gateways' Deployment is paused, so no new gateway starts.
- Its `minReadySeconds` is decades long, so a new gateway takes traffic without ending an old one.

Kubernetes upgrades the upper half by itself. The steps then lift the holds, and never set one. So a scaler that
restarts goes on where the last one was, and a rollback before the first step leaves nothing behind.
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from octavo_scaler.plan import Handover, Model


class Step(Enum):
    START_NEW_GATEWAYS = "starting the new gateways"
    STOP_OLD_GATEWAYS = "stopping the old gateways"
    FINISH = "upgrading the remaining replicas"


_GATEWAYS_STEPS = (Step.START_NEW_GATEWAYS, Step.STOP_OLD_GATEWAYS)


class KeepOld(NamedTuple):
    """The step that lowers the partition."""

    replicas: int


def next_steps(handover: Handover, models: Sequence[Model]) -> list[tuple[Step | KeepOld, str]]:
    """Each with the workload that it changes. The gateways serve all models, so their steps wait for every one."""
    wanted = {model.engines.name: next_step(handover, model) for model in models if model.has_hold}
    for step in _GATEWAYS_STEPS:
        if handover.has_all_holds and set(wanted.values()) == {step}:
            return [(step, handover.deployment)]
    return [(step, engines) for engines, step in wanted.items() if step and step not in _GATEWAYS_STEPS]


def next_step(handover: Handover, model: Model) -> Step | KeepOld | None:
    """What one model is ready for. None while there is something to wait for."""
    engines = model.engines
    if not engines.observed:
        return None
    count = engines.replicas
    smaller_half = count // 2
    larger_half = count - smaller_half
    if engines.partition > larger_half:  # an autoscaler has removed replicas
        return KeepOld(larger_half)

    # Each pod has its own probe, so an engine can show as ready while its workers do not.
    num_new = sum(pod.serving and not pod.outdated and model.group_serving(i) for i, pod in engines.pods.items())
    if handover.is_paused:
        return Step.START_NEW_GATEWAYS if num_new >= smaller_half else None
    if not handover.keeps_old_gateways:
        # The old ones need their replicas until their last stream has ended.
        return None if handover.has_old_gateway else Step.FINISH
    if handover.has_old_gateway and not handover.has_new_gateway:
        return None
    if count == 1:  # it stays for the old gateways' streams, while the new gateways hold their requests
        return Step.STOP_OLD_GATEWAYS
    if engines.partition > smaller_half:
        # Of an odd number, the middle one goes now: with gateways of both kinds, all the others serve meanwhile.
        return KeepOld(smaller_half)
    return Step.STOP_OLD_GATEWAYS if num_new >= larger_half else None
