"""Sort keys that put what is sick first."""

from collections.abc import Sequence
from enum import IntEnum

from glowplug_cli.status import figures
from glowplug_cli.status.model import PodView, Workload
from glowplug_operator.api.conditions import STALLED


class Urgency(IntEnum):
    SICK = 0
    # On its way in or out, or with a warning.
    UNSETTLED = 1
    HEALTHY = 2


def of_pod(pod: PodView) -> Urgency:
    if figures.tone(pod.phase) == "bad" or (pod.drift and pod.drift.status == "True"):
        return Urgency.SICK
    report, repair = pod.agent, pod.last_repair
    is_unsettled = (
        not pod.ready
        or figures.tone(pod.phase) != "good"
        or (repair and repair.state in ("Running", "Failed"))
        or (report and (report.warnings or figures.problems(report)))
    )
    return Urgency.UNSETTLED if is_unsettled else Urgency.HEALTHY


def in_order(pods: Sequence[PodView]) -> list[PodView]:
    """Sorts the replicas by their sickest pods, and keeps each leader's workers behind it."""
    replicas: dict[str, list[PodView]] = {}
    for pod in pods:
        replicas.setdefault(pod.replica, []).append(pod)
    ordered = sorted(replicas.values(), key=lambda members: min(map(of_pod, members)))
    # Within a group, a longer name has a higher index.
    return [pod for members in ordered for pod in sorted(members, key=lambda pod: len(pod.name))]


def of_workload(workload: Workload) -> Urgency:
    troubles = figures.troubles(workload)
    if workload.rollback or any(each.type == STALLED for each in troubles):
        return Urgency.SICK
    is_unsettled = troubles or workload.warnings or workload.requests
    return min([Urgency.UNSETTLED if is_unsettled else Urgency.HEALTHY, *map(of_pod, workload.pods)])
