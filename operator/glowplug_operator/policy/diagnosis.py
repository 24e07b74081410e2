"""Explains why a pod is not Ready."""

import re
from dataclasses import dataclass

from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api import names
from glowplug_operator.policy.facts import Container, Pod
from glowplug_plugin import startup_errors

TOO_SLOW = "TooSlow"

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CREATE_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# The kubelet forgets a container's crashes after it has run for this long.
_STABLE_SECONDS = 600
_CAUSE = re.compile(rf"{startup_errors.PREFIX}({'|'.join(sorted(startup_errors.REASONS))}): (.+)")
_MISSING = re.compile(r'(secret|configmap|persistentvolumeclaim) "([-.a-z0-9]+)" not found')
# Only an extended resource, such as `spec.gpuResource`, has a domain.
_NO_DEVICE = re.compile(r"Insufficient ([\w.-]+/[\w.-]*\w)")
_KINDS = {"secret": "Secret", "configmap": "ConfigMap", "persistentvolumeclaim": "PersistentVolumeClaim"}


@dataclass(frozen=True)
class Obstacle:
    """Why a resource is not Ready: the reason and the message of its condition."""

    reason: str
    message: str
    # True if it takes somebody's action. `patience` first waits for one that may pass.
    stalled: bool = False


def names_missing_object(message: str) -> bool:
    return _MISSING.search(message) is not None


def cannot_pull(pod: Pod) -> bool:
    return any(
        container.waiting_reason in _PULL_FAILURES for each in pod.pods for container in each.containers
    )


def refused(refusal: str) -> Obstacle:
    return Obstacle("PodRefused", f"A pod cannot be created: {refusal}", stalled=True)


def _with_remedy(message: str) -> str:
    """Adds a remedy, if one is known, to a message from the scheduler or the kubelet."""
    message = f"{message.strip().rstrip('.')}."
    if missing := _MISSING.search(message):
        what = f"{_KINDS[missing[1]]} {missing[2]}"
        return f"{message} Create the {what} in this namespace, or correct its name."
    lacking = _NO_DEVICE.findall(message)
    if names.GPU_RESOURCE in lacking:
        return f"{message} Free or add GPUs, lower spec.gpus, or check that NVIDIA's device plugin runs."
    if lacking:
        return (
            f"{message} Free or add {lacking[0]}, ask for less of it in spec.gpus or spec.resources, or "
            "check its name and that its device plugin runs."
        )
    return message


def _keeps_exiting(container: Container) -> bool:
    if container.waiting_reason == "CrashLoopBackOff":
        return container.restarts > 0
    ended = container.last_exit
    return container.restarts > 1 and ended is not None and ended.ran_seconds < _STABLE_SECONDS


def _container_failure(
    pod: Pod, container: Container, report: Report | None, at_first_exit: bool
) -> Obstacle | None:
    where = f"Container {container.name} of pod {pod.name}"
    if container.waiting_reason in _PULL_FAILURES:
        # The kubelet alternates between two messages, and each change would be a write.
        field = {names.ENGINE_CONTAINER: "spec.image", names.AGENT_CONTAINER: "the chart's image values"}
        remedy = f"Check {field.get(container.name, 'its name')}, and spec.imagePullSecrets."
        return Obstacle("ImagePullFailed", f"{where} cannot pull its image. {remedy}", stalled=True)
    if container.waiting_reason in _CREATE_FAILURES:
        why = _with_remedy(container.waiting_message)
        return Obstacle("ContainerNotCreated", f"{where} cannot start: {why}", stalled=True)

    ended = container.last_exit
    if container.name == names.ENGINE_CONTAINER:
        recovered = container.running and report is not None and report.phase is not Phase.STARTING
    elif container.name == names.AGENT_CONTAINER:
        recovered = report is not None
    else:
        recovered = ended is not None and ended.code == 0 and not container.waiting_reason
    is_repeated = _keeps_exiting(container)
    if (
        ended is None
        or recovered
        or not (is_repeated or (at_first_exit and container.name == names.ENGINE_CONTAINER))
    ):
        return None
    if ended.reason == "OOMKilled":
        what = "keeps running out of memory" if is_repeated else "ran out of memory"
        fields = "spec.resources or " if container.name == names.ENGINE_CONTAINER else ""
        message = f"{where} {what}. Raise its memory limit in {fields}spec.podTemplate."
        return Obstacle("OutOfMemory", message, stalled=True)
    if cause := _CAUSE.match(ended.log):
        return Obstacle(cause[1], f"Pod {pod.name}: {cause[2]}", stalled=True)
    # Its log is not copied here: it may hold a key, and more people can read a status than a log.
    # A group's pods are made again under the same names, and the last log goes with the old pod.
    logs = f"kubectl logs {pod.name} -c {container.name} {'--follow' if pod.is_gone else '--previous'}"
    what = "keeps exiting, with code" if is_repeated else "exited with code"
    return Obstacle("Crashing", f"{where} {what} {ended.code}. See `{logs}`.", stalled=True)


def _group_failure(leader: Pod, report: Report | None, at_first_exit: bool) -> Obstacle | None:
    """Returns what is wrong with a worker, or with the last group while this one has not got further."""
    has_started = report is not None and report.phase is not Phase.STARTING
    crashed = [leader.last_crash] if leader.last_crash and not has_started else []
    found = (
        _container_failure(pod, container, None, at_first_exit)
        for pod in (*crashed, *leader.members)
        for container in pod.containers
    )
    return next(filter(None, found), None)


def diagnose(pod: Pod, report: Report | None, *, at_first_exit: bool = False) -> Obstacle:
    """A container's exit is a failure once it is repeated. With `at_first_exit`, vLLM's is one at once."""
    if waiting := [member for member in pod.members if member.unschedulable is not None]:
        return diagnose(waiting[0], None)
    if pod.gated:
        remedy = "See the queue that is to admit it, such as Kueue's."
        message = f"Pod {pod.name} is held by a scheduling gate. {remedy}"
        return Obstacle("SchedulingGated", message, stalled=True)
    if pod.unschedulable is not None:
        why = _with_remedy(pod.unschedulable.partition(" preemption:")[0])
        return Obstacle("Unschedulable", f"Pod {pod.name} fits no node: {why}", stalled=True)
    # Other failures to mount, such as a slow disk's, mostly pass.
    if names_missing_object(pod.mount_failure):
        return Obstacle("VolumeMissing", f"Pod {pod.name}: {_with_remedy(pod.mount_failure)}", stalled=True)
    # This comes before a crash, since a warm-up that killed the engine knows why.
    if report is not None and report.phase is Phase.FAILED and not report.ready:
        reason = TOO_SLOW if report.speed and report.speed.too_slow else "WarmupFailed"
        return Obstacle(reason, f"Pod {pod.name}: {report.message}", stalled=True)
    if failure := _group_failure(pod, report, at_first_exit):
        return failure
    for container in pod.containers:
        if failure := _container_failure(pod, container, report, at_first_exit):
            return failure
    for each in pod.pods:
        if not each.container(names.ENGINE_CONTAINER).running:
            hint = each.mount_failure or f"If this lasts, see `kubectl describe pod {each.name}`."
            what = "is waiting for its images, volumes or containers"
            return Obstacle("Pending", f"Pod {each.name} {what}. {hint}")
    if len(pod.pods) < pod.nodes:
        return Obstacle(
            "Pending", f"The group of pod {pod.name} has {len(pod.pods)} of its {pod.nodes} pods."
        )
    if report is None:
        return Obstacle("Starting", f"Pod {pod.name} is starting. Its agent has not answered.")
    if report.ready:
        return Obstacle(
            "Warming", f"Pod {pod.name} has ended its warm-up, and waits for its readiness probes."
        )
    return Obstacle(report.phase.value, f"Pod {pod.name}: {report.message}")
