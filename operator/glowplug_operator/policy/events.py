"""Decides which events to post, by comparing the stored status with the new one. A restart repeats none."""

from collections.abc import Iterator

from glowplug_agent.api import speed
from glowplug_agent.api.status import Phase
from glowplug_operator.api import names
from glowplug_operator.api.conditions import (
    DRIFTING,
    OUTDATED,
    READY,
    REPAIRING,
    ROLLED_BACK,
    ROLLING_BACK,
    STALLED,
    Event,
    bounded,
)
from glowplug_operator.api.status import Rollback
from glowplug_operator.api.types import Condition, Repair, Status
from glowplug_operator.policy import repair
from glowplug_operator.policy.evictions import EVICTED, REJECTED
from glowplug_operator.policy.repair import requests
from glowplug_operator.policy.repair.choice import EXHAUSTED
from glowplug_operator.policy.status import begins_to_replace

# A new resource's first state gets no event: a thousand new resources would cost a thousand writes.
_FIRST_REASONS = ("Pending", "ScaledToZero")
# These are warnings even while they may still pass.
_WARNING_REASONS = ("ApplyFailing", EVICTED, REJECTED)
# These get no event, since the verdict or the warning already had one.
_SILENT_REASONS = ("Idle", "NotAllowed", "CRDOutdated")


def _condition(status: Status, kind: str) -> Condition:
    found = status.condition(kind)
    assert found is not None
    return found


def _has_new_reason(old: Status, new: Status, kind: str) -> bool:
    before = old.condition(kind)
    return before is None or before.reason != _condition(new, kind).reason


def _of_readiness(old: Status, new: Status) -> Iterator[Event]:
    ready, is_stalled = _condition(new, READY), _condition(new, STALLED).status == "True"
    if (before := old.condition(READY)) is None and ready.reason in _FIRST_REASONS:
        return
    # A rollback gets one event once the Deployment has the earlier template, and one for each new hold-up.
    held_by, was_held_by = (each.rollback.held_by if each.rollback else "" for each in (new, old))
    if (
        ready.reason == ROLLED_BACK
        and held_by not in ("", was_held_by)
        and not _has_new_reason(old, new, READY)
    ):
        yield Event(held_by, ready.message, warning=True)
    if ready.reason == ROLLING_BACK or (ready.reason == ROLLED_BACK and not _has_new_reason(old, new, READY)):
        return
    # A second failure for the same reason gets an event if the spec was edited in between.
    was = old.condition(STALLED)
    has_failed_anew = not (was and was.status == "True") or old.observed_generation != new.observed_generation
    # vLLM's start takes minutes under one reason, and its message names the stage.
    has_new_stage = ready.reason == Phase.STARTING and before is not None and before.message != ready.message
    if _has_new_reason(old, new, READY) or has_new_stage or (is_stalled and has_failed_anew):
        yield Event(ready.reason, ready.message, warning=is_stalled or ready.reason in _WARNING_REASONS)


def _of_drift(old: Status, new: Status) -> Iterator[Event]:
    was, drifting = old.condition(DRIFTING), _condition(new, DRIFTING)
    has_moved = was is not None and was.subject != drifting.subject
    if drifting.status == "True" and (has_moved or _has_new_reason(old, new, DRIFTING)):
        yield Event(drifting.reason, drifting.message, warning=True)
    elif was and was.status == "True" and drifting.status == "False":
        yield Event(drifting.reason, drifting.message, warning=False)


def ended_repairs(old: Status, new: Status) -> list[Repair]:
    running = old.running_repair
    return [each for each in new.repairs if running and each.id == running.id and each.state != "Running"]


def _of_repairs(old: Status, new: Status) -> Iterator[Event]:
    for each in ended_repairs(old, new):
        message = bounded(f"{repair.describe(each)}: {each.state.lower()}. {each.message}")
        yield Event(f"Repair{each.state}", message, warning=each.state == "Failed")
    running, before, shown = new.running_repair, old.running_repair, _condition(new, REPAIRING)
    if running and (before is None or before.id != running.id):
        yield Event(running.action.value, f"{repair.describe(running)} has started.", warning=False)
    elif (
        shown.status == "False"
        and shown.reason not in _SILENT_REASONS
        and _has_new_reason(old, new, REPAIRING)
    ):
        yield Event(shown.reason, shown.message, warning=shown.reason in (*EXHAUSTED, "InvalidRequest"))


def _of_requests(old: Status, new: Status) -> Iterator[Event]:
    """A request has events of its own, since the Repairing condition may be about another repair."""
    if asked := new.repair_request:
        before = old.repair_request if old.repair_request and old.repair_request.text == asked.text else None
        if (refusal := requests.refusal(asked)) and not (before and before.problem):
            yield Event(refusal.reason, refusal.message, warning=True)
        elif asked.waiting and not (before and before.waiting == asked.waiting):
            yield Event("RepairWaiting", asked.waiting, warning=False)
    if (answer := new.rollback_request) and answer.problem and answer != old.rollback_request:
        message = f"The annotation {names.ROLLBACK_ANNOTATION} is ignored. {answer.problem}"
        yield Event("InvalidRequest", message, warning=True)


def begun_rollback(old: Status, new: Status) -> Rollback | None:
    was, now = (each.rollback and (each.rollback.failed, each.rollback.started_at) for each in (old, new))
    return new.rollback if now != was else None


def _of_releases(old: Status, new: Status) -> Iterator[Event]:
    for each in new.releases:
        if old.rollback and (old.rollback.to, old.rollback.failed) == (each.template_hash, each.missing_for):
            message = (
                f"The pods cannot return to template {each.template_hash}: its ReplicaSet is gone, or the "
                "operator may not list ReplicaSets. Apply the previous spec."
            )
            yield Event("RollbackFailed", message, warning=True)
    if old.releases and new.releases[1:] and old.releases[-1].template_hash == new.releases[-2].template_hash:
        before, latest = new.releases[-2:]
        found = [
            (own.device, speed.slowdowns(own, theirs)) for own in latest.speeds for theirs in before.speeds
        ]
        compared = [f"On {device}: {speed.describe(percents)}." for device, percents in found if percents]
        summary = " ".join(compared) or "The two have no speed figures from the same GPU model and sizes."
        message = f"Template {latest.template_hash} is warm, in place of {before.template_hash}. {summary}"
        yield Event("Released", message, warning=False)


def events(old: Status, new: Status) -> list[Event]:
    found = [
        Event(each.reason, each.message, warning=True) for each in new.warnings if each not in old.warnings
    ]
    if begins_to_replace(old.rollout, new.rollout):
        message = "There is no room for one more pod, so each old pod now leaves before its successor starts."
        found.append(Event("ReplacingFirst", message, warning=False))
    if (outdated := _condition(new, OUTDATED)).status == "True" and _has_new_reason(old, new, OUTDATED):
        found.append(Event(outdated.reason, outdated.message, warning=False))
    found += [*_of_releases(old, new), *_of_readiness(old, new), *_of_drift(old, new), *_of_repairs(old, new)]
    said = {event.message for event in found}
    return [*found, *(event for event in _of_requests(old, new) if event.message not in said)]
