"""Decides whether a rollout surges or replaces a pod first, and which pods the PDB stops waiting for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from glowplug_operator.api.types import BudgetSpec, RolloutRecord, RolloutSpec, Spec
from glowplug_operator.policy.diagnosis import Obstacle
from glowplug_operator.policy.facts import LONG_AGO, Pod, Rollout

# How long the scheduler or a ReplicaSet gets to use the GPUs or the quota that a deleted pod has freed.
HANDOVER = timedelta(seconds=30)


@dataclass(frozen=True)
class Progress:
    """A Deployment and its pods."""

    rollout: Rollout
    pods: Sequence[Pod]
    # Terminating pods, which still hold their GPUs.
    leaving: int = 0
    # When there last was such a pod, or one was told to leave.
    freed_at: datetime = LONG_AGO

    @property
    def is_rolling_out(self) -> bool:
        wanted = self.rollout.template_hash
        return self.rollout.has_old_pods or any(pod.template_hash != wanted for pod in self.pods)

    @property
    def is_over_quota(self) -> bool:
        return "exceeded quota" in (self.rollout.refusal or "")

    @property
    def starved_since(self) -> datetime | None:
        """Since when a pod of the present spec has been unschedulable, or refused by a quota."""
        new = [pod for pod in self.pods if pod.template_hash == self.rollout.template_hash]
        times = [pod.created for pod in new if pod.unschedulable is not None]
        return min([*times, self.rollout.refused_since] if self.is_over_quota else times, default=None)

    @property
    def is_surging(self) -> bool:
        """Whether an extra pod has a node. The rollout then goes on, whatever other extra pods wait for."""
        return self.is_rolling_out and sum(pod.placed is not None for pod in self.pods) > self.rollout.desired

    def is_freeing_room(self, now: datetime) -> bool:
        return self.leaving > 0 or now - self.freed_at < HANDOVER

    def has_waited_in_vain(self, policy: RolloutSpec, now: datetime) -> bool:
        """Whether an extra pod has found no node or quota for `rollout.surgeWaitSeconds`."""
        since = self.starved_since
        if since is None or self.is_surging or self.is_freeing_room(now):
            return False
        return (now - since).total_seconds() >= policy.surge_wait_seconds


def track(
    progress: Progress,
    policy: RolloutSpec,
    before: RolloutRecord | None,
    served: int,
    now: datetime,
    *,
    is_rollback: bool = False,
) -> RolloutRecord | None:
    """Returns the new `status.rollout`. `served` is how many pods were Ready at the last reconcile."""
    if not progress.is_rolling_out:
        return None
    desired, wanted = progress.rollout.desired, progress.rollout.template_hash
    placed = sum(pod.placed is not None for pod in progress.pods)
    # How many pods the cluster has room for. If this could shrink, each further unschedulable version would
    # take down one more old pod.
    room = min(desired, max(placed, before.room) if before else max(placed + progress.leaving, served))
    # If a version failed after replacing first, the version that corrects it does not wait to surge.
    has_failed = is_rollback or any(not pod.ready and pod.template_hash != wanted for pod in progress.pods)
    replacing = (
        before is not None and before.replacing_first and (before.template_hash == wanted or has_failed)
    )
    # The only pod may go if it has not served during the whole wait, as when the new spec corrects it.
    cutoff = now - timedelta(seconds=policy.surge_wait_seconds)
    is_down = all(not pod.ready and pod.ready_changed <= cutoff for pod in progress.pods if pod.placed)
    if progress.has_waited_in_vain(policy, now) and (room > 1 or is_down):
        replacing = True
    return RolloutRecord(
        template_hash=wanted, room=room, replacing_first=replacing and policy.strategy == "Auto"
    )


def max_unavailable(spec: Spec, record: RolloutRecord | None, wanted: str, pods: Sequence[Pod]) -> int:
    """Returns the Deployment's maxUnavailable for the template with the hash `wanted`. With 0 it surges."""
    if spec.rollout.strategy != "ReplaceFirst":
        if spec.rollout.strategy == "Surge" or record is None or record.template_hash != wanted:
            return 0
        takes_the_only_pod = min(record.room, spec.replicas) < 2 and any(pod.ready for pod in pods)
        if not record.replacing_first or takes_the_only_pod:
            return 0
    # Replicas that never had a node count as unavailable too, and would use up the allowance.
    return 1 + (max(0, spec.replicas - max(record.room, 1)) if record else 0)


def lacking(replicas: int, release: str, pods: Sequence[Pod]) -> int:
    """Returns the maxUnavailable that removes the unready pods of other releases, and no pod that serves.

    With less, the Deployment leaves a failed pod on its GPU until a successor that needs that GPU is Ready.
    """
    has_failed = any(not pod.ready and pod.release != release for pod in pods)
    return max(0, replicas - sum(pod.ready for pod in pods)) if has_failed else 0


def explain_wait(
    progress: Progress, policy: RolloutSpec, record: RolloutRecord | None, why: Obstacle, now: datetime
) -> Obstacle:
    """Says what comes next for a pod with no node or no quota. `why` is the cluster's explanation."""
    if progress.is_freeing_room(now):
        return Obstacle("WaitingForRoom", f"A pod that leaves is making room. {why.message}")
    if record is None or policy.strategy == "ReplaceFirst" or (record.replacing_first and record.room > 1):
        return why
    if policy.strategy == "Surge":
        remedy = "Surge needs room for one more pod. Make room, or change spec.rollout.strategy."
        return replace(why, message=f"{remedy} {why.message}")
    if not progress.has_waited_in_vain(policy, now):
        plan = f"The rollout waits up to {policy.surge_wait_seconds} s for room for one more pod."
        return Obstacle("WaitingForRoom", f"{plan} {why.message}")
    remedy = (
        "There is no room for a second pod, and replacing the only one would stop the service. "
        "Make room, or accept the outage by setting spec.rollout.strategy to ReplaceFirst."
    )
    return Obstacle("NeedsReplaceFirst", f"{remedy} {why.message}", stalled=True)


def unready_pods(replicas: Sequence[Pod], overdue: int) -> int:
    """Returns how many pods the PDB lacks because of `overdue` replicas, the longest unready first."""
    unready = sorted((pod for pod in replicas if not pod.ready), key=lambda pod: pod.ready_changed)[:overdue]
    # The PDB expects a group's workers only once it has seen one of them.
    return overdue + sum(
        pod.nodes - 1 - sum(it.ready for it in pod.members) for pod in unready if pod.members
    )


def overdue_pods(progress: Progress, policy: BudgetSpec, now: datetime) -> int:
    """Counts the pods that have been unready or refused for `disruptionBudget.waitSeconds`.

    The PDB allows that many more disruptions, or such a pod would block the others' eviction for ever.
    """
    rollout, pods = progress.rollout, progress.pods
    cutoff = now - timedelta(seconds=policy.wait_seconds)
    overdue = sum(not pod.ready and pod.ready_changed <= cutoff for pod in pods)
    if rollout.refusal is not None and rollout.refused_since <= cutoff:
        overdue += max(0, rollout.desired - len(pods))
    return max(0, min(overdue, rollout.desired - sum(pod.ready for pod in pods)))
