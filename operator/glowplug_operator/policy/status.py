"""Decides a resource's status from the facts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api import names
from glowplug_operator.api.conditions import (
    DRIFTING,
    OUTDATED,
    READY,
    RECONCILING,
    REPAIRING,
    STALLED,
    Claim,
    bounded,
    condition,
)
from glowplug_operator.api.types import BudgetSpec, Notice, RolloutRecord, RolloutSpec, Status
from glowplug_operator.policy import repair, rollout
from glowplug_operator.policy.diagnosis import Obstacle, diagnose
from glowplug_operator.policy.facts import LONG_AGO, Pod, Rollout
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

    @property
    def progress(self) -> Progress | None:
        return Progress(self.rollout, self.pods, self.leaving, self.freed_at) if self.rollout else None


def _current(facts: Facts) -> list[Pod]:
    if facts.obstacle or facts.rollout is None:
        return []
    return [pod for pod in facts.pods if pod.template_hash == facts.rollout.template_hash]


def _obstacle(facts: Facts, record: RolloutRecord | None, now: datetime) -> Obstacle | None:
    """Returns why the resource is not Ready. Pods of an older spec are ignored, since they are leaving."""
    progress, current = facts.progress, _current(facts)
    if facts.obstacle or progress is None:
        return facts.obstacle
    desired, refusal = progress.rollout.desired, progress.rollout.refusal
    if desired == 0:
        return Obstacle("ScalingDown", "The last pods are being removed.") if facts.pods else None
    # A pod beyond that number is a Replace's spare, or is about to be removed.
    if not progress.is_rolling_out and sum(pod.ready for pod in current) >= desired:
        return None

    def lack_of_room(why: Obstacle) -> Obstacle:
        return rollout.explain_wait(progress, facts.rollout_policy, record, why, now)

    if refusal is not None:
        refused = Obstacle("PodRefused", f"A pod cannot be created: {refusal}", stalled=True)
        return lack_of_room(refused) if progress.is_over_quota else refused

    found = []
    for pod in (pod for pod in current if not pod.ready):
        why = diagnose(pod, facts.reports.get(pod.uid))
        if pod.gated:
            why = Obstacle("WaitingForRoom", f"Pod {pod.name} is held by a scheduling gate.")
        found.append(why if pod.unschedulable is None else lack_of_room(why))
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
    found = [(notice.reason, notice.message) for notice in facts.notices]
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


def _ready_reason(pods: int, warnings: Sequence[Notice]) -> str:
    reasons = {warning.reason for warning in warnings}
    if not pods:
        return "ScaledToZero"
    if "WarmupFailed" in reasons:
        return "ServingCold"
    return "WarmWithWarnings" if reasons else "Warm"


def begins_to_replace(old: RolloutRecord | None, new: RolloutRecord | None) -> bool:
    return new is not None and new.replacing_first and not (old and old.replacing_first)


def decide(facts: Facts, drifting: Claim, repairs: repair.Decision, old: Status, now: datetime) -> Status:
    """Returns the new status, given the decisions on drift and repairs."""
    record, overdue = old.rollout, old.overdue_replicas
    if (progress := facts.progress) and not facts.frozen:
        overdue = rollout.overdue_pods(progress, facts.budget_policy, now)
        if not facts.obstacle:
            record = rollout.track(progress, facts.rollout_policy, record, old.ready_replicas, now)
    if begins_to_replace(old.rollout, record):
        facts = replace(facts, freed_at=now)

    obstacle, warnings = _obstacle(facts, record, now), _warnings(facts)
    serving = sum(pod.ready for pod in facts.pods)
    count = f"{serving} of {len(facts.pods)} pods are serving." if facts.pods else "spec.replicas is 0."
    if obstacle is None:
        reason = _ready_reason(len(facts.pods), warnings)
        ready = Claim("True", reason, " ".join([count, *(warning.message for warning in warnings)]))
    else:
        # A suspect flag is the likeliest cause of a crash.
        hints = [notice.message for notice in facts.notices]
        ready = Claim("False", obstacle.reason, " ".join([obstacle.message, *hints]))

    holds, absent = replace(ready, status="True"), Claim("False", ready.reason, "")
    claims = {
        READY: ready,
        RECONCILING: holds if obstacle and not obstacle.stalled else absent,
        STALLED: holds if obstacle and obstacle.stalled else absent,
        DRIFTING: drifting,
        REPAIRING: repairs.claim,
        OUTDATED: _OUTDATED if facts.outdated else _CURRENT,
    }
    return Status(
        observed_generation=facts.generation,
        replicas=len(facts.pods),
        ready_replicas=serving,
        updated_replicas=len(_current(facts)),
        overdue_replicas=overdue,
        selector=names.selector_text(facts.name),
        conditions=[
            condition(kind, claim, old.condition(kind), facts.generation, now)
            for kind, claim in claims.items()
        ],
        warnings=warnings,
        rollout=record,
        repairs=repairs.repairs,
        repair_request=repairs.request,
    )
