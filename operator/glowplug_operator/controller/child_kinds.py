"""What differs between the two kinds of child that run a resource's pods.

`Children` builds a Deployment and reads one, and `policy` sees one `Pod` for each replica. `Groups`
translates both to and from a LeaderWorkerSet.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from glowplug_operator.api.types import Json, Spec, Status
from glowplug_operator.controller.history import History, RecordedHistory
from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.manifests import leader_worker_set, pinned_template
from glowplug_operator.manifests.deployment import deadline_seconds
from glowplug_operator.policy import facts, group_rollout, groups
from glowplug_operator.policy.diagnosis import Obstacle
from glowplug_operator.policy.facts import Pod, Rollout

_NO_CRD = Obstacle(
    "LeaderWorkerSetMissing",
    "spec.nodes needs LeaderWorkerSet, and this cluster has no CRD for it. Install LeaderWorkerSet 0.9 or "
    "later (kubernetes-sigs/lws). The resource then goes on by itself.",
    stalled=True,
)


class SinglePods:
    """Each replica is one pod of a Deployment."""

    kind = "Deployment"

    def __init__(self, cluster: Cluster, namespace: str, name: str) -> None:
        self._cluster, self._namespace, self._name = cluster, namespace, name
        self.history = History(cluster, namespace, name)
        # True while something is awaited that no watch event will tell of.
        self.must_poll = False

    def is_ours(self, pod: Json) -> bool:
        return facts.is_ours(pod, self._name)

    def replicas(self, pods: list[Json]) -> tuple[list[Pod], list[datetime]]:
        """Returns the live replicas, and when the grace period of each terminating one ends."""
        return facts.live_pods(pods), facts.departures(pods)

    def as_deployment(self, live: Json) -> Json:
        return live

    def manifest(self, deployment: Json, live: Json | None, replicas: Sequence[Pod], status: Status) -> Json:
        """Returns the child to apply."""
        return deployment

    def pause(self, live: Json, replicas: Sequence[Pod]) -> Json:
        """Returns the fields of the child's spec that stop a rollout where it is."""
        return {"paused": True}

    def explain(self, error: ClusterError) -> Obstacle | None:
        """Returns the remedy for an error from the API server, if this kind has one."""
        return None

    async def rollout(self, live: Json, spec: Spec, replicas: Sequence[Pod]) -> Rollout:
        return replace(facts.rollout(live), desired=spec.replicas)


class Groups(SinglePods):
    """Each replica is a group of a LeaderWorkerSet.

    That is read when its pods change, and not watched, since its CRD may come and go.
    """

    kind = leader_worker_set.KIND

    def __init__(self, cluster: Cluster, namespace: str, name: str) -> None:
        super().__init__(cluster, namespace, name)
        self.history = RecordedHistory(cluster, namespace, name)
        self._crashes: groups.Crashes = {}

    def is_ours(self, pod: Json) -> bool:
        return groups.is_ours(pod, self._name)

    def replicas(self, pods: list[Json]) -> tuple[list[Pod], list[datetime]]:
        self._crashes = groups.track_crashes(pods, self._crashes)
        return groups.live(pods, self._crashes), groups.departures(pods)

    def as_deployment(self, live: Json) -> Json:
        return leader_worker_set.as_deployment(live)

    def manifest(self, deployment: Json, live: Json | None, replicas: Sequence[Pod], status: Status) -> Json:
        running = self.as_deployment(live) if live else None
        releases = {*(each.template_hash for each in status.releases), *(each.release for each in replicas)}
        spec, wanted = deployment["spec"], facts.template_hash(deployment["spec"]["template"]["metadata"])
        limits = group_rollout.limits(
            spec["strategy"]["rollingUpdate"], replicas, wanted, spec["replicas"], status.overdue_replicas
        )
        deployment = deployment | {"spec": spec | {"strategy": {"rollingUpdate": limits}}}
        return leader_worker_set.from_deployment(pinned_template.with_earlier(deployment, running, releases))

    def pause(self, live: Json, replicas: Sequence[Pod]) -> Json:
        # Groups are updated from the highest index down, and never below the partition.
        wanted = facts.rollout(self.as_deployment(live)).template_hash
        old = [group_rollout.index_of(each) + 1 for each in replicas if each.template_hash != wanted]
        # It never falls, since an old group is missing for a moment as it is made again.
        held = live["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"].get("partition", 0)
        return {"rolloutStrategy": {"rollingUpdateConfiguration": {"partition": max([held, *old])}}}

    def explain(self, error: ClusterError) -> Obstacle | None:
        if error.code == 403 and "cannot get resource" in str(error):
            message = (
                "The operator may not read LeaderWorkerSets. Upgrade the chart, and if it has "
                "watchNamespaces, set grantLeaderWorkerSets to true."
            )
            return Obstacle("ApplyRefused", message, stalled=True)
        return _NO_CRD if error.code == 404 else None

    async def rollout(self, live: Json, spec: Spec, replicas: Sequence[Pod]) -> Rollout:
        seen = replace(
            facts.rollout(self.as_deployment(live)),
            desired=spec.replicas,
            deadline_seconds=deadline_seconds(spec),
            progressed_at=datetime.fromisoformat(live["metadata"]["creationTimestamp"]),
        )
        # A version that was given up gets a clean record if it is tried again.
        present = {each.name for each in replicas}
        self._crashes = {
            name: crash
            for name, crash in self._crashes.items()
            if name in present or crash.template_hash == seen.template_hash
        }
        self.must_poll = groups.may_be_refused(replicas, seen)
        if self.must_poll:
            fields = "involvedObject.kind=StatefulSet,reason=FailedCreate"
            with contextlib.suppress(ClusterError):
                events = await self._cluster.find("Event", self._namespace, fieldSelector=fields)
                return groups.with_refusal(seen, self._name, replicas, events)
        return seen
