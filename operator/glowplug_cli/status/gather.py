"""Asks the cluster for the workloads, their pods and the agents' reports."""

import asyncio
import contextlib
from datetime import UTC, datetime

from glowplug_agent.api.status import Status as Report
from glowplug_cli.status import urgency, views
from glowplug_cli.status.model import Overview
from glowplug_cli.status.reader import Reader, ReadError
from glowplug_operator.api import names
from glowplug_operator.api.types import Json
from glowplug_operator.kube.credentials import Login, LoginError, log_in

NO_PROXY = (
    "You may not read the agents, so warm-ups and memory are missing. Ask for the right to `get` "
    "`pods/proxy`, or use `kubectl port-forward POD 9480` and read /status."
)
NO_RESOURCES = f"You may not list {names.PLURAL}, so their conditions and drift thresholds are missing."


async def login_of(kubeconfig: str | None, context: str | None) -> Login:
    try:
        return await log_in(kubeconfig, context)
    except LoginError as error:
        raise ReadError(str(error)) from None


async def _resources(reader: Reader, namespace: str | None, notes: list[str]) -> list[Json]:
    try:
        return await reader.items(f"/apis/{names.API_VERSION}", names.PLURAL, namespace)
    except ReadError as error:
        # Injected pods need no CRD.
        if error.code not in (403, 404):
            raise
        notes += [NO_RESOURCES] * (error.code == 403)
        return []


async def _pods(reader: Reader, namespace: str | None) -> list[Json]:
    # A label selector has no OR, so each label needs its own list.
    found = {
        pod["metadata"]["uid"]: pod
        for label in (names.NAME_LABEL, names.WORKLOAD_LABEL)
        for pod in await reader.items("/api/v1", "pods", namespace, labelSelector=label)
    }
    return list(found.values())


async def _report(reader: Reader, pod: Json) -> Report | ReadError | None:
    if not pod.get("status", {}).get("podIP"):
        return None
    try:
        return await reader.agent(*(pod["metadata"][key] for key in ("namespace", "name", "uid")))
    except ReadError as error:
        return error


async def groups_of(
    reader: Reader, namespace: str | None, name: str | None, notes: list[str]
) -> list[views.Group]:
    """Returns the workloads with their pods. What cannot be read is added to `notes`."""
    pods = await _pods(reader, namespace)
    return views.group(await _resources(reader, namespace, notes), pods, name)


async def reports_of(reader: Reader, pods: list[Json], notes: list[str]) -> dict[str, Report | str]:
    """Returns, by pod UID, the agent's report or why there is none."""
    answers = await asyncio.gather(*(_report(reader, pod) for pod in pods))
    if any(isinstance(answer, ReadError) and answer.code == 403 for answer in answers):
        notes.append(NO_PROXY)
    return {
        pod["metadata"]["uid"]: str(answer) if isinstance(answer, ReadError) else answer
        for pod, answer in zip(pods, answers, strict=True)
        if answer
    }


async def overview(
    kubeconfig: str | None, context: str | None, namespace: str | None, everywhere: bool, name: str | None
) -> Overview:
    login = await login_of(kubeconfig, context)
    namespace = None if everywhere else namespace or login.namespace
    notes: list[str] = []
    async with contextlib.aclosing(Reader(login)) as reader:
        groups = await groups_of(reader, namespace, name, notes)
        if name and not groups:
            where = (
                f"namespace {namespace}. Try -n or -A"
                if namespace
                else "any namespace. Leave it out for a list"
            )
            raise ReadError(
                f"No VLLMDeployment, injected workload or pod of theirs is named {name} in {where}."
            )
        reports = await reports_of(reader, [pod for group in groups for pod in group.pods], notes)
    now = datetime.now(UTC).replace(microsecond=0)
    found = (views.workload(group, reports, now, context, kubeconfig) for group in groups)
    workloads = sorted(found, key=urgency.of_workload)
    return Overview(context=login.context, namespace=namespace, time=now, notes=notes, workloads=workloads)
