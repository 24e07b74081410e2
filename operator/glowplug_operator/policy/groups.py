"""Reduces a LeaderWorkerSet's pods to one `Pod` for each group, so that every other decision is the same.

That `Pod` is the leader, which is Ready only if the whole group is, with its workers as `members`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from glowplug_operator.api import names, owners
from glowplug_operator.api.types import Json
from glowplug_operator.policy import facts
from glowplug_operator.policy.facts import Pod

# By a leader's name, its group as it was when a container last restarted.
Crashes = Mapping[str, Pod]


def is_ours(raw: Json, name: str) -> bool:
    return owners.workload(raw["metadata"])[:2] == ("LeaderWorkerSet", name)


def _leader_name(raw: Json) -> str:
    return owners.leader_of(raw["metadata"]) or raw["metadata"]["name"]


def _fold(leader: Pod, workers: Sequence[Pod], size: int) -> Pod:
    # Workers of the last version may outlive their leader.
    members = tuple(pod for pod in workers if pod.template_hash == leader.template_hash)
    pods = (leader, *members)
    waiting = next((pod for pod in pods if pod.unschedulable is not None), leader)
    times = [pod.placed for pod in pods if pod.placed]
    return replace(
        leader,
        members=members,
        nodes=size,
        unschedulable=waiting.unschedulable,
        placed=max(times) if len(times) >= size else None,
    )


def _groups(items: Sequence[Json]) -> list[Pod]:
    workers: dict[str, list[Pod]] = defaultdict(list)
    leaders = []
    for raw in sorted(items, key=lambda raw: raw["metadata"]["name"]):
        if leader := owners.leader_of(raw["metadata"]):
            workers[leader].append(facts.pod_of(raw))
        else:
            size = raw["metadata"].get("annotations", {}).get(names.NODES_ANNOTATION, "")
            leaders.append((facts.pod_of(raw), int(size) if re.fullmatch("[0-9]{1,4}", size) else 1))
    return [_fold(leader, workers[leader.name], size) for leader, size in leaders]


def _restarted(group: Pod) -> Pod | None:
    """Returns the pod whose container has restarted, and of several the one that says why."""
    pods = [pod for pod in group.pods if any(each.restarts for each in pod.containers)]
    exits = (each.last_exit for pod in pods for each in pod.containers if each.restarts)
    telling = [it for it in exits if it and (it.log or it.reason == "OOMKilled")]
    return max(pods, key=lambda pod: any(each.last_exit in telling for each in pod.containers), default=None)


def track_crashes(items: Sequence[Json], earlier: Crashes) -> Crashes:
    """Remembers why each group was last made again, until it is Ready or of another version.

    LeaderWorkerSet deletes a group at its first restart, so no pod ever shows a crash loop. Here the
    container's `restarts` counts the groups in a row that have ended so.
    """
    crashes = dict(earlier)
    for group in _groups(items):
        last = crashes.get(group.name)
        if last and last.uid == group.uid:
            continue
        if last and (group.ready or last.template_hash != group.template_hash):
            del crashes[group.name]
            last = None
        if pod := _restarted(group):
            count = 1 + max((each.restarts for each in last.containers), default=0) if last else 1
            containers = tuple(
                replace(it, restarts=count, running=False) for it in pod.containers if it.restarts
            )
            crashes[group.name] = replace(pod, uid=group.uid, containers=containers, members=(), is_gone=True)
    return crashes


def live(items: Sequence[Json], crashes: Crashes) -> list[Pod]:
    """Returns the groups, without those whose leader is terminating or has ended."""
    alive = [
        raw for raw in items if not raw["metadata"].get("deletionTimestamp") and not facts.has_ended(raw)
    ]
    found = _groups(alive)
    names_alive = {group.name for group in found}
    for group in _groups(items):
        crash = crashes.get(group.name)
        # A group in a crash loop stays while it is deleted, or the cause would leave the status each time.
        if group.name not in names_alive and crash and crash.uid == group.uid and not group.ready:
            found.append(replace(group, ip=None, members=(), takes_siblings=False))
    return [replace(group, last_crash=crashes.get(group.name)) for group in found]


def departures(items: Sequence[Json]) -> list[datetime]:
    """Returns when the grace period ends, for each group that has a terminating pod."""
    ends: dict[str, list[datetime]] = defaultdict(list)
    for raw in items:
        ends[_leader_name(raw)] += facts.departures([raw])
    return [max(times) for times in ends.values() if times]


def may_be_refused(groups: Sequence[Pod], rollout: facts.Rollout) -> bool:
    """Whether a pod is missing that the LeaderWorkerSet should have made by now."""
    is_idle = all(group.ready for group in groups)
    is_outdated = any(group.template_hash != rollout.template_hash for group in groups)
    is_short = len(groups) < rollout.desired or any(len(group.pods) < group.nodes for group in groups)
    return is_short or (is_idle and is_outdated)


def with_refusal(
    rollout: facts.Rollout, name: str, groups: Sequence[Pod], events: Sequence[Json]
) -> facts.Rollout:
    """Adds a StatefulSet's `FailedCreate` event, unless it has made a pod since. No condition tells of it."""
    made = {group.name: group.pods for group in groups if len(group.pods) < group.nodes}
    made[name] = tuple(groups)
    for event in sorted(events, key=lambda event: event.get("lastTimestamp") or "", reverse=True):
        if (pods := made.get(event["involvedObject"]["name"])) is None or not event.get("lastTimestamp"):
            continue
        latest = max([rollout.progressed_at, *(pod.created for pod in pods)])
        if datetime.fromisoformat(event["lastTimestamp"]) >= latest:
            since = max(latest, datetime.fromisoformat(event.get("firstTimestamp") or event["lastTimestamp"]))
            return replace(rollout, refusal=event.get("message", ""), refused_since=since)
    return rollout
