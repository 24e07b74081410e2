"""What the operator reads and writes through the Kubernetes API."""

import functools
from collections.abc import Callable
from datetime import datetime

from glowplug_operator.api import names
from glowplug_operator.api.conditions import Event, bounded, timestamp
from glowplug_operator.api.types import Json
from glowplug_operator.kube.cache import INJECTED, UNINJECTED, Cache, Owner, key_of
from glowplug_operator.kube.client import ClusterError as ClusterError
from glowplug_operator.kube.client import Connection, pages
from glowplug_operator.manifests import leader_worker_set, yaml_text

PAGE_SIZE = 200

KINDS = {
    names.KIND: (names.API_VERSION, names.PLURAL),
    "Deployment": ("apps/v1", "deployments"),
    leader_worker_set.KIND: (leader_worker_set.API_VERSION, "leaderworkersets"),
    "ReplicaSet": ("apps/v1", "replicasets"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "Service": ("v1", "services"),
    "Pod": ("v1", "pods"),
    INJECTED: ("v1", "pods"),
    UNINJECTED: ("v1", "pods"),
    "Event": ("v1", "events"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
}
# Each kind that is watched, with its label selector.
WATCHED = {
    names.KIND: "",
    **dict.fromkeys(("Deployment", "Service", "PodDisruptionBudget", "Pod"), names.NAME_LABEL),
    INJECTED: f"{names.WORKLOAD_LABEL},!{names.NAME_LABEL}",
    UNINJECTED: (
        f"{names.INJECT_LABEL},{names.INJECT_LABEL}!=false,!{names.WORKLOAD_LABEL},!{names.NAME_LABEL}"
    ),
}


def path_of(kind: str, namespace: str | None, *rest: str) -> str:
    version, plural = KINDS[kind]
    root = "/apis" if "/" in version else "/api"
    return "/".join([root, version, *(["namespaces", namespace] if namespace else []), plural, *rest])


class Cluster:
    """Reads objects from the cache and writes through it, so that a write can be read back at once."""

    def __init__(self, connection: Connection, cache: Cache) -> None:
        self._call, self._cache = connection.call, cache

    async def refresh(self, kind: str, namespace: str | None, tell: Callable[[Owner], object]) -> None:
        """Lists a kind into the cache, and calls `tell` with the owner of each object that changed."""
        unseen = self._cache.entries(kind, namespace)
        get_page, path = functools.partial(self._call, "GET"), path_of(kind, namespace)
        async for page in pages(get_page, path, limit=PAGE_SIZE, labelSelector=WATCHED[kind]):
            for item in page["items"] or []:
                raw = {"apiVersion": page["apiVersion"], "kind": page["kind"].removesuffix("List")} | item
                for owner in self._cache.put(kind, raw, over=unseen.pop(key_of(kind, raw), None)):
                    tell(owner)
        for key, entry in unseen.items():
            for owner in self._cache.drop(key, entry):
                tell(owner)

    def _store(self, kind: str, raw: Json) -> Json:
        if kind in WATCHED:
            self._cache.put(kind, raw)
        return raw

    async def get(self, kind: str, namespace: str, name: str, cached: bool = True) -> Json | None:
        if cached and (found := self._cache.get(kind, namespace, name)):
            return found
        # An object that lacks our label is not watched, so the cache does not have it.
        try:
            return await self._call("GET", path_of(kind, namespace, name))
        except ClusterError as error:
            if error.code == 404:
                return None
            raise

    async def pods(self, namespace: str, name: str) -> list[Json]:
        return self._cache.pods(Owner(namespace, name))

    async def injected_pods(self, namespace: str, workload: str) -> list[Json]:
        return self._cache.pods(Owner(namespace, workload, is_injected=True))

    async def find(self, kind: str, namespace: str, **selectors: str) -> list[Json]:
        """Lists objects from the API server, not the cache. `selectors` are the list's query parameters."""
        query: Json = selectors
        return list((await self._call("GET", path_of(kind, namespace), **query))["items"] or [])

    async def patch(self, kind: str, namespace: str, name: str, change: Json) -> Json:
        """Sends a merge patch. A `uid` or a `resourceVersion` in its metadata is a precondition."""
        path, media = path_of(kind, namespace, name), "application/merge-patch+json"
        return self._store(kind, await self._call("PATCH", path, change, media, fieldManager=names.MANAGER))

    async def try_eviction(self, namespace: str, name: str, uid: str) -> None:
        """Sends a dry-run eviction. It fails with 429 if a PodDisruptionBudget forbids it."""
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": ["All"]},
        }
        await self._call("POST", path_of("Pod", namespace, name, "eviction"), body)

    async def apply(self, manifest: Json) -> Json:
        kind, media = manifest["kind"], "application/apply-patch+yaml; charset=utf-8"
        path, body = path_of(*key_of(kind, manifest)), yaml_text.quoted(manifest).encode()
        live = await self._call("PATCH", path, body, media, fieldManager=names.MANAGER, force="true")
        return self._store(kind, live)

    async def write_status(self, owner: Json, status: Json, version: str | None = None) -> Json:
        """Patches the status. With a `version`, it fails with 409 if the resource has changed since."""
        path = path_of(names.KIND, owner["namespace"], owner["name"], "status")
        # With the UID, the write fails if the resource was deleted and recreated meanwhile.
        metadata = {"uid": owner["uid"], **({"resourceVersion": version} if version else {})}
        body = {"metadata": metadata, "status": status}
        live = await self._call(
            "PATCH", path, body, "application/merge-patch+json", fieldManager=names.MANAGER
        )
        return self._store(names.KIND, live)

    async def post_event(self, owner: Json, event: Event, now: datetime) -> None:
        body = {
            "metadata": {"generateName": f"{owner['name']}-"},
            "involvedObject": {"apiVersion": names.API_VERSION, "kind": names.KIND, **owner},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": bounded(event.message),
            "source": {"component": names.MANAGER},
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        }
        await self._call("POST", path_of("Event", owner["namespace"]), body)
