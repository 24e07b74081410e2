"""Reconciles one VLLMDeployment.

`gather` reads the cache and applies the children. `report` scrapes the agents, asks `policy`, writes the
status if it changed, and only then orders repairs, so that a restarted operator knows what it had begun.
"""

import asyncio
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from glowplug_agent.api.errors import InputError
from glowplug_operator import manifests
from glowplug_operator.api import names, types
from glowplug_operator.api.conditions import DRIFTING, Claim, Event, timestamp
from glowplug_operator.api.types import Json
from glowplug_operator.controller import children, pulls
from glowplug_operator.controller.agent_scraper import RecentReports, Scraper
from glowplug_operator.controller.ended_pods import EndedPods
from glowplug_operator.controller.mounts import MountFailures
from glowplug_operator.controller.pdb import OtherBudgets
from glowplug_operator.controller.siblings import SiblingAnnotations
from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.manifests.agent_defaults import NO_DEFAULTS, AgentDefaults
from glowplug_operator.policy import drift, events, patience, releases, repair, rollback, status, warmth
from glowplug_operator.policy.diagnosis import Obstacle
from glowplug_operator.policy.facts import LONG_AGO, Pod, departures, ended_pods
from glowplug_operator.policy.repair.choice import EXHAUSTED
from glowplug_operator.policy.repair.fleet import DryRunNeededError, Fleet
from glowplug_operator.telemetry import metrics

log = logging.getLogger(__name__)

# How long a ResourceQuota takes to release what a deleted pod used.
QUOTA_LAG = timedelta(seconds=2)
# How long after its grace period a pod should be gone.
STUCK = timedelta(seconds=60)
# The object was changed or deleted after we read it.
_CONFLICTS = (404, 409)
# Only a write shows whether the CRD has been upgraded.
CRD_RECHECK = timedelta(seconds=60)
_CRD_OUTDATED = types.Notice(
    reason="CRDOutdated",
    message="The CRD is older than the operator, and drops the records of repairs and rollouts. Until you "
    "apply this release's crds/, nothing is repaired and no rollout replaces first.",
)


def _about_unknown(fields: Sequence[str]) -> list[types.Notice]:
    message = (
        "The CRD is newer than the operator, which ignores these unknown fields, or their unknown values: "
        f"{', '.join(fields)}. Upgrade the operator."
    )
    return [types.Notice(reason="UnknownField", message=message)] if fields else []


@dataclass(frozen=True)
class Services:
    """What all the reconcilers of one term as the leader share."""

    cluster: Cluster
    scraper: Scraper
    agent_image: str
    agent_defaults: AgentDefaults = NO_DEFAULTS

    @functools.cached_property
    def budgets(self) -> OtherBudgets:
        return OtherBudgets(self.cluster)


class Reconciler:
    """Reconciles one VLLMDeployment, and remembers what must last from one reconcile to the next."""

    def __init__(self, services: Services, namespace: str, name: str) -> None:
        self._services, self._cluster = services, services.cluster
        self._namespace, self._name = namespace, name
        self._children = children.Children(
            services.cluster, services.budgets, namespace, name, services.agent_image, services.agent_defaults
        )
        self._mounts = MountFailures(services.cluster, namespace)
        self._ended = EndedPods(services.cluster, namespace)
        self._siblings = SiblingAnnotations(services.cluster, "Pod", namespace)
        self._owner: Json = {}
        self._version = ""
        self._spec: types.Spec | None = None
        self._request: str | None = None
        self._annotations: Json = {}
        # The request at the last decision on repairs, and since when it has been there.
        self._seen_request: tuple[str | None, datetime] = None, LONG_AGO
        self._status = types.Status()
        self._facts: status.Facts | None = None
        self._outcome = children.Outcome()
        self._is_stale = False
        self._recent = RecentReports()
        self._states: patience.States = {}
        self._pending_verdicts: dict[str, drift.PendingVerdict] = {}
        self._departures: list[datetime] = []
        self._terminating: dict[str, datetime] = {}
        self._watched_since: datetime | None = None
        self._written_at = LONG_AGO
        self._crd_is_outdated: bool | None = None
        self._was_leaving = False
        self._freed_at = self._retried_for = LONG_AGO
        # The resource's version after our own last write, whose watch event needs no reconcile.
        self.written_version: str | None = None

    @property
    def is_blocked(self) -> bool:
        """Whether the children cannot be applied. No watch event says when that ends, so it is polled."""
        outcome = self._outcome
        obstacle = outcome.obstacle or outcome.service_obstacle
        return outcome.must_retry or (obstacle is not None and obstacle.reason != "Paused")

    @property
    def has_pods_on_the_way(self) -> bool:
        """Whether a pod is starting or a repair is running, so that the agents are scraped more often."""
        if self._status.running_repair or self._needs_quota_retry() or self._siblings.is_awaited:
            return True
        pods, reports = self._facts.pods if self._facts else (), self._recent.reports
        return any(
            (pod.ip and not pod.ready) or warmth.is_disputed(pod, reports.get(pod.uid)) for pod in pods
        )

    async def gather(self) -> bool:
        """Reads the cluster and brings the children up to date. Returns False if the resource is gone."""
        self._is_stale = True
        raw = await self._cluster.get(names.KIND, self._namespace, self._name)
        # Under foreground deletion the resource outlives its children, which must not come back.
        if raw is None or raw["metadata"].get("deletionTimestamp"):
            return False
        metadata, annotations = raw["metadata"], raw["metadata"].get("annotations", {})
        self._owner = {"namespace": self._namespace, "name": self._name, "uid": metadata["uid"]}
        self._version, self._request = metadata["resourceVersion"], annotations.get(names.REPAIR_ANNOTATION)
        self._annotations = {
            key: annotations.get(key) for key in (names.RENDER_ANNOTATION, names.ROLLBACK_ANNOTATION)
        }
        self._status = types.Status.model_validate(raw.get("status") or {})
        if self._crd_is_outdated is None:
            self._crd_is_outdated = any(each.reason == _CRD_OUTDATED.reason for each in self._status.warnings)
        items = await self._cluster.pods(self._namespace, self._name)
        # From the raw spec, since the pods of an invalid one are reported too.
        is_group = isinstance(nodes := raw.get("spec", {}).get("nodes"), int) and nodes > 1
        self._children.choose_kind(is_group=is_group)
        items = list(filter(self._children.workload.is_ours, items))
        found, self._departures = self._children.workload.replicas(items)
        self._terminating = {it["metadata"]["name"]: end for it in items for end in departures([it])}

        facts = status.Facts(
            self._name,
            metadata["generation"],
            None,
            found,
            ended=ended_pods(items),
            namespace=self._namespace,
            is_group=is_group,
        )
        try:
            resource, unknown = types.parse_stored(raw)
            self._spec = spec = resource.spec
            facts = replace(
                facts,
                notices=[*_about_unknown(unknown), *manifests.notices(resource)],
                frozen=spec.paused,
                rollout_policy=spec.rollout,
                budget_policy=spec.disruption_budget,
            )
            render_request = annotations.get(names.RENDER_ANNOTATION)
            outcome = await self._children.update(
                resource, self._status, found, render_request, is_partial=bool(unknown)
            )
        except InputError as error:
            outcome = children.Outcome(obstacle=Obstacle("InvalidSpec", str(error), stalled=True))
        self._outcome = outcome
        self._facts = replace(
            facts,
            pods=[] if outcome.obstacle and outcome.obstacle.reason == "NameTaken" else found,
            rollout=outcome.rollout,
            obstacle=outcome.obstacle,
            outdated=outcome.outdated,
            notices=[*facts.notices, *outcome.notices],
        )
        self._is_stale = False
        return True

    async def report(self, now: datetime) -> None:
        """Scrapes the pods that `gather` last found, decides, and writes whatever has changed."""
        if (self._is_stale or await self._children.budget.has_new_rival()) and not await self.gather():
            return
        facts, old = await self._observe(now), self._status
        release = self._decide_release(facts, now)
        # First, since a new pod waits for it, and whatever becomes of the status.
        told = await self._tell_siblings(facts, release, now)
        while self._children.undone.events:
            await self._post(self._children.undone.events.pop(0), now)
        if self._crd_is_outdated:
            facts = replace(facts, frozen=True, notices=[_CRD_OUTDATED, *facts.notices])
        policy = self._spec.drift if self._spec else types.DriftSpec()
        drifting, self._pending_verdicts = drift.assess(
            facts.pods, facts.reports, self._pending_verdicts, old.condition(DRIFTING), policy, now
        )
        try:
            decision = await self._decide_repairs(facts, now)
            new = self._decide_status(facts, drifting, decision, release, now)
            self._export_metrics(facts, decision, new)
            await self._write_status(old, new, now)
            if not self._crd_is_outdated:
                # A pod that was just written has a new version, whose event brings another reconcile.
                await self._annotate([pod for pod in facts.pods if pod.uid not in told], decision)
            await self._retry_refused_pods(now)
        except ClusterError as error:
            if error.code not in _CONFLICTS:
                raise
            # The watch brings the change, and with it another reconcile.
            self._is_stale = True
        if children.inputs(old) != children.inputs(self._status):
            await self.gather()

    async def _observe(self, now: datetime) -> status.Facts:
        """Returns the gathered facts, with the agents' reports added."""
        assert self._facts is not None
        facts = self._facts
        # A group's workers are read only for the caches that they offer.
        every = [pod for replica in facts.pods for pod in replica.pods]
        self._recent.update(every, await asyncio.gather(*map(self._services.scraper.read, every)), now)
        pods = await self._mounts.explain(facts.pods, now)
        if facts.rollout_policy.on_failure == "Rollback":
            pods = await pulls.under_way(self._cluster, self._namespace, pods)
        self._states = patience.track(pods, self._recent.reports, self._states, now)

        # A pod on a lost node stays past its grace period for ever, and nothing should wait for that.
        leaving = sum(end > now for end in self._departures)
        if leaving or self._was_leaving:
            self._freed_at = now
        self._was_leaving = leaving > 0
        return replace(
            facts,
            pods=[replace(pod, state_changed=self._states[pod.uid][1]) for pod in pods],
            ended=await self._ended.explain(facts.ended),
            reports=self._recent.reports,
            unheard=self._recent.unheard,
            leaving=leaving,
            stuck=[name for name, end in self._terminating.items() if now - end > STUCK],
            freed_at=self._freed_at,
        )

    def _decide_release(self, facts: status.Facts, now: datetime) -> rollback.Decision:
        if self._spec is None or facts.progress is None or self._crd_is_outdated:
            return rollback.unchanged(self._status)
        known = rollback.Facts(
            self._spec,
            facts.progress,
            facts.reports,
            facts.unheard,
            facts.ended,
            request=self._annotations[names.ROLLBACK_ANNOTATION],
            render=self._annotations[names.RENDER_ANNOTATION],
            is_applied=facts.obstacle is None,
            is_lost=self._outcome.has_lost_template,
        )
        return rollback.decide(known, self._status, now)

    async def _tell_siblings(
        self, facts: status.Facts, release: rollback.Decision, now: datetime
    ) -> set[str]:
        if self._spec is None:
            return set()
        spec, reports = self._spec, facts.reports
        pods = [pod for replica in facts.pods for pod in replica.pods]
        progress, limit = facts.progress, spec.rollout.max_slowdown_percent
        gates = releases.gates(release.releases, progress, reports, limit) if progress else None
        told = await self._siblings.update(pods, reports, now, share=spec.shares_caches, gates=gates)
        self._is_stale |= bool(told)
        return told

    async def _decide_repairs(self, facts: status.Facts, now: datetime) -> repair.Decision:
        old, progress = self._status, facts.progress
        if self._crd_is_outdated:
            return repair.Decision([], None, Claim("False", _CRD_OUTDATED.reason, _CRD_OUTDATED.message))
        if self._spec is None or progress is None:
            claim = Claim("False", "SpecNotApplied", "See the Ready condition.")
            return repair.Decision(
                old.repairs, old.repair_request, claim if old.running_repair else repair.IDLE
            )
        if self._seen_request[0] != self._request:
            self._seen_request = self._request, now
        since = self._watched_since = self._watched_since or now.replace(microsecond=0)
        fleet = Fleet(
            self._spec,
            progress,
            facts.reports,
            self._pending_verdicts,
            self._recent.silent,
            since,
            is_applied=facts.obstacle is None,
            requested_at=self._seen_request[1],
        )
        # Only one write can succeed against a resourceVersion, so it is a unique id for a new repair.
        try:
            return repair.decide(fleet, old, self._request, self._version, now)
        except DryRunNeededError as needed:
            fleet = replace(fleet, eviction=await self._try_eviction(needed.pod))
            return repair.decide(fleet, old, self._request, self._version, now)

    def _decide_status(
        self,
        facts: status.Facts,
        drifting: Claim,
        decision: repair.Decision,
        release: rollback.Decision,
        now: datetime,
    ) -> types.Status:
        new = status.decide(facts, drifting, decision, self._status, now, release)
        if facts.obstacle or not self._outcome.service_obstacle:
            return new
        # A refused Service shows in the conditions, while the rollout is tracked as usual.
        unserved = replace(facts, obstacle=self._outcome.service_obstacle)
        shown = status.decide(unserved, drifting, decision, self._status, now, release)
        return new.model_copy(update={"conditions": shown.conditions})

    async def _try_eviction(self, pod: Pod) -> str:
        """Dry-runs an eviction. Returns the API server's objection, or an empty string."""
        try:
            await self._cluster.try_eviction(self._namespace, pod.name, pod.uid)
        except ClusterError as error:
            if error.code in (0, 401, *_CONFLICTS):
                raise
            return str(error) or f"HTTP {error.code}"
        return ""

    def _export_metrics(self, facts: status.Facts, decision: repair.Decision, new: types.Status) -> None:
        metrics.show_state(
            self._namespace,
            self._name,
            desired=self._spec.replicas if self._spec else new.replicas,
            ready=new.ready_replicas,
            stalled=status.needs_help(new),
            rolled_back=new.rollback is not None,
        )
        # The name may be an injected Deployment's, whose series these would overwrite.
        if facts.obstacle and facts.obstacle.reason == "NameTaken":
            return
        verdicts = drift.tally(facts.pods, facts.reports, self._pending_verdicts)
        metrics.show(self._namespace, self._name, verdicts, exhausted=decision.claim.reason in EXHAUSTED)

    async def _write_status(self, old: types.Status, new: types.Status, now: datetime) -> None:
        if new == old and not (self._crd_is_outdated and now - self._written_at >= CRD_RECHECK):
            return
        # With the version as a precondition, the write fails if the decision was based on a stale object.
        written = await self._cluster.write_status(self._owner, new.model_dump(mode="json"), self._version)
        self._written_at, self._crd_is_outdated = now, "repairs" not in written["status"]
        # Events follow what was stored. What an older CRD drops would otherwise be announced again and again.
        stored = types.Status.model_validate(written["status"])
        self._status, new = stored if self._crd_is_outdated else new, stored
        self._version = self.written_version = written["metadata"]["resourceVersion"]
        if status.begins_to_replace(old.rollout, new.rollout):
            self._freed_at = now
        for ended in events.ended_repairs(old, new):
            metrics.REPAIRS.labels(self._namespace, self._name, ended.action.value, ended.state).inc()
        if begun := events.begun_rollback(old, new):
            metrics.ROLLBACKS.labels(self._namespace, self._name, begun.cause).inc()
        for event in events.events(old, new):
            await self._post(event, now)

    async def _post(self, event: Event, now: datetime) -> None:
        log.info("%s/%s: %s: %s", self._namespace, self._name, event.reason, event.message)
        try:
            await self._cluster.post_event(self._owner, event, now)
        except ClusterError as error:
            log.warning("%s/%s: the event was not recorded: %s", self._namespace, self._name, error)

    async def _annotate(self, found: Sequence[Pod], decision: repair.Decision) -> None:
        for pod in found:
            if changes := decision.annotations.get(pod.uid):
                self._is_stale = True
                metadata = {"uid": pod.uid, "resourceVersion": pod.version, "annotations": changes}
                await self._cluster.patch("Pod", self._namespace, pod.name, {"metadata": metadata})

    def _needs_quota_retry(self) -> bool:
        progress = self._facts.progress if self._facts and not self._facts.frozen else None
        return progress is not None and progress.is_over_quota and self._retried_for != self._freed_at

    async def _retry_refused_pods(self, now: datetime) -> None:
        """Annotates the Deployment once quota is freed. Its ReplicaSet backs off for up to 17 minutes."""
        if self._needs_quota_retry() and now - self._freed_at >= QUOTA_LAG:
            change = {"metadata": {"annotations": {names.RETRY_ANNOTATION: timestamp(now)}}}
            await self._cluster.patch(self._children.workload.kind, self._namespace, self._name, change)
            self._retried_for = self._freed_at
