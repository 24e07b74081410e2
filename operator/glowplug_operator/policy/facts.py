"""Extracts the facts that decisions need from a raw Deployment and its pods."""

import contextlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime

from glowplug_agent.api.names import DIR_ENV
from glowplug_operator.api import names, owners
from glowplug_operator.api.types import Json

LONG_AGO = datetime(1970, 1, 1, tzinfo=UTC)
_NO_NODE = ("Unschedulable", "SchedulingGated")


@dataclass(frozen=True)
class Exit:
    code: int
    reason: str
    ran_seconds: float
    # Its termination message. Only the plugin's is repeated, since a log's end may hold a key.
    log: str = field(default="", repr=False)


@dataclass(frozen=True)
class Container:
    name: str
    running: bool = False
    restarts: int = 0
    waiting_reason: str = ""
    waiting_message: str = ""
    last_exit: Exit | None = None


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    template_hash: str = ""
    ip: str | None = None
    ready: bool = False
    # The scheduler's explanation, if it found no node.
    unschedulable: str | None = None
    containers: tuple[Container, ...] = ()
    # The port that the Service targets, if it is the engine's container that declares it.
    served_port: int | None = None
    # True if it has no node because a queue such as Kueue has not admitted it.
    gated: bool = False
    version: str = ""
    created: datetime = LONG_AGO
    # When it last turned Ready or unready.
    ready_changed: datetime = LONG_AGO
    # When it got its node.
    placed: datetime | None = None
    # The kubelet's explanation, if the pod is stuck waiting for its volumes.
    mount_failure: str = ""
    # False if the pod has no downward API file for orders, so that its agent cannot be asked for a repair.
    takes_orders: bool = True
    order: str = ""
    deletion_cost: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    # True if its agent is told not to warm it.
    observe_only: bool = False
    # When the operator saw it get into its present state. `LONG_AGO` if it has seen no other.
    state_changed: datetime = LONG_AGO
    # See `owners.workload` and `owners.revision`.
    workload: tuple[str, ...] = ()
    revision: str = ""
    # The image of vLLM's container.
    image: str = ""
    node: str = ""
    # Whether it has a downward API file for the siblings annotation, and that annotation, which holds keys.
    takes_siblings: bool = False
    siblings: str = field(default="", repr=False)
    # False if an annotation of its own keeps it from giving and taking caches.
    shares: bool = True
    # The namespace and the name of its VLLMDeployment. None for an injected pod.
    resource: tuple[str, str] | None = None
    # True if its status shows a failed pull, and the kubelet is trying again or has tried only once.
    is_pulling: bool = False
    # If it leads a group: how many pods that should have, and the workers that it has. See `groups`.
    nodes: int = 1
    members: tuple["Pod", ...] = ()
    # The pod whose restart last had its group made again, which `is_gone`.
    last_crash: "Pod | None" = None
    is_gone: bool = False

    @property
    def pods(self) -> tuple["Pod", ...]:
        """All the pods of its replica."""
        return self, *self.members

    def name_at(self, node: int) -> str:
        """Returns the name of the pod that is that node of its group."""
        return f"{self.name}-{node}" if node else self.name

    @property
    def release(self) -> str:
        return release_of(self.template_hash)

    def repair_advice(self, lead: str, action: str = "") -> str:
        """Returns a space and a sentence with the command that repairs the pod. An injected pod has none.

        With no action, the command chooses the mildest that helps and that the fleet allows.
        """
        if self.resource is None:
            return ""
        options = [*(["--action", action] if action else []), "--pod", self.name]
        return f" {lead} {names.command('repair', *self.resource, *options)}."

    def container(self, name: str) -> Container:
        return next((item for item in self.containers if item.name == name), Container(name))


@dataclass(frozen=True)
class EndedPod:
    """A pod that the kubelet has ended, and that its ReplicaSet no longer counts."""

    name: str
    uid: str
    template_hash: str
    created: datetime
    ended: datetime
    # The kubelet's explanation. Both are empty if the pod's status has none.
    reason: str = ""
    message: str = ""


@dataclass(frozen=True)
class Rollout:
    """The state of a Deployment."""

    desired: int
    template_hash: str
    # The ReplicaSet's explanation, if it may not create a pod.
    refusal: str | None = None
    overdue: bool = False
    refused_since: datetime = LONG_AGO
    # The Deployment's own view, which also knows of other people's changes to the template.
    has_old_pods: bool = False
    # How long a pod may take to start. Kubernetes applies it only to rollouts.
    deadline_seconds: int | None = None
    # When it got its template, or a pod of it last came or went.
    progressed_at: datetime = LONG_AGO
    spec_hash: str = ""

    @property
    def release(self) -> str:
        return release_of(self.template_hash)


def _conditions(raw: Json) -> dict[str, Json]:
    return {item["type"]: item for item in raw.get("status", {}).get("conditions") or []}


def _exit(raw: Json) -> Exit:
    ran = 0.0
    if raw.get("startedAt") and raw.get("finishedAt"):
        ran = (
            datetime.fromisoformat(raw["finishedAt"]) - datetime.fromisoformat(raw["startedAt"])
        ).total_seconds()
    return Exit(raw["exitCode"], raw.get("reason", ""), ran, raw.get("message", ""))


def _container(raw: Json) -> Container:
    state = raw.get("state", {})
    waiting = state.get("waiting", {})
    ended = state.get("terminated") or raw.get("lastState", {}).get("terminated")
    return Container(
        name=raw["name"],
        running="running" in state,
        restarts=raw.get("restartCount", 0),
        waiting_reason=waiting.get("reason", ""),
        waiting_message=waiting.get("message", ""),
        last_exit=_exit(ended) if ended else None,
    )


def _served_port(spec: Json) -> int | None:
    engines = (item for item in spec.get("containers", []) if item["name"] == names.ENGINE_CONTAINER)
    ports = (port for engine in engines for port in engine.get("ports", []))
    return next((port["containerPort"] for port in ports if port.get("name") == names.ENGINE_PORT_NAME), None)


def _has_file_for(annotation: str, spec: Json) -> bool:
    items = (
        item for each in spec.get("volumes", []) for item in each.get("downwardAPI", {}).get("items", [])
    )
    return any(annotation in item.get("fieldRef", {}).get("fieldPath", "") for item in items)


def _engine_image(spec: Json) -> str:
    """In an injected pod, vLLM's container may have any name. It is the one that loads the plugin."""
    others = (each for each in spec.get("containers", []) if each["name"] != names.AGENT_CONTAINER)
    engines = (each for each in others if any(entry["name"] == DIR_ENV for entry in each.get("env", [])))
    return next((engine.get("image", "") for engine in engines), "")


def _observes_only(annotations: Json) -> bool:
    with contextlib.suppress(ValueError, AttributeError):
        return json.loads(annotations.get(names.CONFIG_ANNOTATION, "{}")).get("observeOnly") is True
    return False


def _time(text: str | None, default: datetime = LONG_AGO) -> datetime:
    return datetime.fromisoformat(text) if text else default


def template_hash(metadata: Json) -> str:
    """Identifies the template of a pod or a Deployment. `kubectl rollout restart` changes it too."""
    annotations = metadata.get("annotations", {})
    parts = (annotations.get(names.TEMPLATE_ANNOTATION), annotations.get(names.RESTARTED_ANNOTATION))
    return "@".join(part[:64] for part in parts if part)


def release_of(template_hash: str) -> str:
    """Leaves out `kubectl rollout restart`, which brings new pods and no new version."""
    return template_hash.partition("@")[0]


def pod_of(raw: Json) -> Pod:
    metadata, status, conditions = raw["metadata"], raw.get("status", {}), _conditions(raw)
    annotations, created = metadata.get("annotations", {}), _time(metadata.get("creationTimestamp"))
    spec, scheduled = raw.get("spec", {}), conditions.get("PodScheduled", {})
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    resource = metadata.get("labels", {}).get(names.NAME_LABEL)
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        served_port=_served_port(spec),
        template_hash=template_hash(metadata),
        ip=status.get("podIP"),
        ready=conditions.get("Ready", {}).get("status") == "True",
        unschedulable=scheduled.get("message", "") if scheduled.get("reason") in _NO_NODE else None,
        gated=scheduled.get("reason") == "SchedulingGated",
        containers=tuple(map(_container, statuses)),
        version=metadata.get("resourceVersion", ""),
        created=created,
        ready_changed=_time(conditions.get("Ready", {}).get("lastTransitionTime"), created),
        placed=_time(scheduled.get("lastTransitionTime")) if scheduled.get("status") == "True" else None,
        takes_orders=_has_file_for(names.ORDER_ANNOTATION, spec),
        order=annotations.get(names.ORDER_ANNOTATION, ""),
        deletion_cost=annotations.get(names.DELETION_COST_ANNOTATION, ""),
        labels=tuple(metadata.get("labels", {}).items()),
        observe_only=_observes_only(annotations),
        workload=owners.workload(metadata),
        revision=owners.revision(metadata),
        image=_engine_image(spec),
        node=spec.get("nodeName", ""),
        takes_siblings=_has_file_for(names.SIBLINGS_ANNOTATION, spec),
        siblings=annotations.get(names.SIBLINGS_ANNOTATION, ""),
        shares=annotations.get(names.SHARE_ANNOTATION, "true") == "true",
        resource=(metadata.get("namespace", ""), resource) if resource else None,
    )


def is_ours(raw: Json, name: str) -> bool:
    """Whether the resource's ReplicaSet owns the pod. The label is not enough, since anybody can set it."""
    metadata = raw["metadata"]
    owner = ("ReplicaSet", f"{name}-{metadata.get('labels', {}).get('pod-template-hash')}", True)
    return any(
        (each["kind"], each["name"], each.get("controller")) == owner
        for each in metadata.get("ownerReferences", [])
    )


def has_ended(raw: Json) -> bool:
    return raw.get("status", {}).get("phase") in ("Succeeded", "Failed")


def live_pods(items: list[Json]) -> list[Pod]:
    """Returns the pods, without those that are terminating or have ended, as a ReplicaSet counts them."""
    return [
        pod_of(raw)
        for raw in sorted(items, key=lambda raw: raw["metadata"]["name"])
        if not raw["metadata"].get("deletionTimestamp") and not has_ended(raw)
    ]


def _ended_pod(raw: Json) -> EndedPod:
    metadata, status = raw["metadata"], raw["status"]
    created = _time(metadata.get("creationTimestamp"))
    changes = (_time(each.get("lastTransitionTime")) for each in _conditions(raw).values())
    states = (each.get("state", {}) for each in status.get("containerStatuses", []))
    exits = (_time(state.get("terminated", {}).get("finishedAt")) for state in states)
    return EndedPod(
        name=metadata["name"],
        uid=metadata["uid"],
        template_hash=template_hash(metadata),
        created=created,
        ended=max([created, *changes, *exits]),
        reason=status.get("reason", ""),
        message=status.get("message", ""),
    )


def ended_pods(items: list[Json]) -> list[EndedPod]:
    """Returns the pods that have ended, without those that ended because they were deleted."""
    return [
        _ended_pod(raw)
        for raw in items
        if has_ended(raw) and (raw["status"].get("reason") or not raw["metadata"].get("deletionTimestamp"))
    ]


def departures(items: list[Json]) -> list[datetime]:
    """Returns when the grace period ends, for each terminating pod that still holds its GPUs."""
    return [
        _time(raw["metadata"]["deletionTimestamp"])
        for raw in items
        if raw["metadata"].get("deletionTimestamp") and not has_ended(raw)
    ]


def rollout(deployment: Json) -> Rollout:
    spec, status = deployment["spec"], deployment.get("status", {})
    # Until its controller has seen the new spec, a Deployment's status is about the old one.
    seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    conditions = _conditions(deployment)
    failure = conditions.get("ReplicaFailure", {}) if seen else {}
    return Rollout(
        desired=spec["replicas"],
        template_hash=template_hash(spec["template"]["metadata"]),
        refusal=failure.get("message", "") if failure.get("status") == "True" else None,
        refused_since=_time(failure.get("lastTransitionTime")),
        overdue=seen and conditions.get("Progressing", {}).get("reason") == "ProgressDeadlineExceeded",
        has_old_pods=seen and status.get("updatedReplicas", 0) < status.get("replicas", 0),
        deadline_seconds=spec.get("progressDeadlineSeconds"),
        progressed_at=_time(conditions.get("Progressing", {}).get("lastUpdateTime")),
        spec_hash=deployment["metadata"].get("annotations", {}).get(names.SPEC_ANNOTATION, "")[:64],
    )
