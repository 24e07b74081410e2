"""Combines what was read of a workload and its pods into the model that is shown. No I/O, and no clock."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from pydantic import ValidationError

from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_cli.status import advice, figures, remedies, requests, urgency
from glowplug_cli.status.model import WORKER_PHASE, Drift, LastRepair, PodView, Workload, own_ranks
from glowplug_cli.status.target import Target
from glowplug_operator.api import names, owners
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


def _replica_of(pod: Json) -> str:
    return owners.leader_of(pod["metadata"]) or str(pod["metadata"]["name"])


def _with_its_group(pods: Sequence[Json], name: str | None) -> list[Json]:
    replica = next((_replica_of(pod) for pod in pods if pod["metadata"]["name"] == name), name)
    return [pod for pod in pods if _replica_of(pod) == replica]


def group(resources: Sequence[Json], raw_pods: Sequence[Json], name: str | None) -> list[Group]:
    """Groups the pods by workload. `name` picks a workload, or one pod with the rest of its replica."""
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
    narrowed = (replace(each, pods=_with_its_group(each.pods, name)) for each in found)
    return [each for each in narrowed if each.pods]


def _state(resource: Json) -> tuple[Status, DriftSpec]:
    """Reads a resource's status and drift policy, with defaults for what this release cannot parse."""
    status, policy = Status(), DriftSpec()
    with contextlib.suppress(ValidationError):
        status = Status.model_validate(resource.get("status") or {})
    with contextlib.suppress(ValidationError):
        policy = DriftSpec(max_growth=resource.get("spec", {}).get("drift", {}).get("maxGrowth"))
    return status, policy


def _leader(raw: Json, group: Group, answer: Report | str | None) -> str:
    """Returns a worker's leader pod. Injected workers whose leader has no agent stand for themselves."""
    leader = owners.leader_of(raw["metadata"])
    is_led = group.kind == "VLLMDeployment" or (isinstance(answer, Report) and answer.leader)
    return (
        leader if leader and (is_led or any(pod["metadata"]["name"] == leader for pod in group.pods)) else ""
    )


def _judged(name: str, leader: str, reports: Mapping[str, Report]) -> Report | None:
    """Returns the report that decides a pod's drift, with only that pod's ranks. `reports` are by name.

    For a worker that is its leader's, which alone knows whether the group is warm or in a Rewarm.
    """
    own, whole = reports.get(name), reports.get(leader)
    if whole and (relayed := [each for each in whole.workers if f"{leader}-{each.node}" == name]):
        return whole.model_copy(update={"workers": [each.model_copy(update={"node": 0}) for each in relayed]})
    return None if own is None or own.leader else own.model_copy(update={"workers": own_ranks(own)})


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
        each
        for each in reversed(status.repairs)
        if pod.uid == each.pod_uid
        or pod.name == each.replacement
        # A Restart makes a group's pods again, with the same names.
        or (pod.name, "Running") == (each.pod, each.state)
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


def _pod(
    raw: Json,
    leader: str,
    answer: Report | str | None,
    reports: Mapping[str, Report],
    status: Status,
    policy: DriftSpec,
    now: datetime,
) -> PodView:
    metadata = raw["metadata"]
    # A pod that is being deleted drains for minutes, and is shown until it is gone.
    [pod] = facts.live_pods([raw | {"metadata": metadata | {"deletionTimestamp": None}}])
    report = answer if isinstance(answer, Report) else None
    phase, message = _as_kubernetes_sees(pod, raw)
    if report and not (message and report.phase == "Starting"):
        phase, message = report.phase, report.message
        if report.leader and phase is Phase.OBSERVING:
            phase = WORKER_PHASE
        is_routed = not metadata.get("deletionTimestamp") and (not leader or report.engine)
        if is_routed and warmth.is_disputed(pod, report):
            message += f" {warmth.STILL_ROUTED}"
    elif isinstance(answer, str) and not message:
        message = answer
    # With no resource, the verdict advises no repair of the worker itself.
    subject = replace(pod, resource=None) if leader else pod
    return PodView(
        name=pod.name,
        leader=leader or None,
        node=raw.get("spec", {}).get("nodeName"),
        created_at=metadata.get("creationTimestamp"),
        phase="Terminating" if metadata.get("deletionTimestamp") and phase != "Draining" else phase,
        ready=pod.ready,
        restarts=sum(container.restarts for container in pod.containers),
        message=message,
        drift=_drift(subject, _judged(pod.name, leader, reports), status, policy, now),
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


def _advise_repairs(views: Sequence[PodView], status: Status, target: Target, *, is_group: bool) -> None:
    # The status counts the pods that `views` lacks when the user named only one.
    serving = max(status.ready_replicas, figures.serving_replicas(views))
    repairs = {view.name: view.last_repair for view in views}
    for view in views:
        last = repairs.get(view.replica)
        is_in_hand = view.leader and last and last.state == "Running"
        if view.drift and view.drift.status == "True" and not is_in_hand:
            action = remedies.mildest(view.drift.reason, last, serving, is_group=is_group)[0]
            view.drift.command = remedies.repair_command(target, action, view.replica)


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
    answered = [(raw, answers.get(raw["metadata"]["uid"])) for raw in group.pods]
    reports = {raw["metadata"]["name"]: answer for raw, answer in answered if isinstance(answer, Report)}
    views = [
        _pod(raw, _leader(raw, group, answer), answer, reports, status, policy, now)
        for raw, answer in answered
    ]
    if group.resource:
        _advise_repairs(views, status, target, is_group=spec.get("nodes", 1) > 1)
    served = (name for view in views if view.agent and view.agent.engine for name in view.agent.engine.models)
    return Workload(
        namespace=group.namespace,
        name=group.name,
        kind=group.kind,
        model=spec.get("model") or next(served, None),
        replicas=spec.get("replicas"),
        nodes=spec.get("nodes"),
        conditions=status.conditions,
        warnings=_warnings(group, answers, status, now),
        rollback=requests.rollback(status, spec.get("replicas", 1), target),
        requests=requests.held(status, target),
        pods=urgency.in_order(views),
    )
