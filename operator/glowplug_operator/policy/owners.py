"""Tells which workload a pod belongs to, from the pod alone: the operator may not read its owners."""

from glowplug_operator.api.types import Json

_LWS = "leaderworkerset.sigs.k8s.io"
# These name each of their ReplicaSets after themselves and the hash in this label.
_OVER_REPLICA_SETS = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
_REVISION_LABELS = (f"{_LWS}/template-revision-hash", *_OVER_REPLICA_SETS, "controller-revision-hash")


def workload(metadata: Json) -> tuple[str, ...]:
    """Returns what a pod shares with its replicas, across rollouts. It is empty for a pod with no controller.

    A label counts only if the controller's name bears it out.
    """
    owner = next((each for each in metadata.get("ownerReferences", []) if each.get("controller")), None)
    if owner is None:
        return ()
    labels = metadata.get("labels", {})
    if owner["kind"] == "ReplicaSet":
        stem, _, suffix = owner["name"].rpartition("-")
        for label, kind in _OVER_REPLICA_SETS.items():
            if stem and labels.get(label) == suffix:
                return kind, stem
    if owner["kind"] == "StatefulSet" and (index := labels.get(f"{_LWS}/worker-index")):
        # One StatefulSet holds the leaders, and each group's workers have their own.
        name, group = labels.get(f"{_LWS}/name"), labels.get(f"{_LWS}/group-index")
        if owner["name"] == (name if index == "0" else f"{name}-{group}"):
            return "LeaderWorkerSet", name, index
    return owner["kind"], owner["name"], owner.get("uid", "")


def revision(metadata: Json) -> str:
    """Returns the controller's hash of the pod's template, if it keeps one."""
    labels = metadata.get("labels", {})
    return next((labels[label] for label in _REVISION_LABELS if label in labels), "")
