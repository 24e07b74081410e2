"""Where each kind of workload keeps its pods."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from glowplug_agent.api.errors import InputError
from glowplug_operator.api.types import Json

KSERVE = "LLMInferenceService"
# KServe merges the file's containers by name into its presets', where this one is vLLM.
KSERVE_ENGINE = "main"
_GROUPS = {
    "Deployment": "apps",
    "StatefulSet": "apps",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io",
    KSERVE: "serving.kserve.io",
}
KINDS = tuple(_GROUPS)
_CONTAINER_MAPPINGS = ["startupProbe.httpGet", "readinessProbe.httpGet", "livenessProbe"]
_CONTAINER_MAPPINGS += ["lifecycle.preStop.sleep", "resources.limits", "resources.requests"]


@dataclass(frozen=True)
class Template:
    """A pod template: pod specs with their labels and annotations. KServe's leader and workers share one."""

    owner: Json
    body: Json
    # The keys of its pod specs in `body`.
    pods: list[str]

    @property
    def has_presets(self) -> bool:
        """Whether KServe merges it with its own preset pod specs."""
        return bool(self.owner["kind"] == KSERVE)

    @property
    def is_group(self) -> bool:
        """Whether a LeaderWorkerSet runs its pods."""
        return self.owner["kind"] == "LeaderWorkerSet" or "worker" in self.pods

    def notes(self, kind: str) -> Json:
        """Returns its `labels` or its `annotations`, as `kind` says."""
        return (self.body if self.has_presets else self.body.get("metadata") or {}).get(kind) or {}

    def note(self, kind: str, values: Json) -> None:
        """Adds to its `labels` or its `annotations`, as `kind` says."""
        holder = self.body if self.has_presets else ensure(self.body, "metadata", {})
        ensure(holder, kind, {}).update(values)

    def containers(self, pod: str) -> list[Json]:
        return (self.body.get(pod) or {}).get("containers") or []


def ensure(holder: Json, key: str, empty: Any) -> Any:
    """Like `setdefault`, but also replaces None, which is what an empty YAML key holds."""
    if holder.get(key) is None:
        holder[key] = empty
    return holder[key]


def is_workload(item: Any) -> bool:
    group = _GROUPS.get(str(item.get("kind"))) if isinstance(item, dict) else None
    return group is not None and group == str(item.get("apiVersion")).partition("/")[0]


def find(document: Any) -> list[Json]:
    """Returns the document if it is a workload, or the workloads in it if it is a `List`."""
    items = document.get("items") if isinstance(document, dict) else document
    if isinstance(items, list):
        return [found for item in items for found in find(item)]
    return [document] if is_workload(document) else []


def controller_of(item: Json) -> str | None:
    """Returns the KIND/NAME of the controller that owns it, and that would undo a change."""
    owners = _items(item["metadata"], "ownerReferences", "metadata.")
    return next((f"{each.get('kind')}/{each['name']}" for each, _ in owners if each.get("controller")), None)


def name_of(item: Json) -> str:
    metadata = item.get("metadata")
    given = metadata if isinstance(metadata, dict) else {}
    return str(given.get("name") or given.get("generateName") or "")


def title(item: Json) -> str:
    return f"{item['kind']}/{name_of(item)}".rstrip("/")


def _checked_get(holder: Any, path: str, where: str, kind: type = dict) -> Any:
    """Returns the value at a dotted path, or an empty one. Raises `InputError` if it has the wrong type."""
    keys = path.split(".")
    for count, key in enumerate(keys, 1):
        wanted = kind if count == len(keys) else dict
        holder = wanted() if holder.get(key) is None else holder[key]
        if not isinstance(holder, wanted):
            shape = "a mapping of fields" if wanted is dict else "a list"
            raise InputError.at(where + ".".join(keys[:count]), f"should be {shape}.")
    return holder


def _items(holder: Json, key: str, where: str, needs: str = "name") -> Iterator[tuple[Json, str]]:
    for index, item in enumerate(_checked_get(holder, key, where, list)):
        if not isinstance(item, dict) or not isinstance(item.get(needs), str | int | float):
            raise InputError.at(f"{where}{key}[{index}]", f"should be a mapping with a `{needs}`.")
        yield item, f"{where}{key}[{index}]."


def _check_pod(pod: Json, where: str) -> None:
    _checked_get(pod, "securityContext", where)
    list(_items(pod, "volumes", where))
    names = [container["name"] for container, _ in _items(pod, "containers", where)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError.at(f"{where}containers", f"two are called {repeated[0]!r}. Rename one.")
    for container, at in (*_items(pod, "initContainers", where), *_items(pod, "containers", where)):
        for key, needs in (("env", "name"), ("volumeMounts", "name"), ("ports", "containerPort")):
            list(_items(container, key, at, needs))
        for key in ("command", "args", "lifecycle.preStop.exec.command"):
            _checked_get(container, key, at, list)
        for key in _CONTAINER_MAPPINGS:
            _checked_get(container, key, at)


def templates(item: Json) -> list[Template]:
    """Returns a workload's pod templates, after checking the types of the fields that `inject` reads."""
    if not name_of(item):
        raise InputError.at("metadata.name", "is missing. Give the workload a name.")
    _checked_get(item, "metadata.annotations", "")
    controller_of(item)
    if item["kind"] == KSERVE:
        paths = ["spec", "spec.prefill"]
    elif item["kind"] == "LeaderWorkerSet":
        paths = [f"spec.leaderWorkerTemplate.{role}Template" for role in ("leader", "worker")]
    else:
        paths = ["spec.template"]
    found = []
    for path in paths:
        body, (parent, _, key) = _checked_get(item, path, ""), path.rpartition(".")
        if (_checked_get(item, parent, "") if parent else item).get(key) is None:
            continue
        pods, metadata = ["spec"], "metadata."
        if item["kind"] == KSERVE:
            # To add `worker` would make the model a multi-node one.
            pods, metadata = ["template"] if body.get("worker") is None else ["template", "worker"], ""
        for kind in ("labels", "annotations"):
            _checked_get(body, metadata + kind, f"{path}.")
        for pod in pods:
            _check_pod(_checked_get(body, pod, f"{path}."), f"{path}.{pod}.")
        found.append(Template(item, body, pods))
    return found
