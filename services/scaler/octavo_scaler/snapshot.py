"""From Kubernetes' objects to the records that the plan reads."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from octavo_runtime.kube import Json
from octavo_scaler.plan import Handover, Pod, Release, Workload

_COMPONENT_LABEL = "app.kubernetes.io/component"
# On the workers' StatefulSet and not a flag, so that it changes together with their template.
_GROUP_SIZE_ANNOTATION = "octavo/nodes-per-replica"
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


def _of_component(items: Sequence[Json], component: str) -> list[Json]:
    return [item for item in items if item["metadata"].get("labels", {}).get(_COMPONENT_LABEL) == component]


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


def _handover(protocol: str, deployment: Json, pods: Sequence[Json]) -> Handover:
    running = [item for item in _of_component(pods, "api") if item.get("status", {}).get("phase") == "Running"]
    new = [item for item in running if item["metadata"]["labels"].get(_PROTOCOL_LABEL) == protocol]
    return Handover(
        deployment=deployment["metadata"]["name"],
        is_paused=deployment["spec"].get("paused", False),
        keeps_old_gateways=bool(deployment["spec"].get("minReadySeconds")),
        has_old_gateway=any(item not in new and not _is_stranded(item) for item in running),
        has_new_gateway=any(_pod(item, revision=None).serving for item in new),
    )


def _only(items: Sequence[Json], kind: str, component: str) -> Json:
    found = _of_component(items, component)
    if len(found) != 1:
        raise ReleaseError(f"--selector matches {len(found)} {kind}s with {_COMPONENT_LABEL}={component}, not 1")
    return found[0]


def read_release(stateful_sets: Sequence[Json], deployments: Sequence[Json], pods: Sequence[Json]) -> Release:
    engines = _only(stateful_sets, "StatefulSet", "engine")
    workers = _only(stateful_sets, "StatefulSet", "worker")
    size = workers["metadata"].get("annotations", {}).get(_GROUP_SIZE_ANNOTATION, "")
    if not size.isdecimal() or int(size) < 1:
        name = workers["metadata"]["name"]
        raise ReleaseError(f"the annotation {_GROUP_SIZE_ANNOTATION} of StatefulSet {name} is {size!r}, not a count")
    handover = None
    if protocol := engines["metadata"].get("annotations", {}).get(HANDOVER_ANNOTATION):
        handover = _handover(protocol, _only(deployments, "Deployment", "api"), pods)
    return Release(_workload(engines, pods), _workload(workers, pods), int(size), handover)
