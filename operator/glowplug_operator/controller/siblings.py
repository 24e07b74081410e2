"""Writes the annotation that `policy/siblings.py` decides, on the pods of one resource or workload."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from glowplug_agent.api.speed import Gate
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api import names
from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.policy import siblings
from glowplug_operator.policy.facts import LONG_AGO, Pod

log = logging.getLogger(__name__)

# Each write causes a reconcile, so an offer that keeps changing would otherwise cause writes without a pause.
REWRITE_SECONDS = 1
# Hundreds of pods may wait for a node, and none reads the annotation before it has one.
UNPLACED_REWRITE_SECONDS = 10
MAX_RETRY_SECONDS = 60
# How long the writes may delay the status and repairs. The next reconcile goes on with the rest.
PATIENCE_SECONDS = 5
# Fewer than the client allows, so that a large scale-up leaves room for other resources' requests.
MAX_IN_FLIGHT = 8


@dataclass
class _Writes:
    """The writes to one pod."""

    # Kept, since a write that timed out may still have been stored.
    key: str = field(default_factory=lambda: secrets.token_urlsafe(24), repr=False)
    last_at: datetime = LONG_AGO
    failures: int = 0

    def is_due(self, pod: Pod, now: datetime) -> bool:
        seconds = REWRITE_SECONDS if pod.placed else UNPLACED_REWRITE_SECONDS
        if self.failures:
            seconds = min(2 ** (self.failures - 1), MAX_RETRY_SECONDS)
        return now - self.last_at >= timedelta(seconds=seconds)


class SiblingAnnotations:
    """Keeps the annotations current. A write that fails holds up nothing else: that pod starts cold."""

    def __init__(self, cluster: Cluster, kind: str, namespace: str) -> None:
        self._cluster, self._kind, self._namespace = cluster, kind, namespace
        self._writes: dict[str, _Writes] = {}
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        # Whether a pod may fetch at any moment, so that the offers should be scraped more often.
        self.is_awaited = False

    async def update(
        self,
        pods: Sequence[Pod],
        reports: Mapping[str, Report],
        now: datetime,
        *,
        share: bool,
        gates: Mapping[str, Gate] | None = None,
    ) -> set[str]:
        """Returns the UIDs of the pods that were written, whose `version` is now out of date."""
        self._writes = {pod.uid: self._writes.get(pod.uid) or _Writes() for pod in pods}
        starting = (pod for pod in pods if share and pod.shares and pod.placed and not pod.ready)
        self.is_awaited = any(not siblings.is_settled(pod, reports.get(pod.uid)) for pod in starting)
        changes = siblings.decide(
            pods, reports, lambda pod: self._writes[pod.uid].key, share=share, gates=gates
        )
        due = [pod for pod in pods if pod.uid in changes and self._writes[pod.uid].is_due(pod, now)]
        written: set[str] = set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await asyncio.gather(*(self._write(pod, changes[pod.uid], now, written) for pod in due))
        return written

    async def _write(self, pod: Pod, text: str, now: datetime, written: set[str]) -> None:
        writes = self._writes[pod.uid]
        # No resourceVersion: the scheduler and the kubelet write to a new pod at this very moment.
        change = {"metadata": {"uid": pod.uid, "annotations": {names.SIBLINGS_ANNOTATION: text}}}
        try:
            async with self._slots:
                # It counts as a failure unless it is answered in time.
                writes.last_at, writes.failures = now, writes.failures + 1
                await self._cluster.patch(self._kind, self._namespace, pod.name, change)
        except ClusterError as error:
            if writes.failures == 1 and error.code != 404:
                # Only the code, since an admission webhook's message may quote the keys.
                log.warning(
                    "%s/%s: cannot write the annotation %s (%s), so the pod may start without caches",
                    *(self._namespace, pod.name, names.SIBLINGS_ANNOTATION),
                    f"HTTP {error.code}" if error.code else "no answer",
                )
        else:
            writes.failures = 0
            written.add(pod.uid)
