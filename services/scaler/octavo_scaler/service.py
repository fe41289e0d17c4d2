"""`octavo scaler`: whenever the release changes, read it afresh and carry out the plan."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from kubernetes.aio import client
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from octavo_runtime import kube
from octavo_runtime.status import Pulse, running, serve_status, stop_event
from octavo_scaler import plan
from octavo_scaler.demand import ask_gateways, demand_for
from octavo_scaler.handover import KeepOld, Step, next_steps
from octavo_scaler.settings import ScalerSettings
from octavo_scaler.snapshot import HANDOVER_ANNOTATION, gateway_hosts, read_release

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_GATHER_SECONDS = 0.1  # one pass serves a burst of events
_RECHECK_SECONDS = 15  # a pod becomes stranded with no event
_DEMAND_SECONDS = 1


@contextlib.contextmanager
def _noting_errors(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except kube.API_ERRORS as error:
        problems.append(kube.describe(error))


def with_flags(model: plan.Model, settings: ScalerSettings) -> plan.Model:
    """Flags that were given override what the model's annotations say."""
    quiet_seconds = settings.scale_to_zero_after or model.quiet_seconds
    if "wake_replicas" in settings.model_fields_set or (quiet_seconds and not model.wake_replicas):
        model = replace(model, wake_replicas=settings.wake_replicas)
    return replace(model, quiet_seconds=quiet_seconds)


class Scaler:
    def __init__(self, api: client.ApiClient, namespace: str, settings: ScalerSettings) -> None:
        self._apps, self._core = client.AppsV1Api(api), client.CoreV1Api(api)
        self._namespace = namespace
        self._selector = settings.selector
        self._settings = settings
        self._release: plan.Release | None = None  # as last read
        self._gateway_hosts: list[str] = []
        self._changed = asyncio.Event()
        self.in_step = False
        self.metrics = CollectorRegistry()
        self._outdated = Gauge(
            "octavo_worker_groups_outdated", "Worker groups that await an upgrade.", registry=self.metrics
        )
        self._stranded = Gauge(
            "octavo_pods_stranded", "Deleted engines and workers that a dead node keeps.", registry=self.metrics
        )

    def is_ready(self) -> bool:
        """Not during a handover, so that `helm upgrade --wait` waits for all of it."""
        return self.in_step and not (self._release and self._release.handover)

    async def watch_demand(self) -> NoReturn:
        """Have a pass made whenever a model's replicas should sleep or wake."""
        while True:
            await asyncio.sleep(_DEMAND_SECONDS)
            if (release := self._release) and await self._new_engine_counts(release):
                self._changed.set()

    async def follow(self) -> None:
        listers = self._apps.list_namespaced_stateful_set, self._core.list_namespaced_pod
        await asyncio.gather(
            *(kube.follow(lister, self._namespace, self._selector, lambda _: self._changed.set()) for lister in listers)
        )

    async def steer(self) -> NoReturn:
        complaints: list[str] = []
        while True:
            self._changed.clear()
            problems: list[str] = []
            with _noting_errors(problems):
                await self._reconcile(problems)
            for problem in problems:
                if problem not in complaints:
                    log.warning("cannot keep the workers in step, and will go on trying: %s", problem)
            self.in_step, complaints = not problems, problems
            with contextlib.suppress(TimeoutError):
                # Python 3.11's wait_for would swallow a cancellation that came together with a change.
                async with asyncio.timeout(_RECHECK_SECONDS if self.in_step else _RETRY_SECONDS):
                    await self._changed.wait()
            await asyncio.sleep(_GATHER_SECONDS)

    async def _reconcile(self, problems: list[str]) -> None:
        """What goes wrong with one model is added to `problems`, and stops no other."""
        # Not the watches' copies, which may predate our own deletions. Pods come first, since one that is newer than
        # our copy of its StatefulSet would look outdated.
        pods, _ = await kube.snapshot(self._core.list_namespaced_pod, self._namespace, self._selector)
        sets, _ = await kube.snapshot(self._apps.list_namespaced_stateful_set, self._namespace, self._selector)
        deployments, _ = await kube.snapshot(self._apps.list_namespaced_deployment, self._namespace, self._selector)
        release = read_release(sets, deployments, pods)
        self._release = release
        self._gateway_hosts = gateway_hosts(pods)
        problems += release.problems
        self._stranded.set(sum(len(plan.stranded_pods(model)) for model in release.models))
        if all(model.workers.observed for model in release.models):
            self._outdated.set(sum(len(plan.outdated_groups(model)) for model in release.models))
        new_counts = await self._new_engine_counts(release)
        for model in release.models:
            with _noting_errors(problems):
                if model.engines.name in new_counts:
                    await self._scale(model.engines, new_counts[model.engines.name])
                    self._changed.set()
                else:
                    await self._tend_workers(model)
        if release.handover and not any(
            model.has_hold and model.engines.name in new_counts for model in release.models
        ):
            for step, workload in next_steps(release.handover, release.models):
                await self._take(step, workload)
                self._changed.set()

    async def _tend_workers(self, model: plan.Model) -> None:
        for pod in plan.pods_to_forget(model):
            if await self._delete(pod, grace_seconds=0):
                log.warning("replacing the pod %s, whose node has stopped reporting", pod.name)
        if (count := plan.worker_count(model)) != model.workers.replicas:
            await self._scale(model.workers, count)
        for pod in plan.pods_to_replace(model):
            if await self._delete(pod):
                log.info("replacing the outdated pod %s", pod.name)

    async def _take(self, step: Step | KeepOld, workload: str) -> None:
        """A hold is removed, not set to its default. A field that we had set would conflict with Helm's next one."""
        patch_deployment = self._apps.patch_namespaced_deployment_without_preload_content
        patch_stateful_set = self._apps.patch_namespaced_stateful_set_without_preload_content
        match step:
            case Step.START_NEW_GATEWAYS:
                await self._patch(patch_deployment, workload, {"spec": {"paused": None}})
            case Step.STOP_OLD_GATEWAYS:
                await self._patch(patch_deployment, workload, {"spec": {"minReadySeconds": None}})
            case KeepOld(replicas):
                strategy = {"rollingUpdate": {"partition": replicas}}
                await self._patch(patch_stateful_set, workload, {"spec": {"updateStrategy": strategy}})
            case Step.FINISH:
                changes = {
                    "metadata": {"annotations": {HANDOVER_ANNOTATION: None}},
                    "spec": {"updateStrategy": {"rollingUpdate": None}},
                }
                await self._patch(patch_stateful_set, workload, changes)
        words = step.value if isinstance(step, Step) else f"keeping {step.replicas} replicas old"
        log.info("handover: %s, in %s", words, workload)

    async def _new_engine_counts(self, release: plan.Release) -> dict[str, int]:
        """By StatefulSet, for the models that should sleep or wake."""
        models = [with_flags(model, self._settings) for model in release.models]
        answers = []
        if any(model.quiet_seconds for model in models):
            answers = await ask_gateways(self._gateway_hosts, self._settings.gateway_status_port)
        counts = {}
        for model in models:
            gateways = [demand_for(model.name, answer) for answer in answers]
            count = plan.engine_count(model, gateways, is_handover=bool(release.handover))
            if count != model.engines.replicas:
                counts[model.engines.name] = count
        return counts

    async def _scale(self, workload: plan.Workload, count: int) -> None:
        patch_scale = self._apps.patch_namespaced_stateful_set_scale_without_preload_content
        await self._patch(patch_scale, workload.name, {"spec": {"replicas": count}})
        log.info("scaled %s from %d to %d pods", workload.name, workload.replicas, count)

    async def _patch(self, method: Callable[..., Any], name: str, changes: kube.Json) -> None:
        """None removes a field."""
        options = {"field_manager": "octavo-scaler", "_content_type": "application/merge-patch+json"}
        await self._call(method, name, body=changes, **options)

    async def _call(self, method: Callable[..., Any], name: str, **options: object) -> None:
        await kube.result(method(name, self._namespace, _request_timeout=kube.CALL_SECONDS, **options))

    async def _delete(self, pod: plan.Pod, grace_seconds: int | None = None) -> bool:
        """False if it has gone already."""
        # Its successor has the same name.
        this_one = client.V1DeleteOptions(
            preconditions=client.V1Preconditions(uid=pod.uid), grace_period_seconds=grace_seconds
        )
        try:
            await self._call(self._core.delete_namespaced_pod_without_preload_content, pod.name, body=this_one)
        except client.ApiException as error:
            if error.status not in (404, 409):
                raise
            return False
        return True


async def _serve(settings: ScalerSettings) -> None:
    stopping = stop_event()
    pulse = Pulse(settings.stall_timeout)
    async with kube.connect() as (api, namespace):
        scaler = Scaler(api, namespace, settings)
        serve_status(settings.status_listening, pulse.is_live, scaler.is_ready, lambda: generate_latest(scaler.metrics))
        log.info("following %s in namespace %s", settings.selector, namespace)
        async with running(pulse.run(), scaler.follow(), scaler.steer(), scaler.watch_demand()):
            await stopping.wait()  # there is nothing to drain: the next scaler finishes a half-replaced group


def run(settings: ScalerSettings) -> None:
    asyncio.run(_serve(settings))
