"""Keeps a spec's secrets out of the API server's complaints, which can quote what they complain of."""

from collections.abc import Iterator

from glowplug_operator.api.types import Json
from glowplug_operator.manifests import leader_worker_set

# A shorter value is a number or a switch, and hiding it would garble the message.
MIN_SECRET_LENGTH = 6


def _possible_secrets(manifest: Json) -> Iterator[str]:
    if manifest.get("kind") == leader_worker_set.KIND:
        manifest = leader_worker_set.as_deployment(manifest)
    pod = manifest["spec"].get("template", {}).get("spec", {})
    for container in pod.get("initContainers", []) + pod.get("containers", []):
        yield from (entry.get("value") or "" for entry in container.get("env") or [])
        for word in (container.get("command") or []) + (container.get("args") or []):
            yield word.partition("=")[2] if word.startswith("-") and " " not in word else word


def without_values(message: str, manifest: Json) -> str:
    kept = manifest["metadata"]["name"]
    for value in sorted(_possible_secrets(manifest), key=len, reverse=True):
        if len(value) >= MIN_SECRET_LENGTH and value != kept:
            message = message.replace(value, "***")
    return message
