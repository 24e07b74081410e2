"""Asks for a repair, and tells from the resource's status how it goes."""

import contextlib
from datetime import UTC, datetime

from glowplug_cli.api_server import ReadError
from glowplug_cli.ask import follow, repair_choice
from glowplug_cli.ask.follow import Progress
from glowplug_cli.ask.resource import Resource, Snapshot, Target, connected, listed
from glowplug_cli.status import gather, remedies, requests, views
from glowplug_cli.status.figures import counted
from glowplug_cli.status.model import PodView
from glowplug_cli.status.target import names_a_cluster
from glowplug_operator.api import names
from glowplug_operator.api.conditions import REPAIRING
from glowplug_operator.api.types import REQUESTED, Action, Repair, Status, Step

_DOING = {
    Step.ORDERING: "The guards are checked, and the pod is told",
    Step.SURGING: "One more pod is being warmed",
    Step.RETIRING: "The new pod serves, and the old one is being removed",
    Step.CHECKING: "The result is being checked",
}
_WORK = {
    Action.REWARM: "The agent is allocating the arena again",
    Action.RESTART: "vLLM drains, restarts and warms up",
}


def _line(repair: Repair, noun: str) -> str:
    subject = f"{repair.action} of {noun} {repair.pod}{', in place of the Replace' * repair.fallback}"
    if repair.state == "Running":
        return f"{subject}: {repair.step}. {_DOING.get(repair.step) or _WORK.get(repair.action, 'It runs')}."
    took = f"after {(repair.changed_at - repair.started_at).total_seconds():.0f} s"
    new = f"Pod {repair.replacement} took its place." if repair.replacement else ""
    if repair.replacement == repair.pod:
        new = "Its pods were made again."
    return f"{subject}: {repair.state} {took}. {repair.message or new}".strip()


class RepairFollower:
    """Follows one value of the repair annotation. The status keeps ten repairs, so this keeps them all."""

    annotation = names.REPAIR_ANNOTATION

    def __init__(self, target: Target, action: Action, pod: str | None, *, is_group: bool = False) -> None:
        self._target, self._action = target, action
        self._is_group, self._noun = is_group, "group" if is_group else "pod"
        self.wish, self._text = f"{action}/{pod}" if pod else str(action), ""
        self._earlier: set[str] = set()
        self._own: dict[str, Repair] = {}
        # Every pod that the request has named.
        self._pods = {pod} if pod else set()

    def begin(self, text: str, written: Snapshot) -> None:
        # The operator writes no status that is based on an older version, so any later repair knew of `text`.
        self._text, self._earlier = text, {repair.id for repair in written.status.repairs}

    def is_answered(self, seen: Snapshot) -> bool:
        return seen.status.repair_request is not None and seen.status.repair_request.text == self._text

    def what_remains(self) -> str:
        command = self._target.withdrawal(self.annotation)
        return f"The request stays in place. To withdraw what has not started, run {command}."

    def _note(self, status: Status, *, is_current: bool) -> None:
        previous = None
        for repair in status.repairs:
            is_new = is_current and repair.cause == REQUESTED and repair.id not in self._earlier
            # A Restart that stands in for a Replace belongs to whoever asked for the Replace.
            if repair.id in self._own or (previous in self._own if repair.fallback else is_new):
                self._own[repair.id] = repair
            previous = repair.id

    def _stronger(self, text: str, pod: str, action: Action) -> str:
        """Returns a sentence with the command for another repair, unless the operator's `text` gives one."""
        command = self._target.command("repair", "--action", action, "--pod", pod)
        is_given = "`glowplug repair " in text and not names_a_cluster(command)
        return "" if is_given else f" For a {action}, run {command}."

    def _waiting(self, status: Status) -> list[str]:
        if not (status.repair_request and (why := requests.why_repair_waits(status))):
            return []
        if (shown := status.condition(REPAIRING)) and shown.reason == "LastReadyPod" and not self._is_group:
            why += self._stronger(why, status.repair_request.pods[0], Action.REPLACE)
        return [f"Waiting. {why}"]

    def _faults(self, status: Status) -> list[str]:
        """Returns a sentence for each pod whose last repair did not succeed, and one for those with none."""
        last = {repair.pod: repair for repair in self._own.values()}
        found = []
        for repair in last.values():
            if repair.state == "Running":
                found.append(f"The {repair.action} of {self._noun} {repair.pod} goes on.")
            elif repair.state != "Succeeded":
                ended = "failed" if repair.state == "Failed" else "was cancelled"
                found.append(
                    f"The {repair.action} of {self._noun} {repair.pod} {ended}. {repair.message}".strip()
                )
                if (repair.action, repair.state) == (Action.REWARM, "Failed"):
                    action = remedies.fresh_start(status.ready_replicas, is_group=self._is_group)
                    found[-1] += self._stronger(repair.message, repair.pod, action)
        if left := sorted(self._pods - last.keys()):
            found.append(f"Not repaired: {listed(left)}.")
        return found

    def progress(self, seen: Snapshot) -> Progress:
        status = seen.status
        request = status.repair_request if self.is_answered(seen) else None
        self._note(status, is_current=request is not None)
        self._pods.update(request.pods if request else ())
        lines, faults = [_line(repair, self._noun) for repair in self._own.values()], self._faults(status)
        if request and request.problem:
            what = "dropped the rest of the request" if self._own else "refused the request"
            return Progress(lines, failure=f"The operator {what}. {request.problem}")
        if self._own and not faults:
            count = len({repair.pod for repair in self._own.values()})
            return Progress(lines, success=f"Repaired {counted(count, self._noun)} of {self._target}.")
        if request is None or seen.annotation(self.annotation) != self._text:
            return Progress(lines, failure=" ".join([follow.superseded(seen, self.annotation), *faults]))
        if request.pods or any(repair.state == "Running" for repair in self._own.values()):
            return Progress(lines + self._waiting(status))
        if all(repair.state == "Succeeded" for repair in self._own.values()):
            faults.append(f"A {self._noun} left before its turn: see {self._target.command('status')}.")
        return Progress(lines, failure=" ".join(faults))


async def _pods(resource: Resource, seen: Snapshot, *, with_verdicts: bool) -> list[PodView] | None:
    """Returns the resource's pods, or None if they cannot be listed. The operator checks a name too."""
    target, reader = resource.target, resource.reader
    with contextlib.suppress(ReadError):
        selector = names.selector_text(target.name)
        found = await reader.items("/api/v1", "pods", target.namespace, labelSelector=selector)
        staying = [pod for pod in found if not pod["metadata"].get("deletionTimestamp")]
        [group] = views.group([seen.raw], staying, target.name)
        reports = await gather.reports_of(reader, group.pods, []) if with_verdicts else {}
        return views.workload(group, reports, datetime.now(UTC)).pods
    return None


async def repair(
    name: str,
    namespace: str | None,
    context: str | None,
    kubeconfig: str | None,
    *,
    action: Action | None,
    pod: str | None,
    everyone: bool,
    wait: bool,
    limit: float | None,
) -> None:
    async with connected(name, namespace, context, kubeconfig) as resource:
        target, seen = resource.target, await resource.find("repair")
        pods = await _pods(resource, seen, with_verdicts=not (everyone or (action and pod)))
        choice = repair_choice.choose(
            target, seen.status, pods, action, pod, everyone=everyone, is_group=seen.is_group
        )
        follow.say(choice.account)
        if (earlier := seen.status.repair_request) and earlier.pods:
            left = counted(len(earlier.pods), "group" if seen.is_group else "pod")
            follow.say(f"This replaces {earlier.text}, which had {left} to go.")
        request = RepairFollower(target, choice.action, choice.pod, is_group=seen.is_group)
        await follow.ask(resource, request, seen, wait=wait, limit=limit)
