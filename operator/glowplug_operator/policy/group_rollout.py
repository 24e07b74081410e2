"""Fits a rollout's limits to LeaderWorkerSet, which replaces groups strictly from the highest index down.

A Deployment removes unready pods first and keeps those that serve. LeaderWorkerSet does neither by itself.
"""

from collections.abc import Sequence

from glowplug_operator.api.types import Json
from glowplug_operator.policy.facts import Pod


def index_of(group: Pod) -> int:
    return int(group.name.rpartition("-")[2])


def _last_to_replace(groups: Sequence[Pod], wanted: str) -> int:
    """The highest index of a group that serves an older template, or -1."""
    return max((index_of(each) for each in groups if each.ready and each.template_hash != wanted), default=-1)


def out_of_reach(groups: Sequence[Pod], wanted: str) -> list[Pod]:
    """Returns the unready old groups that a rollout gets to only by way of one that serves."""
    last = _last_to_replace(groups, wanted)
    return [
        each for each in groups if not each.ready and each.template_hash != wanted and index_of(each) < last
    ]


def keeps_extra_group(groups: Sequence[Pod], wanted: str, replicas: int, overdue: int) -> bool:
    """Whether the last rollout's extra group serves in place of one that is still starting.

    A new template would replace the extra group at once, whatever `maxUnavailable` says.
    """
    serving = sum(each.ready and index_of(each) < replicas for each in groups)
    return _last_to_replace(groups, wanted) >= replicas > serving and not overdue


def is_last_to_serve(groups: Sequence[Pod]) -> bool:
    return sum(each.ready for each in groups) < 2


def limits(given: Json, groups: Sequence[Pod], wanted: str, replicas: int, overdue: int) -> Json:
    """Returns the `rollingUpdateConfiguration`, given the limits that a Deployment would get."""
    if keeps_extra_group(groups, wanted, replicas, overdue):
        # With no surge, LeaderWorkerSet would remove that group.
        last = _last_to_replace(groups, wanted)
        return {"maxSurge": last + 1 - replicas, "maxUnavailable": 0, "partition": last + 1}
    # Each unready group uses up the allowance, so the rollout would wait for ever for one that it is to mend.
    blocking = len(out_of_reach(groups, wanted))
    if not blocking or (not given["maxSurge"] and is_last_to_serve(groups)):
        return given
    return given | {"maxUnavailable": max(given["maxUnavailable"], blocking + (not given["maxSurge"]))}
