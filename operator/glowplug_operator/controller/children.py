"""Applies one resource's children: its Deployment or LeaderWorkerSet, Service and PodDisruptionBudget."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glowplug_agent.api.errors import InputError
from glowplug_operator.api import names
from glowplug_operator.api.conditions import READY, RETRYING, ROLLED_BACK, ROLLING_BACK
from glowplug_operator.api.types import Json, Notice, Resource, Status, Step
from glowplug_operator.controller import adoption, edits, peers
from glowplug_operator.controller.child_kinds import Groups, SinglePods
from glowplug_operator.controller.pdb import BUDGET, OtherBudgets, OwnBudget
from glowplug_operator.controller.redact import without_values
from glowplug_operator.controller.undone_edits import UndoneEdits
from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.manifests import pinned_template
from glowplug_operator.manifests.agent_defaults import NO_DEFAULTS, AgentDefaults
from glowplug_operator.manifests.deployment import deployment, digest, strategy
from glowplug_operator.manifests.service import service
from glowplug_operator.policy import facts, rollback, rollout
from glowplug_operator.policy.diagnosis import Obstacle

DEPLOYMENT, SERVICE = "Deployment", "Service"
# With the controller's back-off, this many failures in a row take 7 s or more.
LASTING_FAILURES = 4
# The API server's answers to a manifest that it will never take. It gives 500 for a field of the wrong type.
_REFUSALS = (400, 403, 413, 422)
_BAD_TYPE = "failed to create typed patch object"
_NOT_APPLIED = (
    "InvalidSpec",
    "ApplyRefused",
    "ApplyFailing",
    "NameTaken",
    "LeaderWorkerSetMissing",
    "Paused",
    ROLLING_BACK,
    ROLLED_BACK,
    RETRYING,
)
_PAUSED = Obstacle("Paused", "Changes are waiting. Set spec.paused to false to apply them.")


@dataclass(frozen=True)
class Outcome:
    """The state of the children after an update."""

    # None if there is no Deployment of ours.
    rollout: facts.Rollout | None = None
    # Why the Deployment is not as the spec says.
    obstacle: Obstacle | None = None
    # True if this release would render the pods otherwise.
    outdated: bool = False
    notices: Sequence[Notice] = ()
    # Why the Service is not. That keeps the resource from being Ready, and holds up nothing.
    service_obstacle: Obstacle | None = None
    # True if one of the notices is about a write that failed, and is to be tried again.
    must_retry: bool = False
    # True if the template that `status.rollback` asks for is gone, so that the spec's is applied.
    has_lost_template: bool = False


def inputs(status: Status) -> object:
    """Returns the parts of a status that the children depend on."""
    return status.rollout, status.overdue_replicas, _being_replaced(status), status.rollback


def _being_replaced(status: Status) -> str | None:
    repair = status.running_repair
    return repair.pod_uid if repair and repair.step is Step.SURGING else None


def _stamped(child: Json) -> Json:
    """Annotates a child with its own hash, by which a restarted operator sees that it need not apply it."""
    annotations = child["metadata"].get("annotations", {}) | {names.APPLIED_ANNOTATION: digest(child)}
    return child | {"metadata": child["metadata"] | {"annotations": annotations}}


def _comparable(live: Json, child: Json) -> Json:
    return peers.without_restarts(live, child) if child["kind"] == DEPLOYMENT else live


def _fingerprint(child: Json, live: Json) -> str:
    """Returns a hash that changes when the spec does, and when somebody edits the child."""
    metadata, ours = live["metadata"], child["metadata"]["annotations"]
    annotations = [metadata.get("annotations", {}).get(key) for key in ours]
    spec = _comparable(live, child)["spec"]
    return digest(
        [ours[names.APPLIED_ANNOTATION], annotations, spec, metadata["uid"], metadata.get("labels")]
    )


def _was_applied(resource: Resource, status: Status) -> bool:
    ready = status.condition(READY)
    is_current = status.observed_generation == resource.metadata.generation
    return is_current and ready is not None and ready.reason not in _NOT_APPLIED


def _wants_no_change(live: Json, child: Json, *, was_applied: bool) -> bool:
    """Whether `child` is what was last applied. `kubectl rollout undo` puts back older annotations too."""
    stamps = {each["metadata"].get("annotations", {}).get(names.APPLIED_ANNOTATION) for each in (live, child)}
    origin = pinned_template.made_from(live)
    return len(stamps) == 1 or (was_applied and origin not in (None, pinned_template.made_from(child)))


def _adjusted(
    child: Json, resource: Resource, status: Status, live: Json | None, found: list[facts.Pod]
) -> Json:
    """Adjusts the Deployment's replicas and strategy for a running rollout, rollback or Replace repair."""
    spec = resource.spec
    theirs = live["spec"]["template"]["metadata"].get("annotations", {}) if live else {}
    wanted = facts.template_hash(
        {"annotations": theirs | child["spec"]["template"]["metadata"]["annotations"]}
    )
    replaced = _being_replaced(status)
    needs_spare = spec.replicas > 0 and any(p.uid == replaced and p.template_hash == wanted for p in found)
    unavailable = rollout.max_unavailable(spec, status.rollout, wanted, found)
    if status.releases and (release := status.releases[-1].template_hash) == facts.release_of(wanted):
        unavailable = max(unavailable, rollout.lacking(spec.replicas, release, found))
    changes: Json = {
        "replicas": spec.replicas + needs_spare,
        "strategy": strategy(unavailable, spec.rollout.max_surge),
        "template": edits.owning_account_alias(child["spec"]["template"]),
    }
    if live and live["spec"].get("paused"):
        changes["paused"] = False
    return child | {"spec": child["spec"] | changes}


def _holds(live: Json, child: Json) -> bool:
    return all(pinned_template.contains(live[part], child[part]) for part in ("metadata", "spec"))


def _paused_changes(
    wanted: Json, running: Json | None, wanted_service: Json, live: dict[str, Json]
) -> Obstacle | None:
    """Returns an obstacle if `spec.paused` is holding back a change."""

    def summary(child: Json) -> object:
        annotations = child["spec"]["template"]["metadata"].get("annotations", {})
        return child["spec"]["replicas"], annotations.get(names.TEMPLATE_ANNOTATION)

    if running is None or SERVICE not in live:
        return _PAUSED
    # The stamp alone would also differ after a restore, and the fields alone after an edit by hand.
    stamp = live[SERVICE]["metadata"].get("annotations", {}).get(names.APPLIED_ANNOTATION)
    is_served = stamp in (None, digest(wanted_service)) or _holds(live[SERVICE], wanted_service)
    return None if is_served and summary(running) == summary(wanted) else _PAUSED


def _pod_labels(running: Json | None, found: list[facts.Pod]) -> list[Json]:
    future = [running["spec"]["template"]["metadata"]["labels"]] if running else []
    return [*future, *(dict(pod.labels) for replica in found for pod in replica.pods)]


class Children:
    """Keeps one resource's children up to date by server-side apply, and writes only what differs."""

    def __init__(
        self,
        cluster: Cluster,
        budgets: OtherBudgets,
        namespace: str,
        name: str,
        agent_image: str,
        agent_defaults: AgentDefaults = NO_DEFAULTS,
    ) -> None:
        self._cluster, self._namespace, self._name, self._agent_image = cluster, namespace, name, agent_image
        self._agent_defaults = agent_defaults
        self._applied: dict[str, str] = {}
        self._failures = Counter[str]()
        self.workload = SinglePods(cluster, namespace, name)
        self._was_applied = False
        self.budget = OwnBudget(budgets, namespace, name)
        self.undone = UndoneEdits(namespace, name)

    def choose_kind(self, *, is_group: bool) -> None:
        if is_group != isinstance(self.workload, Groups):
            self.workload = (Groups if is_group else SinglePods)(self._cluster, self._namespace, self._name)

    def _running(self, live: dict[str, Json]) -> Json | None:
        """Returns the child that runs the pods, as a Deployment."""
        child = live.get(self.workload.kind)
        return child and self.workload.as_deployment(child)

    async def update(
        self,
        resource: Resource,
        status: Status,
        found: list[facts.Pod],
        asked: str | None,
        *,
        is_partial: bool = False,
    ) -> Outcome:
        """Applies what differs. `found` are the resource's pods, and `asked` is its render annotation.

        `is_partial` is true if the stored spec has fields that this release does not know.
        """
        spec, workload, kind = resource.spec, self.workload, self.workload.kind
        self.budget.forget()
        self._was_applied = _was_applied(resource, status)
        live, taken = await self._claim(resource)
        if obstacle := taken.get(kind) or taken.get(SERVICE):
            return Outcome(obstacle=obstacle)

        running, outdated, is_lost = self._running(live), False, False
        warnings: list[Notice] = []
        try:
            fresh = deployment(resource, self._agent_image, self._agent_defaults)
        except InputError as error:
            obstacle = Obstacle("InvalidSpec", str(error), stalled=True)
            if running is None:
                return Outcome(obstacle=obstacle)
        else:
            running = running and peers.without_restarts(running, fresh)
            held = rollback.holds(status.rollback, spec, asked)
            if held and (earlier := await workload.history.with_template(held.to, running, fresh)):
                kept = pinned_template.restore(fresh, earlier)
            else:
                earlier = await workload.history.to_keep(spec, running, fresh, found)
                kept = pinned_template.keep(
                    fresh, spec, earlier, asked, was_applied=self._was_applied, is_partial=is_partial
                )
                outdated, is_lost = kept["spec"]["template"] != fresh["spec"]["template"], held is not None
            wanted = _adjusted(kept, resource, status, running, found)
            if spec.paused:
                obstacle = _paused_changes(wanted, running, service(resource), live)
            else:
                child = workload.manifest(wanted, live.get(kind), found, status)
                obstacle, warnings = await self._apply_workload(child, live, found)

        outcome = Outcome(None, obstacle, outdated)
        if running := self._running(live):
            if spec.paused and rollout.Progress(facts.rollout(running), found).is_rolling_out:
                obstacle = obstacle or _PAUSED
                await self._set(live, workload.pause(live[kind], found))
            elif obstacle and not spec.paused:
                # The pods that run are still scaled.
                spare = spec.replicas > 0 and _being_replaced(status) is not None
                with contextlib.suppress(ClusterError):
                    await self._set(live, {"replicas": spec.replicas + spare})
            seen = await workload.rollout(live[kind], spec, found)
            # An admission policy may quote what it refuses.
            seen = replace(seen, refusal=seen.refusal and without_values(seen.refusal, live[kind]))
            outcome = Outcome(seen, obstacle, outdated)

        if not spec.paused:
            outcome = replace(outcome, service_obstacle=await self._apply(service(resource), live))
        budgets, notices = await self.budget.decide(
            resource,
            rollout.unready_pods(found, status.overdue_replicas),
            _pod_labels(running, found),
            exists=BUDGET in live,
            is_taken=BUDGET in taken,
        )
        failures = [] if spec.paused else [await self._apply(child, live) for child in budgets]
        warnings += [Notice(reason=each.reason, message=each.message) for each in failures if each]
        must_retry = bool(warnings) or workload.must_poll
        return replace(
            outcome, notices=[*warnings, *notices], must_retry=must_retry, has_lost_template=is_lost
        )

    async def _claim(self, resource: Resource) -> tuple[dict[str, Json], dict[str, Obstacle]]:
        """Adopts orphans. Returns, by kind, the resource's children and why another name is not free."""
        live: dict[str, Json] = {}
        orphans: dict[str, Json] = {}
        taken: dict[str, Obstacle] = {}
        for kind in (self.workload.kind, SERVICE, BUDGET):
            try:
                child = await self._cluster.get(kind, self._namespace, self._name)
            except ClusterError as error:
                if kind != self.workload.kind or (obstacle := self.workload.explain(error)) is None:
                    raise
                return live, {kind: obstacle}
            if child is None:
                continue
            if adoption.is_owned(child, resource):
                live[kind] = child
            elif adoption.is_orphan(kind, child, resource):
                orphans[kind] = child
            else:
                message = (
                    f"A {kind} called {self._name} exists and does not belong to this resource. "
                    "Delete it, or give the resource another name."
                )
                taken[kind] = Obstacle("NameTaken", message, stalled=True)
        for kind, child in orphans.items():
            if taken.keys() - {BUDGET}:
                break
            try:
                live[kind] = await adoption.adopt(self._cluster, kind, child, resource)
            except ClusterError as error:
                if error.code not in _REFUSALS:
                    raise
                why = without_values(str(error), child)
                message = f"The API server refuses to let this resource adopt its orphaned {kind}: {why}"
                taken[kind] = Obstacle("ApplyRefused", message, stalled=True)
        return live, taken

    async def _patch(self, kind: str, live: dict[str, Json], change: Json | None) -> None:
        if change:
            live[kind] = await self._cluster.patch(kind, self._namespace, self._name, change)

    async def _set(self, live: dict[str, Json], fields: Json) -> None:
        kind = self.workload.kind
        if not pinned_template.contains(live[kind]["spec"], fields):
            await self._patch(kind, live, {"spec": fields})
            for field in fields:
                self.undone.patched(kind, field, live[kind]["spec"].get(field))

    def _is_in_place(self, child: Json, live: Json) -> bool:
        fingerprint = _fingerprint(child, live)
        if child["kind"] not in self._applied and _holds(_comparable(live, child), child):
            self._applied[child["kind"]] = fingerprint
        return self._applied.get(child["kind"]) == fingerprint

    async def _apply_workload(
        self, wanted: Json, live: dict[str, Json], found: list[facts.Pod]
    ) -> tuple[Obstacle | None, list[Notice]]:
        """Applies it with the labels that it has, if Kueue refuses to change the queue of running pods."""
        if (kind := wanted["kind"]) not in live:
            return await self._apply(wanted, live), []
        wanted = peers.sparing_starting_pods(wanted, live[kind], found)
        present = peers.labels(live[kind])
        refusal = await self._apply(wanted, live)
        if refusal is None or not refusal.stalled or peers.labels(wanted) == present:
            return refusal, []
        if obstacle := await self._apply(peers.relabelled(wanted, present), live):
            return obstacle, []
        message = (
            f"The {kind} keeps its old labels. Kueue takes another queue only while no pod is Ready, so "
            f"scale to 0 and back, and it never lets go of one. {refusal.message}"
        )
        return None, [Notice(reason="LabelRefused", message=message)]

    async def _apply(self, child: Json, live: dict[str, Json]) -> Obstacle | None:
        kind, child = child["kind"], _stamped(child)
        if kind in live and self._is_in_place(child, live[kind]):
            del self._failures[kind]
            self.undone.found_in_place(kind, _comparable(live[kind], child))
            return None
        before = _comparable(live[kind], child) if kind in live else None
        try:
            if kind == SERVICE and kind in live:
                await self._patch(kind, live, edits.moved_port(live[kind], child))
            live[kind] = await self._cluster.apply(child)
            if kind == DEPLOYMENT:
                await self._patch(kind, live, edits.additions(live[kind], child))
        except ClusterError as error:
            if kind == self.workload.kind and (obstacle := self.workload.explain(error)):
                return obstacle
            why = without_values(str(error), child)
            if error.code in _REFUSALS or _BAD_TYPE in why:
                return Obstacle("ApplyRefused", f"The API server refuses the {kind}: {why}", stalled=True)
            self._failures[kind] += 1
            if error.code == 401 or max(self._failures.values()) < LASTING_FAILURES:
                raise ClusterError(error.code, why) from None
            remedy = "Check the API server and its admission webhooks."
            return Obstacle("ApplyFailing", f"Applying the {kind} keeps failing. {remedy} {why}")
        del self._failures[kind]
        self._applied[kind] = _fingerprint(child, live[kind])
        is_unchanged = before is not None and _wants_no_change(before, child, was_applied=self._was_applied)
        self.undone.applied(kind, before, _comparable(live[kind], child), wants_no_change=is_unchanged)
        return None
