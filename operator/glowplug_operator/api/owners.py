"""Tells which workload a pod belongs to, from the pod alone: the operator may not read its owners."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from glowplug_operator.api import names
from glowplug_operator.api.types import Json

_LWS = "leaderworkerset.sigs.k8s.io"
GROUP_LABEL = f"{_LWS}/name"
GROUP_INDEX_LABEL, WORKER_INDEX_LABEL = f"{_LWS}/group-index", f"{_LWS}/worker-index"
# These name each of their ReplicaSets after themselves and the hash in this label.
_OVER_REPLICA_SETS = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
_REVISION_LABELS = (f"{_LWS}/template-revision-hash", *_OVER_REPLICA_SETS, "controller-revision-hash")


def workload(metadata: Mapping[str, Any]) -> tuple[str, ...]:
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
    if owner["kind"] == "StatefulSet" and (index := labels.get(WORKER_INDEX_LABEL)):
        # One StatefulSet holds the leaders, and each group's workers have their own.
        name, group = labels.get(GROUP_LABEL), labels.get(GROUP_INDEX_LABEL)
        if owner["name"] == (name if index == "0" else f"{name}-{group}"):
            return "LeaderWorkerSet", name, index
    return owner["kind"], owner["name"], owner.get("uid", "")


def leader_of(metadata: Mapping[str, Any]) -> str:
    """Returns the name of a LeaderWorkerSet worker's leader pod, or "" for any other pod."""
    match workload(metadata):
        case ("LeaderWorkerSet", name, index) if index != "0":
            return f"{name}-{metadata['labels'].get(GROUP_INDEX_LABEL)}"
    return ""


def serving(name: str, *, is_group: bool) -> dict[str, str]:
    """Returns the selector of a resource's pods that have an API server."""
    return names.selector(name) | ({WORKER_INDEX_LABEL: "0"} if is_group else {})


def label_value(name: str) -> str:
    """Turns a name into a valid label value, with a hash if it has to be shortened."""
    value = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-_.")
    if 0 < len(value) <= 63:
        return value
    return f"{value[:54]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")


def name(metadata: Mapping[str, Any]) -> str:
    """Returns the name of a pod's workload, or its own if it has no controller, as a label value."""
    _, *owner = workload(metadata) or ("Pod", metadata.get("name") or metadata.get("generateName", ""))
    return label_value(owner[0])


def revision(metadata: Json) -> str:
    """Returns the controller's hash of the pod's template, if it keeps one."""
    labels = metadata.get("labels", {})
    return next((labels[label] for label in _REVISION_LABELS if label in labels), "")
