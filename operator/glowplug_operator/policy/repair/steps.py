"""Takes a running repair one step further.

Each begins by annotating the pod (Ordering) and ends by Checking. For Rewarm and Restart the annotation is an
order to the agent (Working). For Replace it marks the pod as the first to go, and the Deployment gets one
replica more (Surging) and then one less (Retiring). No pod leaves its ReplicaSet, so none can be left behind.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from glowplug_agent.api.status import Order
from glowplug_operator.api import names
from glowplug_operator.api.conditions import bounded
from glowplug_operator.api.types import REQUESTED, Action, Repair, Result, Spec, Step
from glowplug_operator.manifests.deployment import PLACEMENT_SECONDS
from glowplug_operator.manifests.pod import start_budget_seconds
from glowplug_operator.policy import patience
from glowplug_operator.policy.diagnosis import diagnose
from glowplug_operator.policy.drift import blind_spot
from glowplug_operator.policy.facts import Pod
from glowplug_operator.policy.repair import guards
from glowplug_operator.policy.repair.choice import helps
from glowplug_operator.policy.repair.fleet import Fleet

# How long a recorded repair may wait for its guards before it is cancelled.
ORDER_SECONDS = 60
# A kubelet that misses a change of annotations catches up within its sync period of a minute or so.
RECEIPT_SECONDS = 180
MAX_WATCH_SECONDS = 300
# For a repaired pod to be Ready and judged.
VERDICT_SECONDS = 120
# For a write to take effect: an annotation on a pod, or one replica less.
WRITE_SECONDS = 600
LOWEST_COST = str(-(2**31) + 1)


@dataclass(frozen=True)
class Move:
    repair: Repair
    # True if the pod is to get its `mark` now.
    marks: bool = False
    # True if a Replace has found no room.
    falls_back: bool = False
    # True if it failed only because it was the wrong repair for this pod.
    was_futile: bool = False


def _start_seconds(spec: Spec) -> int:
    return PLACEMENT_SECONDS + start_budget_seconds(spec)


def _work_seconds(action: Action, spec: Spec) -> int:
    """Returns how long an agent may take over an order."""
    if action is Action.RESTART:
        return spec.lifecycle.drain_seconds + _start_seconds(spec)
    return spec.warmup.timeout_seconds + RECEIPT_SECONDS


def _deadline(repair: Repair, spec: Spec) -> tuple[int, str]:
    """Returns how long the repair's step may last, whatever it waits for, and what to say afterwards."""
    # A pod may take its whole drain to leave, and free the room that is needed.
    write = WRITE_SECONDS + spec.lifecycle.drain_seconds
    # The new pod may wait for room, and then for the disruption budget.
    surge = write + 2 * spec.rollout.surge_wait_seconds + _start_seconds(spec)
    stuck = f"If the pod stays unready, run `kubectl delete pod {repair.pod}`."
    return {
        Step.ORDERING: (write, "The pod was not annotated. See the operator's log."),
        Step.WORKING: (_work_seconds(repair.action, spec), stuck),
        Step.SURGING: (surge, "No new pod came to serve. See the Deployment's events."),
        Step.RETIRING: (write, "The old pod was not removed. See the Deployment's events."),
        Step.CHECKING: (MAX_WATCH_SECONDS + VERDICT_SECONDS, stuck),
    }[repair.step]


def lapsed_orders(repairs: Sequence[Repair], fleet: Fleet, now: datetime) -> set[str]:
    """Returns the ids of the orders that are over. An agent may call one running for ever."""
    found = {repair.id for repair in repairs if repair.state != "Running"}
    for pod in fleet.pods:
        # An order may outlive its record. A Restart began when its pod turned unready.
        order = report.order if (report := fleet.reports.get(pod.uid)) else None
        if order and (now - pod.ready_changed).total_seconds() >= _work_seconds(
            Action(order.action), fleet.spec
        ):
            found.add(order.id)
    return found


def mark(repair: Repair) -> tuple[str, str]:
    """Returns the annotation that the pod carries while the repair runs."""
    if repair.action is Action.REPLACE:
        return names.DELETION_COST_ANNOTATION, LOWEST_COST
    order = Order.model_validate({"id": repair.id, "boot": repair.boot, "action": repair.action.value})
    return names.ORDER_ANNOTATION, order.model_dump_json()


def is_marked(pod: Pod, repair: Repair) -> bool:
    return (pod.deletion_cost if repair.action is Action.REPLACE else pod.order) == mark(repair)[1]


class _StateMachine:
    """One method for each `Step`, which returns whether the repair stays, moves on or ends."""

    def __init__(self, repair: Repair, fleet: Fleet, now: datetime) -> None:
        self.repair, self.fleet, self.now = repair, fleet, now
        self.elapsed = (now - max(repair.changed_at, fleet.watched_since)).total_seconds()
        self.start_seconds = _start_seconds(fleet.spec)

    def stay(self, *, marks: bool = False) -> Move:
        """Waits, unless the step's deadline has passed. Every wait goes through here."""
        limit, advice = _deadline(self.repair, self.fleet.spec)
        if self.elapsed < limit:
            return Move(self.repair, marks=marks)
        if hold := guards.standstill(self.fleet):
            return self.end("Cancelled", f"It did not end in {limit} s. {hold.message}")
        return self.end("Failed", f"It did not end in {limit} s. {advice}")

    def go(self, step: Step, **changes: str) -> Move:
        return Move(self.repair.model_copy(update={"step": step, "changed_at": self.now, **changes}))

    def end(self, state: Result, message: str = "", *, falls_back: bool = False) -> Move:
        changes = {"state": state, "message": bounded(message), "changed_at": self.now}
        return Move(self.repair.model_copy(update=changes), falls_back=falls_back)

    def withdrawn(self, pod: Pod) -> Move | None:
        """Cancels the repair if a guard objects before the agent has taken the order."""
        report = self.fleet.reports.get(pod.uid)
        if not pod.ready or (report and report.order and report.order.id == self.repair.id):
            return None
        hold = guards.overtaken(self.repair.action, pod, self.fleet)
        return self.end("Cancelled", hold.message) if hold else None

    def futile(self, pod: Pod) -> Move | None:
        """Fails a repair that a user asked for, if the pod has a verdict that it cannot fix."""
        worst = self.fleet.suspicions.get(pod.uid)
        if worst is None or self.repair.cause != REQUESTED:
            return None
        for verdict in (each.finding.verdict for each in (worst, *worst.lesser)):
            if not helps(self.repair.action, verdict):
                message = (
                    f"A {self.repair.action} cannot help with {verdict}, since it frees only memory that is "
                    "not in use. Allow Restart in spec.drift.action, or ask for one."
                )
                return replace(self.end("Failed", message + pod.repair_advice("Run")), was_futile=True)
        return None

    def ordering(self, pod: Pod) -> Move:
        report = self.fleet.fresh_report(pod)
        if is_marked(pod, self.repair) or (report and report.order and report.order.id == self.repair.id):
            if self.repair.action is Action.REPLACE:
                return self.go(Step.SURGING)
            return self.withdrawn(pod) or self.go(Step.WORKING)
        if report and report.boot != self.repair.boot:
            return self.end("Cancelled", "The engine restarted by itself.")
        # The guards are checked again, since the record may be old if the operator was away.
        if (hold := guards.objection(self.repair.action, pod, self.fleet)) is None:
            return self.stay(marks=True)
        # A pod may take its whole drain to leave.
        is_final = self.elapsed >= ORDER_SECONDS and hold.reason != "PodsLeaving"
        return self.end("Cancelled", hold.message) if is_final else self.stay()

    def working(self, pod: Pod) -> Move:
        report = self.fleet.fresh_report(pod)
        receipt = report.order if report and report.order and report.order.id == self.repair.id else None
        if receipt and receipt.state == "Succeeded":
            return self.go(Step.CHECKING)
        if receipt and receipt.state == "Failed":
            return self.futile(pod) or self.end("Failed", receipt.message)
        if move := self.withdrawn(pod):
            return move
        if report and not receipt and self.elapsed >= RECEIPT_SECONDS:
            return self.end("Failed", f"The agent did not take the order in {RECEIPT_SECONDS} s.")
        if receipt:
            # The agent has been at work even while the operator was away.
            self.elapsed = (self.now - self.repair.changed_at).total_seconds()
        return self.stay()

    def remaking(self) -> Move:
        """A group's Restart ends its pods, and the LeaderWorkerSet makes new ones of the same names."""
        fleet, name = self.fleet, self.repair.pod
        new = next((pod for pod in fleet.pods if pod.name == name), None)
        if new in fleet.serving:
            return self.go(Step.CHECKING, replacement=name)
        if fleet.progress.is_rolling_out or int(name.rpartition("-")[2]) >= fleet.spec.replicas:
            return self.end("Cancelled", "A rollout or a scale-down has removed the group.")
        if new:
            why = patience.with_pod(
                diagnose(new, fleet.reports.get(new.uid)), new, fleet.spec.rollout, self.now
            )
            if why.stalled:
                return self.end("Failed", why.message)
        return self.stay()

    def surging(self, pod: Pod) -> Move:
        fleet, progress = self.fleet, self.fleet.progress
        if guards.standstill(fleet):
            return self.stay()
        if progress.is_rolling_out or not fleet.spec.replicas:
            return self.end("Cancelled", "A rollout or a scale to zero removes the pod anyway.")
        wait = fleet.spec.rollout.surge_wait_seconds
        if progress.has_waited_in_vain(fleet.spec.rollout, self.now):
            return self.end("Failed", f"There was no room for one more pod in {wait} s.", falls_back=True)
        if progress.rollout.refusal is not None and not progress.is_over_quota:
            return self.end("Failed", f"A pod cannot be created: {progress.rollout.refusal}")
        others = [other for other in fleet.pods if other.uid != pod.uid]
        if len(others) < fleet.spec.replicas or not is_marked(pod, self.repair):
            return self.stay(marks=not is_marked(pod, self.repair))

        # The waits are counted from the new pod's times, since the operator may have been away before.
        new = max(others, key=lambda other: other.created)
        if sum(other.uid != pod.uid for other in fleet.serving) >= fleet.spec.replicas:
            if (hold := guards.budget_objection(pod, fleet)) is None:
                return self.go(Step.RETIRING, replacement=new.name)
            is_final = (self.now - new.ready_changed).total_seconds() >= max(wait, ORDER_SECONDS)
            return self.end("Failed", hold.message) if is_final else self.stay()
        if new.placed and new not in fleet.serving:
            why = diagnose(new, fleet.reports.get(new.uid))
            if patience.with_pod(why, new, fleet.spec.rollout, self.now).stalled:
                return self.end("Failed", why.message)
        if (self.now - new.created).total_seconds() >= (limit := wait + self.start_seconds):
            return self.end("Failed", f"The other pods were not all serving after {limit} s.")
        return self.stay()

    def retiring(self, _: Pod) -> Move:
        if guards.standstill(self.fleet) or len(self.fleet.pods) > self.fleet.spec.replicas:
            return self.stay()
        return self.end("Failed", "Kubernetes removed another pod, which had turned unready, in its place.")

    def checking(self, pod: Pod) -> Move:
        fleet, is_requested = self.fleet, self.repair.cause == REQUESTED
        watch = 0 if is_requested else min(fleet.spec.drift.for_seconds, MAX_WATCH_SECONDS)
        pending = fleet.suspicions.get(pod.uid)
        if move := self.futile(pod):
            return move
        if pod not in fleet.serving:
            why = f"Pod {pod.name} is not Ready."
        elif not is_requested and (unknown := blind_spot(pod, fleet.fresh_report(pod))):
            why = unknown.message
        elif pending and helps(self.repair.action, pending.finding.verdict):
            why = f"It drifts again. {pending.finding.message}"
            if pending.confirmed:
                return self.end("Failed", why)
        else:
            return self.end("Succeeded") if self.elapsed >= watch else self.stay()
        return self.end("Failed", why) if self.elapsed >= watch + VERDICT_SECONDS else self.stay()


def advance(repair: Repair, fleet: Fleet, now: datetime) -> Move:
    machine = _StateMachine(repair, fleet, now)
    if repair.step is Step.CHECKING and repair.replacement:
        pod = next((pod for pod in fleet.pods if pod.name == repair.replacement), None)
    else:
        pod = next((pod for pod in fleet.pods if pod.uid == repair.pod_uid), None)
    if pod is None and fleet.spec.is_group and (repair.action, repair.step) == (Action.RESTART, Step.WORKING):
        return machine.remaking()
    if pod is None:
        return (
            machine.go(Step.CHECKING)
            if repair.step is Step.RETIRING
            else machine.end("Cancelled", "The pod is gone.")
        )
    return {
        Step.ORDERING: machine.ordering,
        Step.WORKING: machine.working,
        Step.SURGING: machine.surging,
        Step.RETIRING: machine.retiring,
        Step.CHECKING: machine.checking,
    }[repair.step](pod)
