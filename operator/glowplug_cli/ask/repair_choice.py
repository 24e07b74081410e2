"""Fills in what `glowplug repair` was not told: the pod, and the repair. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowplug_cli.ask.resource import AskError, Target, listed
from glowplug_cli.status import remedies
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


def _without_drift(target: Target, action: Action | None, serving: int) -> Choice:
    """By default it is a Rewarm, through which a pod goes on serving."""
    if not serving:
        raise AskError(
            f"{target} has no Ready pod, and a repair helps no other. See {target.command('status')}."
        )
    action = action or Action.REWARM
    return Choice(
        action, None, f"No pod is known to drift, so each Ready pod gets a {action}, one at a time."
    )


def choose(
    target: Target,
    status: Status,
    pods: Sequence[PodView] | None,
    action: Action | None,
    pod: str | None,
    *,
    everyone: bool = False,
) -> Choice:
    """Returns the repair to ask for. `pods` is None if the user may not list them."""
    by_name = {each.name: each for each in pods or ()}
    serving = status.ready_replicas if pods is None else sum(each.ready for each in pods)
    if pod and pods is not None and pod not in by_name:
        remedy = f"Give --pod one of: {listed(list(by_name))}" if pods else "It has no pods"
        raise AskError(f"{target} has no pod named {pod}. {remedy}.")
    if everyone:
        action = action or Action.REWARM
        return Choice(action, None, f"Each Ready pod gets a {action}, one at a time.")
    verdicts, said = _verdicts(status, pods or ()), []
    if not (pod or verdicts):
        return _without_drift(target, action, serving)

    name = pod or next(iter(verdicts))
    view = by_name.get(name)
    if name in verdicts:
        said.append(f"Pod {name} drifts ({verdicts[name]}).")
    if action is None and name in verdicts:
        action, why = remedies.mildest(verdicts[name], view.last_repair if view else None, serving)
        said.append(why)
    elif action is None:
        action = Action.REWARM
        said.append(f"Pod {name} is not known to drift, and a Rewarm is the mildest repair.")
    said.append(f"Asking for a {action} of pod {name}.")
    if view and not view.ready:
        delete = target.kubectl(f"delete pod {name}")
        said.append(f"The repair waits until the pod is Ready. If it never will be, run {delete}.")
    if not pod and (others := [each for each in verdicts if each != name]):
        said.append(f"Run the command again for the other drifting pods: {listed(others)}.")
    return Choice(action, name, " ".join(said))
