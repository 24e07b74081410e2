"""The LeaderWorkerSet that runs a resource's groups.

The rest of the operator works with a Deployment of the leaders. This module translates in both directions.
"""

from typing import Any

from glowplug_operator.api import names
from glowplug_operator.api.types import Json
from glowplug_operator.manifests import node_flags

API_VERSION, KIND = "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"
_QUANTITIES = ("limits", "requests", "overhead", "emptyDir")


def _with_text_quantities(value: Any, parent: str = "") -> Any:
    """A CRD takes a quantity only as an integer or as text, where a Deployment also takes 0.5."""
    if isinstance(value, list):
        return [_with_text_quantities(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: str(item)
        if parent in _QUANTITIES and isinstance(item, float)
        else _with_text_quantities(item, key)
        for key, item in value.items()
    }


def from_deployment(deployment: Json) -> Json:
    spec = deployment["spec"]
    leader = _with_text_quantities(spec["template"])
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": deployment["metadata"],
        "spec": {
            "replicas": spec["replicas"],
            # The leader is Ready only when its workers run.
            "startupPolicy": "LeaderCreated",
            # Under `Shared`, its headless Service would take the name of ours.
            "networkConfig": {"subdomainPolicy": "UniquePerReplica"},
            "rolloutStrategy": {
                "type": "RollingUpdate",
                "rollingUpdateConfiguration": {"partition": 0} | spec["strategy"]["rollingUpdate"],
            },
            "leaderWorkerTemplate": {
                # From the template, so that a rollback restores both.
                "size": int(leader["metadata"]["annotations"][names.NODES_ANNOTATION]),
                "restartPolicy": "RecreateGroupOnPodRestart",
                "leaderTemplate": leader,
                "workerTemplate": node_flags.for_workers(leader),
            },
        },
    }


def as_deployment(live: Json) -> Json:
    """Returns the parts of a Deployment that the operator reads."""
    templates = live["spec"]["leaderWorkerTemplate"]
    leader = templates.get("leaderTemplate") or templates["workerTemplate"]
    template = leader | {"metadata": {"labels": {}} | leader.get("metadata", {})}
    return {
        "metadata": live["metadata"],
        "spec": {"replicas": live["spec"]["replicas"], "template": template},
    }
