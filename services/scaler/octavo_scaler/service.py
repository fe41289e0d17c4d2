"""`octavo scaler`: whenever the release changes, read it afresh and carry out the plan."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import aiohttp
from kubernetes.aio import client
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from octavo_runtime import kube
from octavo_runtime.status import Pulse, running, serve_status, stop_event
from octavo_scaler import plan
from octavo_scaler.handover import KeepOld, Step, next_step
from octavo_scaler.settings import ScalerSettings
from octavo_scaler.snapshot import HANDOVER_ANNOTATION, gateway_hosts, read_release

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_GATHER_SECONDS = 0.1  # one pass serves a burst of events
_RECHECK_SECONDS = 15  # a pod becomes stranded with no event
_DEMAND_SECONDS = 1
_ASK_TIMEOUT = aiohttp.ClientTimeout(total=2)
_DEMAND_METRICS = ("octavo_requests_held", "octavo_idle_seconds")  # in the order of Demand's fields


async def _ask_gateways(hosts: Sequence[str], port: int) -> list[plan.Demand | None]:
    """Whether anyone wants the model, by the metrics that Prometheus would read."""
    async with aiohttp.ClientSession(timeout=_ASK_TIMEOUT, raise_for_status=True) as session:
        urls = (URL.build(scheme="http", host=host, port=port, path="/metrics") for host in hosts)
        return await asyncio.gather(*(_ask(session, url) for url in urls))


async def _ask(session: aiohttp.ClientSession, url: URL) -> plan.Demand | None:
    try:
        async with session.get(url) as reply:
            lines = [line for line in (await reply.text()).splitlines() if line.startswith(_DEMAND_METRICS)]
        values = {family.name: family.samples[0].value for family in text_string_to_metric_families("\n".join(lines))}
        return plan.Demand(*(values[name] for name in _DEMAND_METRICS))
    except (aiohttp.ClientError, KeyError, TimeoutError, ValueError):
        return None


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
        """Have a pass made whenever the replicas should sleep or wake."""
        while True:
            await asyncio.sleep(_DEMAND_SECONDS)
            if (release := self._release) and await self._engine_count(release) != release.engines.replicas:
                self._changed.set()

    async def follow(self) -> None:
        listers = self._apps.list_namespaced_stateful_set, self._core.list_namespaced_pod
        await asyncio.gather(
            *(kube.follow(lister, self._namespace, self._selector, lambda _: self._changed.set()) for lister in listers)
        )

    async def steer(self) -> NoReturn:
        complaint = None
        while True:
            self._changed.clear()
            try:
                await self._reconcile()
                self.in_step, complaint = True, None
            except kube.API_ERRORS as error:
                self.in_step = False
                if complaint != (complaint := kube.describe(error)):
                    log.warning("cannot keep the workers in step, and will go on trying: %s", complaint)
            with contextlib.suppress(TimeoutError):
                # Python 3.11's wait_for would swallow a cancellation that came together with a change.
                async with asyncio.timeout(_RECHECK_SECONDS if self.in_step else _RETRY_SECONDS):
                    await self._changed.wait()
            await asyncio.sleep(_GATHER_SECONDS)

    async def _reconcile(self) -> None:
        # Not the watches' copies, which may predate our own deletions. Pods come first, since one that is newer than
        # our copy of its StatefulSet would look outdated.
        pods, _ = await kube.snapshot(self._core.list_namespaced_pod, self._namespace, self._selector)
        sets, _ = await kube.snapshot(self._apps.list_namespaced_stateful_set, self._namespace, self._selector)
        deployments, _ = await kube.snapshot(self._apps.list_namespaced_deployment, self._namespace, self._selector)
        release = read_release(sets, deployments, pods)
        self._release = release
        self._gateway_hosts = gateway_hosts(pods)
        self._stranded.set(len(plan.stranded_pods(release)))
        if (count := await self._engine_count(release)) != release.engines.replicas:
            await self._scale(release.engines, count)
            self._changed.set()
            return
        for pod in plan.pods_to_forget(release):
            if await self._delete(pod, grace_seconds=0):
                log.warning("replacing the pod %s, whose node has stopped reporting", pod.name)
        if release.workers.observed:
            self._outdated.set(len(plan.outdated_groups(release)))
        if (count := plan.worker_count(release)) != release.workers.replicas:
            await self._scale(release.workers, count)
        for pod in plan.pods_to_replace(release):
            if await self._delete(pod):
                log.info("replacing the outdated pod %s", pod.name)
        if release.handover and (step := next_step(release.handover, release.engines)):
            await self._take(step, gateways=release.handover.deployment, engines=release.engines.name)
            self._changed.set()

    async def _take(self, step: Step | KeepOld, gateways: str, engines: str) -> None:
        """A hold is removed, not set to its default. A field that we had set would conflict with Helm's next one."""
        patch_deployment = self._apps.patch_namespaced_deployment_without_preload_content
        patch_stateful_set = self._apps.patch_namespaced_stateful_set_without_preload_content
        match step:
            case Step.START_NEW_GATEWAYS:
                await self._patch(patch_deployment, gateways, {"spec": {"paused": None}})
            case Step.STOP_OLD_GATEWAYS:
                await self._patch(patch_deployment, gateways, {"spec": {"minReadySeconds": None}})
            case KeepOld(replicas):
                strategy = {"rollingUpdate": {"partition": replicas}}
                await self._patch(patch_stateful_set, engines, {"spec": {"updateStrategy": strategy}})
            case Step.FINISH:
                changes = {
                    "metadata": {"annotations": {HANDOVER_ANNOTATION: None}},
                    "spec": {"updateStrategy": {"rollingUpdate": None}},
                }
                await self._patch(patch_stateful_set, engines, changes)
        log.info("handover: %s", step.value if isinstance(step, Step) else f"keeping {step.replicas} replicas old")

    async def _engine_count(self, release: plan.Release) -> int:
        settings = self._settings
        if settings.scale_to_zero_after is None:
            # They may have been asleep when sleeping was turned off, and an HPA leaves a count of zero alone.
            may_wake = "wake_replicas" in settings.model_fields_set
            return release.engines.replicas or (settings.wake_replicas if may_wake else 0)
        gateways = await _ask_gateways(self._gateway_hosts, settings.gateway_status_port)
        return plan.engine_count(
            release, gateways, quiet_seconds=settings.scale_to_zero_after, on_waking=settings.wake_replicas
        )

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
        demand = [scaler.watch_demand()] if settings.scale_to_zero_after else []
        async with running(pulse.run(), scaler.follow(), scaler.steer(), *demand):
            await stopping.wait()  # there is nothing to drain: the next scaler finishes a half-replaced group


def run(settings: ScalerSettings) -> None:
    asyncio.run(_serve(settings))
