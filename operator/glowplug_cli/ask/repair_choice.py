"""Fills in what `glowplug repair` was not told: the pod, and the repair. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowplug_cli.ask.resource import AskError, Target, listed
from glowplug_cli.status import remedies
from glowplug_cli.status.model import PodView
from glowplug_operator.api.conditions import DRIFTING, READY
from glowplug_operator.api.types import Action, Status
from glowplug_operator.policy.drift import Verdict


@dataclass(frozen=True)
class Choice:
    # None if there is nothing to repair.
    action: Action | None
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


def _without_drift(target: Target, status: Status, action: Action | None, serving: int) -> Choice:
    if action is Action.REWARM or (action and serving <= 1):
        return Choice(action, None, f"No pod is known to drift, so each Ready pod gets the {action}.")
    if action:
        command = target.command("repair", "--action", action, "--all")
        raise AskError(f"No pod is known to drift. Name one with --pod, or for all {serving} run {command}.")
    anyway = f"To repair a pod all the same, run {target.command('repair', '--action ACTION --pod POD')}."
    ready, drifting = status.condition(READY), status.condition(DRIFTING)
    if ready and ready.status != "True":
        raise AskError(
            f"No Ready pod is known to drift, and a repair helps no other. {target} is not Ready "
            f"({ready.reason}): see {target.command('status')}."
        )
    if drifting is None or drifting.status == "Unknown":
        why = drifting.message if drifting else "The operator has not judged the pods."
        raise AskError(f"No pod is known to drift. {why} {anyway}")
    return Choice(None, None, f"No pod of {target} drifts, so nothing was asked for. {anyway}")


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
        return _without_drift(target, status, action, serving)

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
