"""Decides whether the template that is being rolled out has failed. A wait for a node is no failure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.types import RolloutSpec
from glowplug_operator.policy import evictions, patience
from glowplug_operator.policy.diagnosis import (
    TOO_SLOW,
    Obstacle,
    cannot_pull,
    diagnose,
    names_missing_object,
    refused,
)
from glowplug_operator.policy.facts import LONG_AGO, EndedPod, Pod
from glowplug_operator.policy.rollout import Progress

# How long a failed pull or a missing Secret may last while pods are lacking.
URGENT_SECONDS = 20
# An older eviction may be from an earlier attempt at the same template. A loop soon brings another.
_RECENT = timedelta(minutes=2)
_JUST_READY = timedelta(minutes=10)


def _is_still_too_slow(report: Report, pods: Sequence[Pod], policy: RolloutSpec) -> bool:
    """The limit may have been raised since. And speed alone takes down no pod that serves."""
    limit, slowdowns = policy.max_slowdown_percent, report.speed.slowdowns if report.speed else {}
    is_over = limit is not None and any(percent > limit for percent in slowdowns.values())
    return is_over and not any(pod.ready for pod in pods)


def _failures(
    progress: Progress,
    reports: Mapping[str, Report],
    ended: Sequence[EndedPod],
    policy: RolloutSpec,
    now: datetime,
) -> Iterator[Obstacle]:
    rollout = progress.rollout
    pods = [pod for pod in progress.pods if pod.template_hash == rollout.template_hash]
    # A problem that may pass gets its usual time only while that costs no capacity.
    is_urgent = sum(pod.ready for pod in progress.pods) < rollout.desired
    seconds = URGENT_SECONDS if is_urgent else patience.BRIEF_SECONDS

    # A Deployment also shows the refusals of its old ReplicaSets, which this template may be there to mend.
    if rollout.refusal is not None and not progress.is_over_quota and not pods:
        since = max(rollout.refused_since, rollout.progressed_at)
        yield patience.briefly(refused(rollout.refusal), since, now, seconds)
    for pod in pods:
        report = reports.get(pod.uid)
        if pod.ready:
            # As under `warmup.onFailure: Serve`. A version that has long served so is what the user runs.
            if report and report.phase is Phase.FAILED and now - pod.ready_changed < _JUST_READY:
                yield Obstacle("WarmupFailed", f"Pod {pod.name}: {report.message}", stalled=True)
        elif not pod.is_pulling and (pod.unschedulable is None or names_missing_object(pod.unschedulable)):
            why = diagnose(pod, report, at_first_exit=is_urgent)
            if why.reason == TOO_SLOW and report and not _is_still_too_slow(report, pods, policy):
                continue
            # The kubelet shows a failed pull only when it next tries, so that wait began with the pod.
            waited = replace(pod, state_changed=LONG_AGO) if cannot_pull(pod) else pod
            why = patience.with_start(why, pod, rollout.deadline_seconds, now)
            yield patience.with_pod(why, waited, policy, now, seconds)
    ended = [pod for pod in ended if pod.template_hash == rollout.template_hash]
    evicted = evictions.explain(ended, pods, now)
    if evicted and evicted.reason == evictions.EVICTED and any(now - pod.ended < _RECENT for pod in ended):
        yield evicted


def find(
    progress: Progress,
    reports: Mapping[str, Report],
    ended: Sequence[EndedPod],
    policy: RolloutSpec,
    now: datetime,
) -> Obstacle | None:
    """Returns why a pod of the Deployment's template cannot start, or has failed its warm-up."""
    found = _failures(progress, reports, ended, policy, now) if progress.rollout.desired else ()
    return next((why for why in found if why.stalled), None)
