"""Finds a resource's earlier pod templates, in its Deployment's ReplicaSets.

Kubernetes keeps those anyway, with a copy of the annotations that the Deployment had. They are listed only
for a rollback, and for an edit that comes while pods of an older template are left.
"""

import logging
from collections.abc import Callable, Sequence

from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Spec
from glowplug_operator.controller import peers
from glowplug_operator.kube.cluster import Cluster, ClusterError
from glowplug_operator.manifests.pinned_template import made_from, recorded, rendered_hash, spec_hash
from glowplug_operator.policy.facts import Pod

log = logging.getLogger(__name__)


def _revision(replica_set: Json) -> tuple[int, str]:
    text = replica_set["metadata"].get("annotations", {}).get(names.REVISION_ANNOTATION, "")
    return len(text), text


class History:
    """Each method returns a Deployment or a ReplicaSet, which `pinned_template` reads alike."""

    def __init__(self, cluster: Cluster, namespace: str, name: str) -> None:
        self._cluster, self._namespace, self._name = cluster, namespace, name
        # What the pods are rolled back to. Deleting the Deployment deletes its ReplicaSets too.
        self._restored: Json | None = None

    async def with_template(self, template_hash: str, running: Json | None, fresh: Json) -> Json | None:
        """Returns what holds the template with that hash, or None if it is gone."""
        at_hand = (each for each in (self._restored, running) if each)
        self._restored = next((each for each in at_hand if rendered_hash(each) == template_hash), None)
        if running and not self._restored:
            self._restored = await self._find(running, fresh, lambda it: rendered_hash(it) == template_hash)
        return self._restored

    async def to_keep(
        self, spec: Spec, running: Json | None, fresh: Json, pods: Sequence[Pod]
    ) -> Json | None:
        """Returns `running`, or else the ReplicaSet of older pods that were made from this very spec."""
        self._restored = None
        if running is None or made_from(running) in (None, wanted := spec_hash(spec)):
            return running
        if not (older := {pod.release for pod in pods} - {rendered_hash(running)}):
            return running
        found = await self._find(
            running, fresh, lambda it: made_from(it) == wanted and rendered_hash(it) in older
        )
        return found or running

    async def _find(self, deployment: Json, fresh: Json, fits: Callable[[Json], bool]) -> Json | None:
        selector, uid = names.selector_text(self._name), deployment["metadata"]["uid"]
        try:
            items = await self._cluster.find("ReplicaSet", self._namespace, labelSelector=selector)
        except ClusterError as error:
            if error.code != 403:
                raise
            log.warning(
                "%s/%s: no earlier template can be read. Upgrade the chart: %s",
                self._namespace,
                self._name,
                error,
            )
            return None
        own = (
            each for each in items if uid in (it["uid"] for it in each["metadata"].get("ownerReferences", []))
        )
        found = max(filter(fits, own), key=_revision, default=None)
        return found and peers.without_restarts(found, fresh)


class RecordedHistory(History):
    """For a LeaderWorkerSet, whose controller deletes the earlier revisions when a rollout ends."""

    async def _find(self, deployment: Json, fresh: Json, fits: Callable[[Json], bool]) -> Json | None:
        return next(filter(fits, recorded(deployment)), None)
