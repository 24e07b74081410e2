"""Fills in what `glowplug repair` was not told: the pod, and the repair. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from glowplug_cli.ask.resource import AskError, Target, listed
from glowplug_cli.status import figures, remedies
from glowplug_cli.status.model import PodView
from glowplug_operator.api.conditions import DRIFTING
from glowplug_operator.api.types import Action, Status
from glowplug_operator.policy.drift import Verdict


@dataclass(frozen=True)
class Choice:
    action: Action
    # None for every Ready pod.
    pod: str | None
    # What was chosen, and why.
    account: str


def _verdicts(status: Status, pods: Sequence[PodView]) -> dict[str, str]:
    """Returns each drifting pod's verdict: first the one that the operator reports, and then the worst."""
    found = {pod.name: pod.drift.reason for pod in pods if pod.drift and pod.drift.status == "True"}
    found = dict(sorted(found.items(), key=lambda item: _severity(item[1])))
    shown = status.condition(DRIFTING)
    if shown and shown.status == "True" and shown.subject:
        name = shown.subject.pod
        # The condition is some seconds old, so the pod may have gone or recovered.
        if not pods or any(
            pod.name == name and not (pod.drift and pod.drift.status == "False") for pod in pods
        ):
            return {name: shown.reason} | found
    return found


def _severity(verdict: str) -> int:
    return [*Verdict, verdict].index(verdict)


def _without_drift(target: Target, action: Action | None, serving: int, noun: str) -> Choice:
    """By default it is a Rewarm, through which a pod goes on serving."""
    if not serving:
        raise AskError(
            f"{target} has no Ready {noun}, and a repair helps no other. See {target.command('status')}."
        )
    action = action or Action.REWARM
    return Choice(
        action, None, f"No pod is known to drift, so each Ready {noun} gets a {action}, one at a time."
    )


def _leader(target: Target, pod: str) -> str:
    """Returns a worker's leader, or else the pod. It goes by the name, since pods may not be listable."""
    worker = re.fullmatch(rf"({re.escape(target.name)}-\d+)-\d+", pod)
    return worker[1] if worker else pod


def _check(
    target: Target, pods: Sequence[PodView] | None, action: Action | None, pod: str | None, *, is_group: bool
) -> None:
    known = [each.name for each in pods or ()]
    if pod and pods is not None and pod not in known:
        remedy = f"Give --pod one of: {listed(known)}" if pods else "It has no pods"
        raise AskError(f"{target} has no pod named {pod}. {remedy}.")
    if is_group and action is Action.REPLACE:
        raise AskError(
            f"Each replica of {target} is a group of pods, which cannot be replaced. "
            "Use --action Restart, which drains the group and makes its pods again."
        )


def choose(
    target: Target,
    status: Status,
    pods: Sequence[PodView] | None,
    action: Action | None,
    pod: str | None,
    *,
    everyone: bool = False,
    is_group: bool = False,
) -> Choice:
    """Returns the repair to ask for. `pods` is None if the user may not list them.

    A group's repair goes to its leader, whichever of its pods is named or drifts.
    """

    def replica(name: str) -> str:
        return _leader(target, name) if is_group else name

    _check(target, pods, action, pod, is_group=is_group)
    noun = "group" if is_group else "pod"
    serving = status.ready_replicas if pods is None else figures.serving_replicas(pods)
    if everyone:
        action = action or Action.REWARM
        return Choice(action, None, f"Each Ready {noun} gets a {action}, one at a time.")
    verdicts, said = _verdicts(status, pods or ()), []
    if not (pod or verdicts):
        return _without_drift(target, action, serving, noun)

    name = replica(pod or next(iter(verdicts)))
    view = next((each for each in pods or () if each.name == name), None)
    if drifting := next((each for each in verdicts if replica(each) == name), None):
        said.append(f"Pod {drifting} drifts ({verdicts[drifting]}).")
    if action is None and drifting:
        last = view.last_repair if view else None
        action, why = remedies.mildest(verdicts[drifting], last, serving, is_group=is_group)
        said.append(why)
    elif action is None:
        action = Action.REWARM
        said.append(f"{noun.capitalize()} {name} is not known to drift, and a Rewarm is the mildest repair.")
    said.append(f"Asking for a {action} of {noun} {name}.")
    if view and not view.ready:
        delete = target.kubectl(f"delete pod {name}")
        said.append(f"The repair waits until the {noun} is Ready. If it never will be, run {delete}.")
    if not pod and (others := [each for each in verdicts if replica(each) != name]):
        said.append(f"Run the command again for the other drifting pods: {listed(others)}.")
    return Choice(action, name, " ".join(said))
