"""Reads the kubelet's FailedMount events, which alone say why a pod is waiting for its volumes."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.policy.facts import Pod

# A healthy pod has its volumes and its address by then. It is also the pause between two reads.
STUCK_AFTER = timedelta(seconds=10)
# Replicas mostly lack the same volume.
MAX_PODS = 3


class MountFailures:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster, self._namespace = cluster, namespace
        self._known: dict[str, tuple[str, datetime]] = {}

    async def _newest(self, pod: Pod) -> str:
        fields = f"involvedObject.uid={pod.uid},reason=FailedMount"
        events = await self._cluster.find("Event", self._namespace, fieldSelector=fields)
        newest = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
        return str(newest.get("message", ""))

    async def explain(self, pods: Sequence[Pod], now: datetime) -> list[Pod]:
        """Returns the pods, with `mount_failure` set on those that are stuck."""
        stuck = [pod for pod in pods if pod.placed and not pod.ip and now - pod.placed >= STUCK_AFTER]
        earlier, self._known = self._known, {}
        for pod in stuck[:MAX_PODS]:
            message, asked = earlier.get(pod.uid, ("", None))
            if asked is None or now - asked >= STUCK_AFTER:
                asked = now
                with contextlib.suppress(ClusterError):
                    message = await self._newest(pod)
            self._known[pod.uid] = (message, asked)
        return [
            replace(pod, mount_failure=self._known[pod.uid][0]) if pod.uid in self._known else pod
            for pod in pods
        ]
