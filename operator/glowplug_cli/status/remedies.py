"""Chooses the repair to advise for a verdict. `glowplug repair` makes the same choice."""

from glowplug_cli.status.model import LastRepair
from glowplug_cli.status.target import Target
from glowplug_operator.api.types import Action
from glowplug_operator.policy.drift.verdicts import CACHE_VERDICTS


def fresh_start(serving: int, *, is_group: bool = False) -> Action:
    """Returns the repair that gives a pod a new engine. A Restart of the last Ready pod would be held.

    A group cannot be replaced.
    """
    return Action.RESTART if serving > 1 or is_group else Action.REPLACE


def mildest(
    verdict: str, last: LastRepair | None, serving: int, *, is_group: bool = False
) -> tuple[Action, str]:
    """Returns the mildest repair that can help one of `serving` Ready pods, and the reason as a sentence."""
    if verdict not in CACHE_VERDICTS:
        why = "A Rewarm cannot help with that"
    elif last and (last.action, last.state) == (Action.REWARM, "Failed"):
        why = "Its last Rewarm failed"
    else:
        return Action.REWARM, "A Rewarm is the mildest repair that helps."
    action = fresh_start(serving, is_group=is_group)
    return action, why + (
        ", and a Restart would stop the only Ready pod." if action is Action.REPLACE else "."
    )


def repair_command(target: Target, action: Action, pod: str) -> str:
    return target.command("repair", "--action", action, "--pod", pod).strip("`")
