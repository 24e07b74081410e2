"""Decides how long a start, or a problem that may pass by itself, is `Reconciling`.

Flux, Argo CD and `helm --wait` take `Stalled` for a failed release, and may roll it back at once.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.conditions import timestamp
from glowplug_operator.api.types import RolloutSpec
from glowplug_operator.policy import warmth
from glowplug_operator.policy.diagnosis import Obstacle, diagnose, names_missing_object
from glowplug_operator.policy.facts import LONG_AGO, Pod

# For a Secret or an account that is applied along with the resource, or for a registry's passing error.
BRIEF_SECONDS = 60
# By default this gives 15 minutes, after which the cluster autoscaler gives up on a node too.
SURGE_WAITS_FOR_A_NODE = 3
_MAY_PASS = ("ImagePullFailed", "ContainerNotCreated", "VolumeMissing")
# These are one state, with one deadline: a container that restarts goes through them again.
_STARTING = ("Pending", "Starting", "Warming")

# By pod UID, its state and since when it has been in it.
States = Mapping[str, tuple[str, datetime]]


def _state(pod: Pod, report: Report | None) -> str:
    if pod.ready and not warmth.is_disputed(pod, report):
        return "Serving"
    reason = diagnose(pod, report).reason
    return "Starting" if reason in _STARTING else reason


def track(pods: Sequence[Pod], reports: Mapping[str, Report], earlier: States, now: datetime) -> States:
    """Notes when each pod's state changed. Kubernetes keeps no time for a failed pull or an agent's phase."""
    states = {}
    for pod in pods:
        state = _state(pod, reports.get(pod.uid))
        before, since = earlier.get(pod.uid, (state, LONG_AGO))
        states[pod.uid] = state, since if state == before else now
    return states


def _in_state_since(pod: Pod) -> datetime:
    return max(pod.placed or pod.created, pod.state_changed)


def with_start(why: Obstacle, pod: Pod, seconds: int | None, now: datetime) -> Obstacle:
    """Stalls a start that has lasted `seconds`. A Deployment has no deadline for one after its rollout."""
    waited = now - max(pod.ready_changed, _in_state_since(pod))
    if not seconds or why.reason not in _STARTING or waited.total_seconds() < seconds:
        return why
    message = f"A pod has not started in {seconds} s. {why.message}"
    return Obstacle("ProgressDeadlineExceeded", message, stalled=True)


def _until(why: Obstacle, reason: str, since: datetime, seconds: int, now: datetime) -> Obstacle:
    end = since + timedelta(seconds=seconds)
    if not why.stalled or now >= end:
        return why
    # A clock time, since a countdown would cost a status write at every reconcile.
    return Obstacle(reason, f"Waiting up to {seconds} s, until {timestamp(end)}. {why.message}")


def briefly(why: Obstacle, since: datetime, now: datetime, seconds: int = BRIEF_SECONDS) -> Obstacle:
    return _until(why, "Pending", since, seconds, now)


def with_pod(
    why: Obstacle, pod: Pod, policy: RolloutSpec, now: datetime, seconds: int = BRIEF_SECONDS
) -> Obstacle:
    """Returns what is wrong with a pod, as a wait if it may still pass."""
    if pod.unschedulable is None:
        return briefly(why, _in_state_since(pod), now, seconds) if why.reason in _MAY_PASS else why
    if names_missing_object(pod.unschedulable):
        return briefly(why, pod.created, now, seconds)
    return _until(why, "WaitingForRoom", pod.created, SURGE_WAITS_FOR_A_NODE * policy.surge_wait_seconds, now)
