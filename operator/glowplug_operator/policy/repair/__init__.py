"""Decides what is done about drift.

`choice` and `requests` pick a repair, `guards` check that it is safe, and `steps` advance it. The caller
writes a decision to the status first, and only then annotates the pods.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from glowplug_operator.api.conditions import Claim, bounded
from glowplug_operator.api.types import REQUESTED, Action, Repair, RepairRequest, Status, Step
from glowplug_operator.policy.repair import choice, requests, steps
from glowplug_operator.policy.repair.fleet import Fleet, Hold, Start

# How many repairs the status keeps, apart from those that still count against a limit.
KEPT_REPAIRS = 10
IDLE = Claim("False", "Idle", "No repair is needed.")

_DOING = {
    Step.ORDERING: "The pod is being told.",
    Step.WORKING: "The agent is at work.",
    Step.SURGING: "One more pod is being warmed.",
    Step.RETIRING: "The new pod serves, and the old one is being removed.",
    Step.CHECKING: "The result is being checked.",
}


@dataclass(frozen=True)
class Decision:
    repairs: list[Repair]
    request: RepairRequest | None
    # The `Repairing` condition.
    claim: Claim
    # By pod UID, the annotations to set. None removes one.
    annotations: dict[str, dict[str, str | None]] = field(default_factory=dict)


def describe(repair: Repair) -> str:
    return f"{repair.action} of pod {repair.pod} ({repair.cause})"


def _intent(start: Start, boot: str, repair_id: str, now: datetime, *, fallback: bool = False) -> Repair:
    """Returns the record of a repair that is about to start."""
    return Repair(
        id=repair_id,
        action=start.action,
        cause=start.cause,
        pod=start.pod.name,
        pod_uid=start.pod.uid,
        boot=boot[:128],
        fallback=fallback,
        step=Step.ORDERING,
        started_at=now,
        changed_at=now,
    )


def _fallback(failed: Repair, fleet: Fleet, repair_id: str, now: datetime) -> list[Repair]:
    """Returns a Restart for a Replace that found no room. Its guards run once the extra pod is gone."""
    pod = next((pod for pod in fleet.serving if pod.uid == failed.pod_uid), None)
    if pod is None or len(fleet.serving) < 2:
        return []
    return [_intent(Start(Action.RESTART, pod, failed.cause), failed.boot, repair_id, now, fallback=True)]


def _annotations(repairs: Sequence[Repair], fleet: Fleet, *, marks: bool) -> dict[str, dict[str, str | None]]:
    """Returns the pod annotations to set or remove. An order left behind could be carried out unguarded."""
    found: dict[str, dict[str, str | None]] = {}
    pods = {pod.uid: pod for pod in fleet.pods}
    for repair in repairs:
        if (pod := pods.get(repair.pod_uid)) is None:
            continue
        key, value = steps.mark(repair)
        if repair.state != "Running":
            if steps.is_marked(pod, repair):
                found.setdefault(pod.uid, {})[key] = None
        elif marks:
            found.setdefault(pod.uid, {})[key] = value
        elif steps.is_marked(pod, repair):
            # An earlier Replace of this pod had the same mark.
            found.get(pod.uid, {}).pop(key, None)
    return {uid: changes for uid, changes in found.items() if changes}


def _without_lapsed(fleet: Fleet, repairs: Sequence[Repair], now: datetime) -> Fleet:
    return replace(fleet, lapsed_orders=steps.lapsed_orders(repairs, fleet, now))


def _next(
    fleet: Fleet,
    repairs: Sequence[Repair],
    request: RepairRequest | None,
    asked: Start | Hold | None,
    now: datetime,
) -> Start | Hold | None:
    if isinstance(asked, Start):
        return asked
    own = choice.choose(fleet, repairs, now)
    if isinstance(own, Start) or (own and own.reason in choice.EXHAUSTED):
        return own
    return asked or own or requests.refusal(request)


def decide(fleet: Fleet, old: Status, annotation: str | None, repair_id: str, now: datetime) -> Decision:
    """Advances the running repair, or starts one with the id `repair_id`. Raises `DryRunNeededError`."""
    now = now.replace(microsecond=0)
    repairs, marks, claim, waiting = list(old.repairs), False, IDLE, ""
    request = requests.track(annotation, old.repair_request, fleet)

    if running := old.running_repair:
        move = steps.advance(running, _without_lapsed(fleet, repairs, now), now)
        repairs[-1], marks = move.repair, move.marks
        if move.falls_back:
            repairs += _fallback(move.repair, fleet, repair_id, now)
        if request and request.repair == running.id:
            # What failed on one pod is not tried on the others.
            pods = [] if repairs[-1].state == "Failed" and not move.was_futile else request.pods
            request = request.model_copy(update={"pods": pods, "repair": repairs[-1].id})

    if not repairs or repairs[-1].state != "Running":
        fleet = _without_lapsed(fleet, repairs, now)
        request = requests.expire(request, fleet, repairs, now)
        asked = requests.choose(request, fleet)
        waiting = asked.message if isinstance(asked, Hold) else ""
        found = _next(fleet, repairs, request, asked, now)
        if isinstance(found, Start):
            repairs.append(_intent(found, fleet.reports[found.pod.uid].boot or "", repair_id, now))
            marks = True
            if request and found.cause == REQUESTED:
                pods = [name for name in request.pods if name != found.pod.name]
                request = request.model_copy(update={"pods": pods, "repair": repair_id})
        elif found:
            claim = Claim("False", found.reason, found.message)
    if repairs and (last := repairs[-1]).state == "Running":
        claim = Claim("True", last.action.value, f"{describe(last)}. {_DOING[last.step]}")
        if request and request.pods and request.repair != last.id:
            waiting = waiting or f"The repair that you asked for waits until the {describe(last)} has ended."
    request = request and request.model_copy(update={"waiting": bounded(waiting)})

    kept = [each for each in repairs[:-KEPT_REPAIRS] if choice.counts(each, now)] + repairs[-KEPT_REPAIRS:]
    return Decision(kept, request, claim, _annotations(kept, fleet, marks=marks))
