"""Checks that keep a repair from harming the service. They also apply to one that a user asks for."""

from glowplug_operator.api import names
from glowplug_operator.api.types import Action
from glowplug_operator.policy.facts import Pod
from glowplug_operator.policy.repair.fleet import DryRunNeededError, Fleet, Hold

_ROLLING_OUT = Hold("RolloutInProgress", "A rollout is replacing the pods.")


def standstill(fleet: Fleet) -> Hold | None:
    """Holds every repair while the resource is paused, or its spec is not applied."""
    if fleet.spec.paused:
        return Hold("Paused", "spec.paused is true.")
    if not fleet.is_applied:
        return Hold("SpecNotApplied", "The spec is not applied: see the Ready condition.")
    return None


def _yields_to_rollout(action: Action, fleet: Fleet) -> bool:
    """Whether a rollout holds the repair. An overdue one may never end, and the old pods go on serving."""
    progress = fleet.progress
    return progress.is_rolling_out and (action is Action.REPLACE or not progress.rollout.overdue)


def overtaken(action: Action, pod: Pod, fleet: Fleet) -> Hold | None:
    """Returns why an order not yet taken must be withdrawn. A missed scrape is no reason."""
    if hold := standstill(fleet):
        return hold
    if _yields_to_rollout(action, fleet):
        return _ROLLING_OUT
    others = sum(
        other.ready and other.uid != pod.uid and getattr(fleet.reports.get(other.uid), "ready", True)
        for other in fleet.pods
    )
    return _too_few(pod, others, fleet) if action is Action.RESTART else None


def budget_objection(pod: Pod, fleet: Fleet) -> Hold | None:
    """Holds the repair if a dry-run eviction of the pod was refused.

    Only the API server knows every PDB and every eviction under way. If it has not been asked yet, this
    raises `DryRunNeededError`, and the controller asks it and decides again.
    """
    if fleet.eviction is None:
        raise DryRunNeededError(pod)
    if fleet.eviction:
        return Hold("DisruptionBudget", f"The pod could not be evicted now: {fleet.eviction}")
    return None


def _too_few(pod: Pod, others: int, fleet: Fleet) -> Hold | None:
    allowed = fleet.spec.disruption_budget.max_unavailable
    if not others and fleet.spec.is_group:
        return Hold("LastReadyPod", "It leads the last Ready group. Add a replica.")
    if not others:
        advice = pod.repair_advice("For that, run", Action.REPLACE)
        return Hold(
            "LastReadyPod",
            f"It is the last Ready pod. Add a replica, or use Replace and a spare GPU.{advice}",
        )
    if fleet.spec.replicas - others > allowed:
        return Hold(
            "DisruptionBudget",
            f"Other pods are not serving, and disruptionBudget.maxUnavailable is {allowed}.",
        )
    return None


def objection(action: Action, pod: Pod, fleet: Fleet) -> Hold | None:
    """Returns why this repair may not start on this pod now, or None."""
    if action is Action.REPLACE and fleet.spec.is_group:
        # A LeaderWorkerSet that shrinks always removes its last group.
        return Hold("NotForGroups", "A group cannot be replaced. Use Restart, which makes its pods again.")
    if hold := standstill(fleet):
        return hold
    if _yields_to_rollout(action, fleet):
        return _ROLLING_OUT
    has_surplus = len(fleet.pods) > fleet.spec.replicas and not fleet.progress.is_rolling_out
    if has_surplus or (action is not Action.REWARM and fleet.progress.leaving):
        return Hold("PodsLeaving", "Pods are being removed.")
    if not pod.takes_orders:
        remedy = f"To renew the pods, annotate the resource with {names.RENDER_ANNOTATION}."
        return Hold("AgentTooOld", f"Its agent is from a release that had no repairs. {remedy}")
    if pod not in fleet.serving or not fleet.reports[pod.uid].boot:
        return Hold("PodNotReady", "It is not Ready, or its agent does not answer.")
    orders = (report.order for report in fleet.reports.values() if report.order)
    if any(order.state == "Running" and order.id not in fleet.lapsed_orders for order in orders):
        return Hold("AgentBusy", "An agent is still carrying out an earlier order.")
    if action is Action.RESTART and (
        hold := _too_few(pod, len(fleet.serving) - 1, fleet) or budget_objection(pod, fleet)
    ):
        return hold
    # A ReplicaSet that shrinks takes an unready pod before the one that is marked.
    if action is Action.REPLACE and len(fleet.serving) < fleet.spec.replicas:
        return Hold("DisruptionBudget", "Other pods are not serving.")
    # This comes last, so that a lost scrape does not change the reason of a repair that is held anyway.
    if pod.uid in fleet.silent or (action is not Action.REWARM and fleet.silent):
        return Hold("PodNotReady", "An agent did not answer the last scrape.")
    return None
