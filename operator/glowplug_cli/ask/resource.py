"""Reads and annotates the one VLLMDeployment that a command names."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from glowplug_cli.api_server import ReadError
from glowplug_cli.status import gather
from glowplug_cli.status.reader import Reader
from glowplug_cli.status.target import Target as Target
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Status
from glowplug_operator.kube.credentials import Login

# The most names that a message lists.
MAX_LISTED = 8


class AskError(Exception):
    """A request was not made, or did not succeed. The message has the reason and the remedy."""


def listed(found: list[str]) -> str:
    more = f" and {len(found) - MAX_LISTED} more" if len(found) > MAX_LISTED else ""
    return ", ".join(found[:MAX_LISTED]) + more


@dataclass(frozen=True)
class Snapshot:
    """The resource at one moment."""

    raw: Json
    status: Status

    @property
    def replicas(self) -> int:
        return int(self.raw.get("spec", {}).get("replicas", 1))

    @property
    def is_group(self) -> bool:
        """Whether each replica is a group of pods."""
        return int(self.raw.get("spec", {}).get("nodes", 1)) > 1

    def annotation(self, key: str) -> str | None:
        return (self.raw["metadata"].get("annotations") or {}).get(key)


class Resource:
    def __init__(self, target: Target, login: Login) -> None:
        self.target, self.reader, self._host = target, Reader(login), login.host

    async def _call(self, verb: str, patch: Json | None = None) -> Snapshot:
        namespace = self.target.namespace
        path = f"/apis/{names.API_VERSION}/namespaces/{namespace}/{names.PLURAL}/{self.target.name}"
        remedy = f"Ask for the right to `{verb}` {names.PLURAL} in {namespace}, which the role `edit` has"
        raw = await self.reader.call(verb.upper(), path, {}, patch, expected="metadata", if_forbidden=remedy)
        return Snapshot(raw, Status.model_validate(raw.get("status") or {}))

    async def read(self) -> Snapshot:
        try:
            return await self._call("get")
        except ReadError as error:
            if error.code != 401:
                raise
            # A credential plugin's token may expire before a repair ends.
            login = await gather.login_of(self.target.kubeconfig, self.target.context)
            # After `kubectl config use-context`, it is another cluster's.
            if login.host != self._host:
                raise
        await self.reader.aclose()
        self.reader = Reader(login)
        return await self._call("get")

    async def annotate(self, key: str, value: str) -> Snapshot:
        return await self._call("patch", {"metadata": {"annotations": {key: value}}})

    async def find(self, verb: str) -> Snapshot:
        """Reads the resource for the first time. If there is none, it says what the name may stand for."""
        try:
            return await self._call("get")
        except ReadError as error:
            if error.code != 404:
                raise
        raise AskError(await self._why_missing(verb))

    async def _why_missing(self, verb: str) -> str:
        target, groups = self.target, []
        with contextlib.suppress(ReadError):
            groups = await gather.groups_of(self.reader, target.namespace, None, [])
        for group in groups:
            is_its_pod = any(pod["metadata"]["name"] == target.name for pod in group.pods)
            if group.kind == "Injected" and (is_its_pod or group.name == target.name):
                remedy = (
                    f"Delete the pod with {target.kubectl('delete pod POD')}, or let the operator Rewarm "
                    "such pods with `glowplug inject --drift-action Rewarm`"
                    if verb == "repair"
                    else f"For a Deployment, run {target.kubectl(f'rollout undo deployment/{group.name}')}"
                )
                return f"{group.name} is an injected workload, and has no VLLMDeployment to ask. {remedy}."
            if is_its_pod and group.resource:
                owner = Target(group.name, target.namespace, target.context, target.kubeconfig)
                options = ["--pod", target.name] if verb == "repair" else []
                return f"{target.name} is a pod of {group.name}. Run {owner.command(verb, *options)}."
        others = [group.name for group in groups if group.resource]
        remedy = f"It has {listed(others)}" if others else "Try -n, or `glowplug status -A` for a list"
        return f"Namespace {target.namespace} has no VLLMDeployment named {target.name}. {remedy}."


@contextlib.asynccontextmanager
async def connected(
    name: str, namespace: str | None, context: str | None, kubeconfig: str | None
) -> AsyncIterator[Resource]:
    login = await gather.login_of(kubeconfig, context)
    target = Target(name, namespace or login.namespace, context, kubeconfig)
    resource = Resource(target, login)
    try:
        yield resource
    finally:
        await resource.reader.aclose()
