"""Sort keys that put what is sick first."""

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


def of_workload(workload: Workload) -> Urgency:
    troubles = figures.troubles(workload)
    if workload.rollback or any(each.type == STALLED for each in troubles):
        return Urgency.SICK
    is_unsettled = troubles or workload.warnings or workload.requests
    return min([Urgency.UNSETTLED if is_unsettled else Urgency.HEALTHY, *map(of_pod, workload.pods)])
