"""Combines what was read of a workload and its pods into the model that is shown. No I/O, and no clock."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from glowplug_agent.api.status import Status as Report
from glowplug_cli.status import advice, remedies, requests, urgency
from glowplug_cli.status.model import Drift, LastRepair, PodView, Workload
from glowplug_cli.status.target import Target
from glowplug_operator.api import names
from glowplug_operator.api.types import DriftSpec, Json, Notice, Status
from glowplug_operator.policy import drift, evictions, facts, warmth

Kind = Literal["VLLMDeployment", "Injected"]


@dataclass
class Group:
    namespace: str
    name: str
    kind: Kind
    resource: Json = field(default_factory=dict)
    pods: list[Json] = field(default_factory=list)
    ended: list[facts.EndedPod] = field(default_factory=list)


def group(resources: Sequence[Json], raw_pods: Sequence[Json], name: str | None) -> list[Group]:
    """Groups the pods by workload. `name` picks a workload, or one pod."""
    groups: dict[tuple[str, str, Kind], Group] = {}

    def of(namespace: str, name: str, kind: Kind) -> Group:
        return groups.setdefault((namespace, name, kind), Group(namespace, name, kind))

    for resource in resources:
        of(
            resource["metadata"]["namespace"], resource["metadata"]["name"], "VLLMDeployment"
        ).resource = resource
    for pod in sorted(raw_pods, key=lambda pod: pod["metadata"]["name"]):
        namespace, labels = pod["metadata"]["namespace"], pod["metadata"]["labels"]
        if names.NAME_LABEL in labels:
            owner = of(namespace, labels[names.NAME_LABEL], "VLLMDeployment")
        else:
            owner = of(namespace, labels[names.WORKLOAD_LABEL], "Injected")
        if facts.has_ended(pod):
            owner.ended += facts.ended_pods([pod])
        else:
            owner.pods.append(pod)
    found = [each for _, each in sorted(groups.items()) if each.resource or each.pods]
    if named := [each for each in found if name in (None, each.name)]:
        return named
    narrowed = (replace(each, pods=[p for p in each.pods if p["metadata"]["name"] == name]) for each in found)
    return [each for each in narrowed if each.pods]


def _state(resource: Json) -> tuple[Status, DriftSpec]:
    """Reads a resource's status and drift policy, with defaults for what this release cannot parse."""
    status, policy = Status(), DriftSpec()
    with contextlib.suppress(ValidationError):
        status = Status.model_validate(resource.get("status") or {})
    with contextlib.suppress(ValidationError):
        policy = DriftSpec(max_growth=resource.get("spec", {}).get("drift", {}).get("maxGrowth"))
    return status, policy


def _drift(
    pod: facts.Pod, report: Report | None, status: Status, policy: DriftSpec, now: datetime
) -> Drift | None:
    """Applies the operator's drift rules to one report, without waiting to see whether a verdict lasts."""
    shown = status.condition("Drifting")
    if report is None:
        if shown and shown.status == "True" and shown.subject and shown.subject.pod == pod.name:
            return Drift(status="True", reason=shown.reason, message=shown.message)
        return None
    if not report.ready:
        return None
    at_once = policy.model_copy(update={"for_seconds": 0})
    found, _ = drift.assess([replace(pod, ready=True)], {pod.uid: report}, {}, shown, at_once, now)
    message = "" if found.reason == "Steady" else found.message
    if found.status == "True" and shown and shown.status != "True":
        message += " The operator has not reported it yet."
    return Drift(status=found.status, reason=found.reason, message=message)


def _last_repair(pod: facts.Pod, report: Report | None, status: Status) -> LastRepair | None:
    own = (
        each for each in reversed(status.repairs) if pod.uid == each.pod_uid or pod.name == each.replacement
    )
    if repair := next(own, None):
        return LastRepair(
            action=repair.action,
            state=repair.state,
            cause=repair.cause,
            time=repair.changed_at,
            message=repair.message,
        )
    if report and (receipt := report.order):
        return LastRepair(action=receipt.action, state=receipt.state, message=receipt.message)
    return None


def _as_kubernetes_sees(pod: facts.Pod, raw: Json) -> tuple[str, str]:
    """Returns a phase and a message from the pod's own status, for when its agent has none."""
    if pod.unschedulable is not None:
        return "Unschedulable", pod.unschedulable
    stuck = (each for each in pod.containers if each.waiting_reason not in ("", "PodInitializing"))
    if container := next(stuck, None):
        return (
            container.waiting_reason,
            f"Container {container.name}: {container.waiting_message or 'waiting'}",
        )
    return raw.get("status", {}).get("phase", "Pending"), ""


def _pod(raw: Json, answer: Report | str | None, status: Status, policy: DriftSpec, now: datetime) -> PodView:
    metadata = raw["metadata"]
    # A pod that is being deleted drains for minutes, and is shown until it is gone.
    [pod] = facts.live_pods([raw | {"metadata": metadata | {"deletionTimestamp": None}}])
    report = answer if isinstance(answer, Report) else None
    phase, message = _as_kubernetes_sees(pod, raw)
    if report and not (message and report.phase == "Starting"):
        phase, message = report.phase, report.message
        if warmth.is_disputed(pod, report) and not metadata.get("deletionTimestamp"):
            message += f" {warmth.STILL_ROUTED}"
    elif isinstance(answer, str) and not message:
        message = answer
    return PodView(
        name=pod.name,
        node=raw.get("spec", {}).get("nodeName"),
        created_at=metadata.get("creationTimestamp"),
        phase="Terminating" if metadata.get("deletionTimestamp") and phase != "Draining" else phase,
        ready=pod.ready,
        restarts=sum(container.restarts for container in pod.containers),
        message=message,
        drift=_drift(pod, report, status, policy, now),
        last_repair=_last_repair(pod, report, status),
        suggestions=advice.suggestions(report) if report else [],
        agent=report,
    )


def _warnings(
    group: Group, answers: Mapping[str, Report | str], status: Status, now: datetime
) -> list[Notice]:
    """Adds what the pods show to the operator's warnings. Injected pods have none, and it may be away."""
    pods = facts.live_pods(group.pods)
    reports = {uid: each for uid, each in answers.items() if isinstance(each, Report)}
    found = list(warmth.bypassed(pods, reports, status.warnings))
    is_starting = group.kind == "Injected" and not all(pod.ready for pod in pods)
    if is_starting and (evicted := evictions.explain(group.ended, pods, now, is_injected=True)):
        found.append(Notice(reason=evicted.reason, message=evicted.message))
    known = {each.reason for each in status.warnings}
    return [*status.warnings, *(each for each in found if each.reason not in known)]


def workload(
    group: Group,
    answers: Mapping[str, Report | str],
    now: datetime,
    context: str | None = None,
    kubeconfig: str | None = None,
) -> Workload:
    """Builds a workload's view. `answers` holds, by pod UID, the agent's report or why there is none.

    `context` and `kubeconfig` are the user's options, which the advised commands repeat.
    """
    target = Target(group.name, group.namespace, context, kubeconfig)
    status, policy = _state(group.resource)
    spec = group.resource.get("spec", {})
    views = [_pod(raw, answers.get(raw["metadata"]["uid"]), status, policy, now) for raw in group.pods]
    if group.resource:
        # The status counts the pods that `group` lacks when the user named only one.
        serving = max(status.ready_replicas, sum(view.ready for view in views))
        for view in views:
            if view.drift and view.drift.status == "True":
                action = remedies.mildest(view.drift.reason, view.last_repair, serving)[0]
                view.drift.command = remedies.repair_command(target, action, view.name)
    served = (name for view in views if view.agent and view.agent.engine for name in view.agent.engine.models)
    return Workload(
        namespace=group.namespace,
        name=group.name,
        kind=group.kind,
        model=spec.get("model") or next(served, None),
        replicas=spec.get("replicas"),
        conditions=status.conditions,
        warnings=_warnings(group, answers, status, now),
        rollback=requests.rollback(status, spec.get("replicas", 1), target),
        requests=requests.held(status, target),
        pods=sorted(views, key=urgency.of_pod),
    )
