"""Reads from a resource's status what became of a rollback, and of the requests in its annotations."""

from glowplug_cli.status.model import RequestView, RollbackView
from glowplug_cli.status.target import Target
from glowplug_operator.api import names
from glowplug_operator.api.conditions import REPAIRING, ROLLED_BACK, STALLED
from glowplug_operator.api.types import Status
from glowplug_operator.policy.repair import describe


def why_repair_waits(status: Status) -> str:
    """Returns why the next repair that a user asked for has not started, or nothing if none waits."""
    request, running = status.repair_request, status.running_repair
    if request is None or not request.pods or (running and running.id == request.repair):
        return ""
    if request.waiting:
        return request.waiting
    if running:
        return f"The {describe(running)} has to end first."
    # An older operator, or an older CRD, has the reason only in the condition.
    shown = status.condition(REPAIRING)
    return shown.message if shown and shown.reason != "Idle" else ""


def is_rolled_back(status: Status, replicas: int) -> bool:
    """Whether a rollback is complete: only pods of the earlier version are left, and enough of them serve."""
    stalled = status.condition(STALLED)
    is_applied = stalled is not None and (stalled.status, stalled.reason) == ("True", ROLLED_BACK)
    return is_applied and status.rollout is None and status.ready_replicas >= replicas


def rollback(status: Status, replicas: int, target: Target) -> RollbackView | None:
    if status.rollback is None:
        return None
    return RollbackView(
        state="RolledBack" if is_rolled_back(status, replicas) else "RollingBack",
        command=target.command("rollback", "--retry").strip("`"),
        **dict(status.rollback),
    )


def held(status: Status, target: Target) -> list[RequestView]:
    """Returns the requests that were refused or have to wait."""
    return [
        RequestView(
            annotation=annotation,
            text=request.text,
            state="Refused" if request.problem else "Waiting",
            message=request.problem or waiting,
            command=target.withdrawal(annotation).strip("`"),
        )
        for annotation, request, waiting in (
            (names.REPAIR_ANNOTATION, status.repair_request, why_repair_waits(status)),
            (names.ROLLBACK_ANNOTATION, status.rollback_request, ""),
        )
        if request and (request.problem or waiting)
    ]
