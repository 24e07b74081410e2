"""The PodDisruptionBudget, which makes a node drain take the pods one at a time."""

from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Resource
from glowplug_operator.manifests.metadata import child_metadata


def budget(resource: Resource, overdue_pods: int = 0, *, gives_way: bool = False) -> Json:
    """Returns the PDB. Each overdue pod allows one more eviction, and `gives_way` makes it select no pod."""
    policy = resource.spec.disruption_budget
    spec: Json = {
        # Not minAvailable, under which a single replica could never be evicted.
        "maxUnavailable": policy.max_unavailable + overdue_pods,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    # With no selector it covers no pod, so turning it off needs no right to delete.
    if policy.enabled and not gives_way:
        spec["selector"] = {"matchLabels": names.selector(resource.metadata.name)}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": child_metadata(resource),
        "spec": spec,
    }
