"""Asks for a rollback or a retry, and tells from the resource's status how it goes."""

from glowplug_cli.ask import follow
from glowplug_cli.ask.follow import Progress
from glowplug_cli.ask.resource import AskError, Snapshot, Target, connected
from glowplug_cli.status import requests
from glowplug_operator.api import names
from glowplug_operator.api.conditions import READY, RETRYING, STALLED


def _pods(seen: Snapshot) -> str:
    left = " Pods of the other version are still to be replaced." if seen.status.rollout else ""
    return f"Serving: {seen.status.ready_replicas} of {seen.replicas} wanted.{left}"


class RollbackFollower:
    """Follows one value of the rollback annotation. Once that is accepted, only the pods' state counts."""

    annotation = names.ROLLBACK_ANNOTATION

    def __init__(self, target: Target, *, retry: bool) -> None:
        self._target, self._retry = target, retry
        self.wish, self._text = "Retry" if retry else "Rollback", ""
        self._is_accepted = False

    def begin(self, text: str, written: Snapshot) -> None:
        self._text = text

    def is_answered(self, seen: Snapshot) -> bool:
        return seen.status.rollback_request is not None and seen.status.rollback_request.text == self._text

    def what_remains(self) -> str:
        if not self._is_accepted:
            command = self._target.withdrawal(self.annotation)
            return f"The request stays in place. To withdraw it before the operator takes it, run {command}."
        if self._retry:
            return f"The rollout goes on. To go back again, run {self._target.command('rollback')}."
        return f"The rollback goes on. To undo it, run {self._target.command('rollback', '--retry')}."

    def progress(self, seen: Snapshot) -> Progress:
        request = seen.status.rollback_request
        if request and request.text == self._text and request.problem:
            return Progress(failure=f"The operator refused the request. {request.problem}")
        self._is_accepted = True
        return self._of_retry(seen) if self._retry else self._of_rollback(seen)

    def _of_rollback(self, seen: Snapshot) -> Progress:
        if (rollback := seen.status.rollback) is None:
            if seen.annotation(self.annotation) not in (None, self._text):
                return Progress(failure=follow.superseded(seen, self.annotation))
            events = self._target.kubectl(f"events --for {names.SHORT_NAME}/{self._target.name}")
            return Progress(
                failure="The rollback ended before it was complete: the earlier template is gone, or the "
                f"spec was changed. See {events}, and apply the spec that you want."
            )
        lines = [f"Rolling back from template {rollback.failed} to {rollback.to}.", _pods(seen)]
        if rollback.held_by and (ready := seen.status.condition(READY)):
            return Progress(lines, failure=ready.message)
        if not requests.is_rolled_back(seen.status, seen.replicas):
            return Progress(lines)
        return Progress(lines, success=f"Rolled back {self._target}. {_lasting(self._target)}")

    def _of_retry(self, seen: Snapshot) -> Progress:
        status = seen.status
        ready, stalled = status.condition(READY), status.condition(STALLED)
        if ready is None or ready.reason == RETRYING:
            return Progress(["Rolling out the spec again."])
        if rollback := status.rollback:
            return Progress(failure=f"The spec was rolled back again ({rollback.cause}). {rollback.message}")
        if stalled and stalled.status == "True":
            back = f"To go back, run {self._target.command('rollback')}."
            back = "" if "`glowplug rollback " in stalled.message else back
            return Progress(failure=f"The rollout stalled ({stalled.reason}). {stalled.message} {back}")
        if ready.status == "True":
            return Progress(success=f"Rolled out the spec of {self._target}. {ready.message}")
        return Progress([f"{ready.reason}. {ready.message}", _pods(seen)])


def _lasting(target: Target) -> str:
    return (
        "The spec is unchanged, and the resource shows Stalled. To make the rollback last, apply the "
        f"previous spec. To try the present one again, run {target.command('rollback', '--retry')}."
    )


async def rollback(
    name: str,
    namespace: str | None,
    context: str | None,
    kubeconfig: str | None,
    *,
    retry: bool,
    wait: bool,
    limit: float | None,
) -> None:
    async with connected(name, namespace, context, kubeconfig) as resource:
        target, seen = resource.target, await resource.find("rollback")
        # An older operator would ignore the annotation, and its successor would then carry it out.
        if "releases" not in (seen.raw.get("status") or {}):
            raise AskError(
                f"The status of {target} has no record of releases, so the operator does not run, or it or "
                "its CRD is older than rollbacks. Upgrade both. To go back now, apply the previous spec."
            )
        await follow.ask(resource, RollbackFollower(target, retry=retry), seen, wait=wait, limit=limit)
        if not (wait or retry):
            follow.say("A rollback leaves the spec unchanged. To make it last, apply the previous spec.")
