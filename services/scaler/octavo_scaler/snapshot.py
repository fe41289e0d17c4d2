"""From Kubernetes' objects to the records that the plan reads."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from octavo_runtime.kube import Json
from octavo_scaler.plan import Handover, Model, Pod, Release, Workload

_COMPONENT_LABEL = "app.kubernetes.io/component"
_REPLICA_COMPONENT = re.compile("(?P<prefix>(.+-)?)(engine|worker)")  # the prefix tells a release's models apart
# On the workers' StatefulSet and not a flag, so that it changes together with their template.
_GROUP_SIZE_ANNOTATION = "octavo/nodes-per-replica"
# On the engines' StatefulSet, so that a new model needs no new scaler.
_NAME_ANNOTATION = "octavo/model-name"
_QUIET_ANNOTATION = "octavo/scale-to-zero-after"
_WAKE_ANNOTATION = "octavo/wake-replicas"
_PROTOCOL_LABEL = "octavo/protocol"
HANDOVER_ANNOTATION = "octavo/handover"  # on the engines' StatefulSet while one is under way: the new protocol
_PATIENCE = timedelta(seconds=30)  # after the end of a deleted pod's grace period


class ReleaseError(ValueError):
    """The selected objects are not one whole release, as happens for a moment during an install."""


def _is_stranded(item: Json) -> bool:
    deadline = item["metadata"].get("deletionTimestamp")
    if not deadline or datetime.now(UTC) < datetime.fromisoformat(deadline) + _PATIENCE:
        return False
    conditions = {condition["type"]: condition for condition in item.get("status", {}).get("conditions") or ()}

    def field(condition: str, name: str) -> object:
        return conditions.get(condition, {}).get(name)

    # Only the node controller marks a pod unready against its kubelet's last word, or evicts it for a taint.
    is_overruled = field("Ready", "status") == "False" and field("ContainersReady", "status") == "True"
    return is_overruled or field("DisruptionTarget", "reason") == "DeletionByTaintManager"


def _writes_to_claim(item: Json) -> bool:
    claims = (volume.get("persistentVolumeClaim") for volume in item.get("spec", {}).get("volumes") or ())
    return any(claim and not claim.get("readOnly") for claim in claims)


def _component(item: Json) -> str:
    return str(item["metadata"].get("labels", {}).get(_COMPONENT_LABEL, ""))


def _of_component(items: Sequence[Json], component: str) -> list[Json]:
    return [item for item in items if _component(item) == component]


def _annotation(item: Json, name: str) -> str:
    return str(item["metadata"].get("annotations", {}).get(name, ""))


def _count(item: Json, annotation: str, is_optional: bool = False) -> int:
    """0 if an optional one is absent."""
    text = _annotation(item, annotation)
    if is_optional and not text:
        return 0
    if not text.isdecimal() or int(text) < 1:
        name = item["metadata"]["name"]
        raise ReleaseError(f"the annotation {annotation} of StatefulSet {name} is {text!r}, not a count")
    return int(text)


def gateway_hosts(pods: Sequence[Json]) -> list[str]:
    """Of those that may have requests: the ready ones, and those that finish their streams."""
    return [
        item["status"]["podIP"]
        for item in _of_component(pods, "api")
        if item.get("status", {}).get("podIP")
        and (_pod(item, revision=None).ready or ("deletionTimestamp" in item["metadata"] and not _is_stranded(item)))
    ]


def _pod(item: Json, revision: str | None) -> Pod:
    metadata, conditions = item["metadata"], item.get("status", {}).get("conditions") or ()
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        ready=any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions),
        outdated=metadata["labels"].get("controller-revision-hash") != revision,
        terminating="deletionTimestamp" in metadata,
        stranded=_is_stranded(item),
        writes_to_claim=_writes_to_claim(item),
    )


def _workload(item: Json, pods: Sequence[Json]) -> Workload:
    metadata, status = item["metadata"], item.get("status", {})
    owned = {
        int(pod["metadata"]["name"].rpartition("-")[2]): _pod(pod, status.get("updateRevision"))
        for pod in pods
        if any(owner["uid"] == metadata["uid"] for owner in pod["metadata"].get("ownerReferences", ()))
    }
    observed = status.get("observedGeneration") == metadata["generation"]
    partition = item["spec"].get("updateStrategy", {}).get("rollingUpdate", {}).get("partition", 0)
    return Workload(metadata["name"], item["spec"]["replicas"], observed, owned, partition)


def _handover(protocol: str, deployment: Json, pods: Sequence[Json], has_all_holds: bool) -> Handover:
    running = [item for item in _of_component(pods, "api") if item.get("status", {}).get("phase") == "Running"]
    new = [item for item in running if item["metadata"]["labels"].get(_PROTOCOL_LABEL) == protocol]
    return Handover(
        deployment=deployment["metadata"]["name"],
        is_paused=deployment["spec"].get("paused", False),
        keeps_old_gateways=bool(deployment["spec"].get("minReadySeconds")),
        has_old_gateway=any(item not in new and not _is_stranded(item) for item in running),
        has_new_gateway=any(_pod(item, revision=None).serving for item in new),
        has_all_holds=has_all_holds,
    )


def _only(items: Sequence[Json], kind: str, component: str) -> Json:
    found = _of_component(items, component)
    if len(found) != 1:
        raise ReleaseError(f"--selector matches {len(found)} {kind}s with {_COMPONENT_LABEL}={component}, not 1")
    return found[0]


def _model(stateful_sets: Sequence[Json], prefix: str, pods: Sequence[Json]) -> Model:
    engines = _only(stateful_sets, "StatefulSet", f"{prefix}engine")
    workers = _only(stateful_sets, "StatefulSet", f"{prefix}worker")
    return Model(
        _workload(engines, pods),
        _workload(workers, pods),
        group_size=_count(workers, _GROUP_SIZE_ANNOTATION),
        name=_annotation(engines, _NAME_ANNOTATION) or None,
        quiet_seconds=_count(engines, _QUIET_ANNOTATION, is_optional=True) or None,
        wake_replicas=_count(engines, _WAKE_ANNOTATION, is_optional=True),
        has_hold=bool(_annotation(engines, HANDOVER_ANNOTATION)),
    )


def _is_of_protocol(stateful_set: Json, protocol: str) -> bool:
    labels = stateful_set["spec"].get("template", {}).get("metadata", {}).get("labels", {})
    return bool(labels.get(_PROTOCOL_LABEL, protocol) == protocol)


def read_release(stateful_sets: Sequence[Json], deployments: Sequence[Json], pods: Sequence[Json]) -> Release:
    components = filter(None, (_REPLICA_COMPONENT.fullmatch(_component(item)) for item in stateful_sets))
    models, problems = [], []
    for prefix in sorted({component["prefix"] for component in components} or {""}):
        try:
            models.append(_model(stateful_sets, prefix, pods))
        except ReleaseError as error:
            problems.append(str(error))
    handover = None
    if protocol := max((_annotation(item, HANDOVER_ANNOTATION) for item in stateful_sets), default=""):
        has_all_holds = not problems and all(_is_of_protocol(item, protocol) for item in stateful_sets)
        handover = _handover(protocol, _only(deployments, "Deployment", "api"), pods, has_all_holds)
    return Release(models, problems, handover)
