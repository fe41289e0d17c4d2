"""The replicas that a gateway knows for one model: which of them are ready, or in words why none is."""

from octavo_api.fleet.replica import Replica

_NONE_READY = "no engine is ready: the model is still loading, or a process has died"


class Roster:
    def __init__(self, is_on_kubernetes: bool) -> None:
        self.replicas: dict[str, Replica] = {}  # by address
        self.ready: list[Replica] = []  # as of the last refresh
        self.is_learning = False  # at the gateway's start, until it has heard from every engine
        self.closed_because: str | None = None
        self._is_on_kubernetes = is_on_kubernetes
        self._has_had_ready = False

    def refresh(self) -> None:
        self.ready = [replica for replica in self.members() if replica.is_ready]
        self._has_had_ready |= bool(self.ready)

    def members(self) -> list[Replica]:
        if self.closed_because or self.is_learning:
            return []
        return [replica for replica in self.replicas.values() if replica.is_member]

    @property
    def loading(self) -> str:
        """The stages of the replicas that are starting."""
        return "; ".join(sorted({replica.loading for replica in self.replicas.values() if replica.loading}))

    def why_none_is_ready(self) -> str:
        return self.closed_because or self.objection_to_all() or self.problem() or _NONE_READY

    def problem(self) -> str | None:
        """Any client may read this, so it does not quote the replica, which names paths."""
        if any(replica.info.condition.problem for replica in self.members()):
            return "no replica has caught up with an administrator's change, and the engines' logs say why"
        return f"no replica is ready: the model is loading ({self.loading})" if self.loading else None

    def objection_to_all(self) -> str | None:
        """Why waiting for an engine would be in vain. One that has served before is worth the wait."""
        if self.ready:
            return None
        replicas = list(self.replicas.values())  # a copy, since the status thread calls this too
        if self._is_on_kubernetes:  # there, an upgrade is about to replace an engine of another protocol
            replicas = [replica for replica in replicas if not replica.has_other_protocol]
        objections = [replica.objection for replica in replicas if replica.objection]
        if objections and (not self._has_had_ready or len(objections) == len(replicas)):
            return f"this gateway refuses every engine that it has met, since {objections[0]}"
        return None

    def unmet(self, needs: frozenset[str]) -> str | None:
        """If replicas are ready and none takes all of `needs`, what the nearest lacks, in words."""
        missing = min((needs - replica.takes for replica in self.ready), key=len, default=None)
        return f"no ready replica takes {' and '.join(sorted(missing))}" if missing else None
