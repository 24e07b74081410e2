"""Tells from the kubelet's events whether a pull that has failed is still getting its second try.

A pod's status goes on showing a failed pull while the next attempt downloads, which takes minutes for vLLM.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.policy.diagnosis import cannot_pull
from glowplug_operator.policy.facts import Pod

# Replicas mostly lack the same image.
MAX_PODS = 3


async def _is_pulling(cluster: Cluster, namespace: str, pod: Pod) -> bool:
    events = await cluster.find("Event", namespace, fieldSelector=f"involvedObject.uid={pod.uid}")
    began, ended = (
        max((each.get("lastTimestamp") or "" for each in events if each.get("reason") in reasons), default="")
        for reasons in (("Pulling",), ("Failed", "BackOff"))
    )
    failed = (each for each in events if each.get("message", "").startswith("Failed to pull"))
    return began > ended or sum(each.get("count") or 1 for each in failed) == 1


async def under_way(cluster: Cluster, namespace: str, pods: Sequence[Pod]) -> list[Pod]:
    """Returns the pods, with `is_pulling` set on those with a failed pull if one of them is trying again."""
    failed = [pod for pod in pods if cannot_pull(pod)]
    with contextlib.suppress(ClusterError):
        for pod in failed[:MAX_PODS]:
            if await _is_pulling(cluster, namespace, pod):
                return [replace(each, is_pulling=each in failed) for each in pods]
    return list(pods)
