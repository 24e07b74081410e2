"""Chooses which drifting pod gets which repair, and when to stop trying."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from glowplug_operator.api.conditions import timestamp
from glowplug_operator.api.types import REQUESTED, Action, Repair, Step
from glowplug_operator.policy.drift import Verdict, blind_spot
from glowplug_operator.policy.drift.verdicts import CACHE_VERDICTS
from glowplug_operator.policy.facts import Pod
from glowplug_operator.policy.repair import guards
from glowplug_operator.policy.repair.fleet import Fleet, Hold, Start

# How long a repair counts against the limits.
ATTEMPT_WINDOW = timedelta(hours=24)
# For the whole resource. It also bounds the status, which must hold every repair that counts.
MAX_REPAIRS = 30
# How long past `drift.forSeconds` another pod's verdict is awaited.
CONFIRMATION_SECONDS = 120
# The reasons with which the operator has given up.
EXHAUSTED = ("AttemptsExhausted", "WarmupMissesTraffic")


_MISSES_TRAFFIC = (
    "The warm-up does not cover the traffic, so another fresh pod would drift too. "
    "Add such requests to spec.warmup.requests, or follow the remedy in the Drifting condition."
)


def helps(action: Action, verdict: Verdict) -> bool:
    """Whether the action can fix the verdict. A Rewarm fixes only torch's cache."""
    return action is not Action.REWARM or verdict in CACHE_VERDICTS


def counts(repair: Repair, now: datetime) -> bool:
    """Whether a repair counts against the limits. One that a user asked for does not."""
    return repair.cause != REQUESTED and now - repair.changed_at < ATTEMPT_WINDOW


def _usable_actions(pod: Pod, fleet: Fleet, recent: Sequence[Repair]) -> list[Action]:
    """Returns the allowed repairs that can help, mildest first, without a milder one that has failed."""
    if fleet.spec.drift.action == "Report":
        return []
    allowed = list(Action)[: list(Action).index(Action(fleet.spec.drift.action)) + 1]
    allowed = [action for action in allowed if not (action is Action.REPLACE and fleet.spec.is_group)]
    helpful = [action for action in allowed if helps(action, fleet.suspicions[pod.uid].finding.verdict)]
    failed = {repair.action for repair in recent if repair.pod_uid == pod.uid and repair.state == "Failed"}
    return [action for action in helpful if action not in failed or action is helpful[-1]]


def _restarts(pod: Pod, recent: Sequence[Repair]) -> list[Repair]:
    """Returns the repairs that gave this pod a fresh engine."""
    return [
        repair
        for repair in recent
        if repair.action is not Action.REWARM
        and repair.step is Step.CHECKING
        and (repair.replacement or repair.pod) == pod.name
    ]


def _most_pods_drift(fleet: Fleet, recent: Sequence[Repair], now: datetime) -> Hold | None:
    """Holds back restarts if most pods drift: a fresh pod would meet the same traffic and drift too."""

    def is_most(count: int) -> bool:
        return count > max(1, len(fleet.pods) / 2)

    candidates = [
        fleet.suspicions[pod.uid]
        for pod in fleet.pods
        if pod.uid in fleet.suspicions and Action.REWARM not in _usable_actions(pod, fleet, recent)
    ]
    if is_most(count := sum(pending.confirmed for pending in candidates)):
        message = f"{count} of {len(fleet.pods)} pods would need a restart. {_MISSES_TRAFFIC}"
        return Hold("WarmupMissesTraffic", message)
    # Pods that meet the same traffic pass forSeconds a scrape or two apart.
    # A verdict is neither confirmed nor cleared while its pod cannot be judged.
    cutoff = now - timedelta(seconds=fleet.spec.drift.for_seconds + CONFIRMATION_SECONDS)
    if is_most(sum(pending.confirmed or pending.since > cutoff for pending in candidates)):
        return Hold("OthersSuspected", "Most pods show signs of drift, and their verdicts are awaited.")
    return None


def _reason_to_give_up(
    pod: Pod, first: Action, fleet: Fleet, recent: Sequence[Repair], now: datetime
) -> Hold | None:
    verdict = fleet.suspicions[pod.uid].finding.verdict
    if any(first is not Action.REWARM or repair.cause == verdict for repair in _restarts(pod, recent)):
        return Hold("WarmupMissesTraffic", f"It drifts again after a fresh start. {_MISSES_TRAFFIC}")
    if first is not Action.REWARM:
        if any(
            other.uid in fleet.suspicions
            and fleet.suspicions[other.uid].confirmed
            and any(repair.cause == fleet.suspicions[other.uid].finding.verdict for repair in restarts)
            for other in fleet.pods
            if (restarts := _restarts(other, recent))
        ):
            return Hold("WarmupMissesTraffic", f"A fresh pod drifts again. {_MISSES_TRAFFIC}")
        if hold := _most_pods_drift(fleet, recent, now):
            return hold
    remedy = "See status.repairs, and follow the remedy in the Drifting condition."
    attempts = sum(repair.pod_uid == pod.uid and not repair.fallback for repair in recent)
    if attempts >= fleet.spec.drift.max_attempts:
        return Hold(
            "AttemptsExhausted", f"It has used up drift.maxAttempts ({attempts}) for 24 hours. {remedy}"
        )
    if len(recent) >= MAX_REPAIRS:
        return Hold("AttemptsExhausted", f"The resource has had {len(recent)} repairs in 24 hours. {remedy}")
    return None


def _for_pod(pod: Pod, fleet: Fleet, repairs: Sequence[Repair], now: datetime) -> Start | Hold:
    policy, verdict = fleet.spec.drift, fleet.suspicions[pod.uid].finding.verdict
    recent = [repair for repair in repairs if counts(repair, now)]
    if not (actions := _usable_actions(pod, fleet, recent)):
        needed = next(action for action in Action if helps(action, verdict))
        advice = pod.repair_advice("To ask for one, run")
        return Hold("NotAllowed", f"It needs a {needed}, and spec.drift.action is {policy.action}.{advice}")
    if hold := _reason_to_give_up(pod, actions[0], fleet, recent, now):
        return hold
    # A user's attempt that could not fix this verdict does not delay the repair that can.
    earlier = [each for each in repairs if each.cause != REQUESTED or helps(each.action, verdict)]
    if earlier and now < (end := earlier[-1].changed_at + timedelta(seconds=policy.cooldown_seconds)):
        return Hold("CoolingDown", f"The next repair may start at {timestamp(end)}.")

    hold = guards.objection(actions[0], pod, fleet)
    if hold is None:
        return Start(actions[0], pod, verdict)
    # Replace takes no pod out of the Service, so it can do what a Restart may not.
    if actions == [Action.RESTART, Action.REPLACE] and guards.objection(Action.REPLACE, pod, fleet) is None:
        return Start(Action.REPLACE, pod, verdict)
    return hold


def choose(fleet: Fleet, repairs: Sequence[Repair], now: datetime) -> Start | Hold | None:
    """Returns the repair to start, or why none may start. None if no pod drifts."""
    drifting = [
        (list(Verdict).index(pending.finding.verdict), pending.since, pod)
        for pod in fleet.pods
        if (pending := fleet.suspicions.get(pod.uid))
        and pending.confirmed
        and blind_spot(pod, fleet.reports.get(pod.uid)) is None
    ]
    holds = []
    for *_, pod in sorted(drifting, key=lambda item: item[:2]):
        found = _for_pod(pod, fleet, repairs, now)
        if isinstance(found, Start):
            return found
        holds.append(Hold(found.reason, f"Pod {pod.name} is not repaired. {found.message}"))
    return max(holds, key=lambda hold: hold.reason in EXHAUSTED, default=None)
