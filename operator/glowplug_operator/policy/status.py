"""Decides a resource's status from the facts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api import names, owners
from glowplug_operator.api.conditions import (
    DRIFTING,
    OUTDATED,
    READY,
    RECONCILING,
    REPAIRING,
    RETRYING,
    ROLLED_BACK,
    STALLED,
    Claim,
    bounded,
    condition,
)
from glowplug_operator.api.types import BudgetSpec, Notice, RolloutRecord, RolloutSpec, Status
from glowplug_operator.policy import evictions, group_rollout, patience, repair, rollback, rollout, warmth
from glowplug_operator.policy.diagnosis import Obstacle, diagnose, refused
from glowplug_operator.policy.facts import LONG_AGO, EndedPod, Pod, Rollout
from glowplug_operator.policy.rollout import Progress

MAX_WARNINGS = 10

_CURRENT = Claim("False", "Current", "")
_OUTDATED = Claim(
    "True",
    "OlderRendering",
    "The pods keep the agent and the template that an earlier operator gave them. To roll out the present "
    f"ones, give the resource's annotation {names.RENDER_ANNOTATION} a new value.",
)


@dataclass(frozen=True)
class Facts:
    """All that a reconcile has learnt of one resource."""

    name: str
    generation: int
    # None if there is no Deployment of ours, and then there is an `obstacle`.
    rollout: Rollout | None
    pods: Sequence[Pod] = ()
    # By pod UID.
    reports: Mapping[str, Report] = field(default_factory=dict)
    notices: Sequence[Notice] = ()
    # Why the spec is not applied.
    obstacle: Obstacle | None = None
    outdated: bool = False
    # True while the resource is paused, or its status cannot keep the records.
    frozen: bool = False
    leaving: int = 0
    freed_at: datetime = LONG_AGO
    rollout_policy: RolloutSpec = field(default_factory=RolloutSpec)
    budget_policy: BudgetSpec = field(default_factory=BudgetSpec)
    # The UIDs of Ready pods whose agents an operator that has just started is still to hear from.
    unheard: Collection[str] = ()
    ended: Sequence[EndedPod] = ()
    namespace: str = ""
    # True if each of `pods` stands for a group.
    is_group: bool = False
    # The names of pods that are still terminating well after their grace period.
    stuck: Sequence[str] = ()

    @property
    def progress(self) -> Progress | None:
        return Progress(self.rollout, self.pods, self.leaving, self.freed_at) if self.rollout else None


def _current(facts: Facts) -> list[Pod]:
    if facts.obstacle or facts.rollout is None:
        return []
    return [pod for pod in facts.pods if pod.template_hash == facts.rollout.template_hash]


def _of_pod(
    pod: Pod, facts: Facts, progress: Progress, record: RolloutRecord | None, now: datetime
) -> Obstacle:
    """Returns why a pod is not Ready, or why its agent says that it should not be."""
    why = diagnose(pod, facts.reports.get(pod.uid))
    if pod.ready:
        why = replace(why, message=f"{why.message} {warmth.STILL_ROUTED}")
    if pod.unschedulable is not None:
        why = rollout.explain_wait(progress, facts.rollout_policy, record, why, now)
    why = patience.with_start(why, pod, progress.rollout.deadline_seconds, now)
    return patience.with_pod(why, pod, facts.rollout_policy, now)


def _of_groups(
    facts: Facts, progress: Progress, record: RolloutRecord | None, now: datetime
) -> Obstacle | None:
    """Returns what holds up a LeaderWorkerSet, and would not hold up a Deployment."""
    pods, wanted = facts.pods, progress.rollout.template_hash
    if facts.stuck:
        message = (
            f"Pod {facts.stuck[0]} does not end, so its group cannot be made again. If its node is lost, "
            f"delete that Node, or run `kubectl delete pod {facts.stuck[0]} --force`."
        )
        return Obstacle("PodStuck", message, stalled=True)
    overdue = rollout.overdue_pods(progress, facts.budget_policy, now)
    if group_rollout.keeps_extra_group(pods, wanted, progress.rollout.desired, overdue):
        message = (
            "The rollout waits for the groups of the last one, so that its extra group can go on serving."
        )
        return Obstacle("RollingOut", message)
    replaces_first = facts.rollout_policy.strategy == "ReplaceFirst" or (record and record.replacing_first)
    blocking = group_rollout.out_of_reach(pods, wanted)
    if blocking and replaces_first and group_rollout.is_last_to_serve(pods):
        why = diagnose(blocking[0], facts.reports.get(blocking[0].uid))
        message = (
            f"To reach the group of pod {blocking[0].name}, the rollout would have to stop the only one that "
            "serves. Make room and set spec.rollout.strategy to Surge, or accept the outage and scale to "
            f"{group_rollout.index_of(blocking[0]) + 1}. {why.message}"
        )
        return Obstacle("WaitingForGroup", message, stalled=why.stalled)
    return None


def _obstacle(facts: Facts, record: RolloutRecord | None, now: datetime) -> Obstacle | None:
    """Returns why the resource is not Ready. Pods of an older spec are ignored, since they are leaving."""
    progress, current = facts.progress, _current(facts)
    if facts.obstacle or progress is None:
        return facts.obstacle
    desired, refusal = progress.rollout.desired, progress.rollout.refusal
    if desired == 0:
        return Obstacle("ScalingDown", "The last pods are being removed.") if facts.pods else None
    waiting = [pod for pod in current if not pod.ready or warmth.is_disputed(pod, facts.reports.get(pod.uid))]
    # A pod beyond that number is a Replace's spare, or is about to be removed.
    if not progress.is_rolling_out and len(current) - len(waiting) >= desired:
        return None

    if facts.is_group and (held := _of_groups(facts, progress, record, now)):
        return held
    # `rollout.maxSurge` may ask for more extra pods than there is room for.
    if progress.is_surging:
        waiting = [pod for pod in waiting if pod.unschedulable is None]
    if refusal is not None and not (progress.is_surging and progress.is_over_quota):
        why = refused(refusal)
        if progress.is_over_quota:
            why = rollout.explain_wait(progress, facts.rollout_policy, record, why, now)
        return patience.briefly(why, progress.rollout.refused_since, now)

    found = [_of_pod(pod, facts, progress, record, now) for pod in waiting]
    ended = [pod for pod in facts.ended if pod.template_hash == progress.rollout.template_hash]
    if evicted := evictions.explain(ended, current, now):
        # A failure of a live pod is newer. Otherwise the eviction says why that pod is starting.
        found = [*(each for each in found if each.stalled), evicted]
    worst = max(found, key=lambda obstacle: obstacle.stalled, default=None)
    if worst and (worst.stalled or not progress.rollout.overdue):
        return worst
    if worst:
        return Obstacle("ProgressDeadlineExceeded", f"The rollout is overdue. {worst.message}", stalled=True)
    if progress.is_rolling_out:
        return Obstacle("RollingOut", "Pods of an older spec are being replaced.")
    return Obstacle("Pending", "Pods are being created.")


def _warnings(facts: Facts) -> list[Notice]:
    # They name no pod: replicas mostly share them, and each change is announced.
    heard = [pod for pod in facts.pods if pod.uid not in facts.unheard]
    notices = [*facts.notices, *warmth.notices(heard, facts.reports, facts.notices)]
    found = [(notice.reason, notice.message) for notice in notices]
    for pod in facts.pods:
        if (report := facts.reports.get(pod.uid)) and report.ready:
            if report.phase is Phase.FAILED:
                found.append(("WarmupFailed", report.message))
            found += [("WarmupWarning", warning) for warning in report.warnings]
            port = report.engine and report.engine.port
            if port and pod.served_port and port != pod.served_port:
                message = (
                    f"vLLM listens on port {port}, and the Service sends to {pod.served_port}. "
                    f"Add --port={port} to spec.args, or declare that port as "
                    f"`{names.ENGINE_PORT_NAME}` in spec.podTemplate."
                )
                found.append(("WrongPort", message))
    unique = list(dict.fromkeys(found))[:MAX_WARNINGS]
    return [Notice(reason=reason, message=bounded(message)) for reason, message in unique]


def _is_unchanged(facts: Facts, old: Status) -> bool:
    """Whether the stored status describes this spec and as many pods, as far as Kubernetes can tell."""
    if old.rollback or getattr(old.condition(READY), "reason", "") == RETRYING:
        return False
    counts = facts.generation, len(facts.pods), sum(pod.ready for pod in facts.pods)
    return counts == (old.observed_generation, old.replicas, old.ready_replicas)


def needs_help(status: Status) -> bool:
    """Whether it is stalled by more than a rollback, which leaves the pods serving."""
    stalled = status.condition(STALLED)
    if stalled is None or stalled.status != "True":
        return False
    return stalled.reason != ROLLED_BACK or bool(status.rollback and status.rollback.held_by)


def begins_to_replace(old: RolloutRecord | None, new: RolloutRecord | None) -> bool:
    return new is not None and new.replacing_first and not (old and old.replacing_first)


def decide(
    facts: Facts,
    drifting: Claim,
    repairs: repair.Decision,
    old: Status,
    now: datetime,
    release: rollback.Decision | None = None,
) -> Status:
    """Returns the new status, given the decisions on drift, on repairs and on rolling back."""
    release = release or rollback.unchanged(old)
    facts = replace(facts, rollout_policy=rollback.hurried(facts.rollout_policy, release, facts.progress))
    record, overdue = old.rollout, old.overdue_replicas
    if (progress := facts.progress) and not facts.frozen:
        overdue = rollout.overdue_pods(progress, facts.budget_policy, now)
        if not facts.obstacle:
            record = rollout.track(
                progress,
                facts.rollout_policy,
                record,
                old.ready_replicas,
                now,
                is_rollback=bool(release.rollback),
            )
    if begins_to_replace(old.rollout, record):
        facts = replace(facts, freed_at=now)

    obstacle, warnings = _obstacle(facts, record, now), _warnings(facts)
    rolled_back = release.rollback
    if progress and not facts.obstacle:
        obstacle, rolled_back = rollback.explain(release, progress, obstacle, facts.namespace, facts.name)
    serving = sum(pod.ready for pod in facts.pods)
    unit = "groups" if facts.is_group else "pods"
    selector = owners.serving(facts.name, is_group=facts.is_group)
    count = f"{serving} of {len(facts.pods)} {unit} are serving." if facts.pods else "spec.replicas is 0."
    is_stalled = obstacle is not None and obstacle.stalled
    shown, stalled = old.condition(READY), old.condition(STALLED)
    if facts.unheard and obstacle is None and shown and stalled and _is_unchanged(facts, old):
        # What the agents told the last operator stands, as their reports do after a lost scrape.
        ready = Claim(shown.status, shown.reason, shown.message)
        is_stalled, warnings = stalled.status == "True", old.warnings
    elif obstacle is None:
        reason = warmth.ready_reason(facts.pods, facts.reports, has_warnings=bool(warnings))
        ready = Claim("True", reason, " ".join([count, *(warning.message for warning in warnings)]))
    else:
        # A suspect flag is the likeliest cause of a crash.
        hints = [notice.message for notice in facts.notices]
        ready = Claim("False", obstacle.reason, " ".join([obstacle.message, *hints]))

    holds, absent = replace(ready, status="True"), Claim("False", ready.reason, "")
    claims = {
        READY: ready,
        RECONCILING: holds if ready.status != "True" and not is_stalled else absent,
        STALLED: holds if is_stalled else absent,
        DRIFTING: drifting,
        REPAIRING: repairs.claim,
        OUTDATED: _OUTDATED if facts.outdated else _CURRENT,
    }
    return Status(
        observed_generation=facts.generation,
        replicas=len(facts.pods),
        ready_replicas=serving,
        updated_replicas=0 if release.rollback or release.is_retry else len(_current(facts)),
        overdue_replicas=overdue,
        selector=",".join(f"{key}={value}" for key, value in selector.items()),
        conditions=[
            condition(kind, claim, old.condition(kind), facts.generation, now)
            for kind, claim in claims.items()
        ],
        warnings=warnings,
        rollout=record,
        repairs=repairs.repairs,
        repair_request=repairs.request,
        releases=release.releases,
        rollback=rolled_back,
        rollback_request=release.request,
    )
