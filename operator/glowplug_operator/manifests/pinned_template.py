"""Keeps a Deployment's pod template across upgrades of the operator, so that they restart no pod."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

from glowplug_operator.api import names
from glowplug_operator.api.quantity import amount
from glowplug_operator.api.types import Json, Spec
from glowplug_operator.manifests import pod_fields, storage
from glowplug_operator.manifests.deployment import digest
from glowplug_operator.manifests.sidecar import HEADER_ENV, env_list

_NOT_IN_PODS = {"replicas", "drift", "rollout", "disruption_budget", "paused", "service"}
# An object's annotations may total 256 KiB.
MAX_NOTED_BYTES = 200 << 10
# The API server replaces these whole, so a key that somebody added is an edit.
_ATOMIC = ("selector", "nodeSelector")
# It stores these as text in a form of its own: 1 as "1", and 0.5 as "500m".
_QUANTITIES = ("limits", "requests", "sizeLimit", "overhead")


def spec_hash(spec: Spec) -> str:
    """Hashes the fields that affect the pods.

    Defaults are left out, so that a release can add fields. So never change a field's default.
    """
    fields = spec.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_IN_PODS)
    # The pods learn of it through an annotation of their own.
    fields.get("cache", {}).pop("share", None)
    if not spec.is_group:
        fields.pop("nodes", None)
    fields["resources"] = {side: values for side, values in fields.get("resources", {}).items() if values}
    return digest({name: value for name, value in fields.items() if value not in ({}, [], "")})


def _amounts(value: Any) -> Any:
    return {key: amount(item) for key, item in value.items()} if isinstance(value, dict) else amount(value)


def _has_field(live: Any, key: str, wanted: Any) -> bool:
    if key in _ATOMIC and wanted:
        return bool(live == wanted)
    return contains(_amounts(live), _amounts(wanted)) if key in _QUANTITIES else contains(live, wanted)


def contains(live: Any, wanted: Any) -> bool:
    """Whether `live` is `wanted` with defaults filled in, and with what is empty left out."""
    if live is None:
        return wanted in (None, "", [])
    if wanted is None:
        return not live
    if isinstance(wanted, dict) and isinstance(live, dict):
        return all(_has_field(live.get(key), key, value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(contains, live, wanted))
    return bool(live == wanted)


def _users_part(template: Json, spec: Spec) -> Json:
    """Returns the parts of a template that come from the spec, which every release renders alike."""
    overlay = spec.pod_template
    pod, extra = template["spec"], pod_fields.of_the_pod(spec) | (overlay.get("spec") or {})
    if isinstance(affinity := extra.get("affinity"), dict):
        # A release may add a preference of its own beside the user's.
        pod = pod | {"affinity": {key: (pod.get("affinity") or {}).get(key) for key in affinity}}
    own = {item["name"]: item for item in extra.get("containers") or []}.get(names.ENGINE_CONTAINER, {})
    engine_fields = {"image", "command", "args", "resources", *own} - {"env", "volumeMounts"}
    volumes = {"glowplug-cache", "glowplug-requests", *(item["name"] for item in extra.get("volumes") or [])}
    metadata = template["metadata"]
    annotations = (overlay.get("metadata") or {}).get("annotations") or {}
    engine = pod["containers"][0]
    # A release may add a cache's variable.
    ours = env_list(storage.environment(engine["image"]))
    return {
        "labels": metadata.get("labels"),
        "annotations": {key: metadata["annotations"].get(key) for key in annotations},
        "config": metadata["annotations"].get(names.CONFIG_ANNOTATION),
        "engine": {key: engine.get(key) for key in engine_fields},
        "env": [
            item for item in engine.get("env", []) if "GLOWPLUG_" not in item["name"] and item not in ours
        ],
        "others": pod["containers"][1:] + pod.get("initContainers", [])[1:],
        "volumes": [item for item in pod.get("volumes", []) if item["name"] in volumes],
        "pod": {key: pod.get(key) for key in extra.keys() - {"containers", "initContainers", "volumes"}},
    }


def _is_same_spec(spec: Spec, fresh: Json, live: Json, *, was_applied: bool) -> bool:
    if stored := made_from(live):
        return stored == spec_hash(spec)
    # With no hash annotation, trust the status or compare fields: an autoscaler also moves the generation.
    template = live["spec"]["template"]
    if names.TEMPLATE_ANNOTATION not in template["metadata"].get("annotations", {}):
        return False
    return was_applied or contains(_users_part(template, spec), _users_part(fresh, spec))


def _header_values(template: Json) -> dict[str, str]:
    """Returns the sidecar's variables that hold a literal value of `warmup.headers`."""
    env = (entry for each in template["spec"].get("initContainers", []) for entry in each.get("env", []))
    return {
        each["name"]: each["value"] for each in env if each["name"].startswith(HEADER_ENV) and "value" in each
    }


def _with_header_values(template: Json, values: Mapping[str, str]) -> Json:
    template = copy.deepcopy(template) if values else template
    for container in template["spec"].get("initContainers", []):
        for entry in container.get("env", []):
            if entry["name"] in values:
                entry["value"] = values[entry["name"]]
    return template


def _as_rendered(live: Json) -> Json:
    """Returns the template recorded in the annotation, so that edits are reverted, or else the live one."""
    try:
        stored: Json = json.loads(live["metadata"]["annotations"][names.RENDERED_ANNOTATION])
        if isinstance(stored["metadata"]["annotations"][names.TEMPLATE_ANNOTATION], str) and stored["spec"]:
            return stored
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    template = live["spec"]["template"]
    annotations = dict(template["metadata"].get("annotations", {}))
    annotations.pop(names.RESTARTED_ANNOTATION, None)
    # Kubernetes adds a label to a ReplicaSet's copy of the template.
    labels = {
        key: value for key, value in template["metadata"]["labels"].items() if key != names.REPLICA_SET_LABEL
    }
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": template["spec"]}


def rendered_hash(live: Json) -> str | None:
    """Returns the hash of the template that the operator gave a Deployment, or one of its ReplicaSets."""
    found: str | None = _as_rendered(live)["metadata"]["annotations"].get(names.TEMPLATE_ANNOTATION)
    return found


def made_from(live: Json) -> str | None:
    """Returns the `spec_hash` of the spec that this template was rendered from."""
    found: str | None = live["metadata"].get("annotations", {}).get(names.SPEC_ANNOTATION)
    return found


def _pinned(deployment: Json, template: Json, made_from: str | None, token: str | None) -> Json:
    """Returns the Deployment with that template, and with the annotations that record it."""
    origin = {names.SPEC_ANNOTATION: made_from, names.RENDER_ANNOTATION: token}
    annotations = deployment["metadata"].get("annotations", {}) | {
        key: it for key, it in origin.items() if it
    }
    # A header's value may be a secret, and annotations are copied to ReplicaSets and to monitoring.
    record = _with_header_values(template, dict.fromkeys(_header_values(template), ""))
    if len(text := json.dumps(record, sort_keys=True, separators=(",", ":"))) <= MAX_NOTED_BYTES:
        annotations[names.RENDERED_ANNOTATION] = text
    return deployment | {
        "metadata": deployment["metadata"] | {"annotations": annotations},
        "spec": deployment["spec"] | {"template": template},
    }


def recorded(live: Json) -> list[Json]:
    """Returns the templates that `with_earlier` has recorded, each in the form of a ReplicaSet."""
    try:
        records = json.loads(live["metadata"]["annotations"][names.EARLIER_ANNOTATION])
        found = [{"metadata": {"annotations": dict(each)}} for each in records]
        # The record has no header's value, so those are the present ones.
        values = _header_values(live["spec"]["template"])
        return [it | {"spec": {"template": _with_header_values(_as_rendered(it), values)}} for it in found]
    except (KeyError, TypeError, ValueError, RecursionError):
        return []


def with_earlier(deployment: Json, live: Json | None, releases: Collection[str]) -> Json:
    """Records those of `releases` that `live` has or had, for a child that keeps no history of its own."""
    known = {rendered_hash(each): each for each in ([*recorded(live), live] if live else [])}
    kept = (known[each] for each in sorted(known.keys() & {*releases} - {rendered_hash(deployment)}, key=str))
    notes = (each["metadata"].get("annotations", {}) for each in kept)
    keys = (names.RENDERED_ANNOTATION, names.SPEC_ANNOTATION, names.RENDER_ANNOTATION)
    records = [{key: it[key] for key in keys if key in it} for it in notes if names.RENDERED_ANNOTATION in it]
    annotations, text = deployment["metadata"]["annotations"], json.dumps(records, separators=(",", ":"))
    if not records or len(text) + len(annotations.get(names.RENDERED_ANNOTATION, "")) > MAX_NOTED_BYTES:
        return deployment
    annotations = annotations | {names.EARLIER_ANNOTATION: text}
    return deployment | {"metadata": deployment["metadata"] | {"annotations": annotations}}


def restore(deployment: Json, earlier: Json) -> Json:
    """Returns `deployment` with the template of `earlier`, whatever the spec says.

    It is recorded as made from its own spec, so applying that spec again keeps its pods.
    """
    template = _with_header_values(_as_rendered(earlier), _header_values(earlier["spec"]["template"]))
    token = earlier["metadata"].get("annotations", {}).get(names.RENDER_ANNOTATION)
    return _pinned(deployment, template, made_from(earlier), token)


def keep(
    deployment: Json,
    spec: Spec,
    live: Json | None,
    asked: str | None,
    *,
    was_applied: bool,
    is_partial: bool = False,
) -> Json:
    """Returns `deployment` with the live pod template if the spec is unchanged, recorded in annotations.

    `asked` is the resource's render annotation, whose change forces a new template. `was_applied` is true if
    the resource's status shows that `live` was made from this spec. `is_partial` is true if `spec` lacks
    fields of a newer release, whose hash of it then differs from ours.
    """
    template = deployment["spec"]["template"]
    last_token = live["metadata"].get("annotations", {}).get(names.RENDER_ANNOTATION) if live else None
    token = digest(asked) if asked is not None else last_token
    if (
        live
        and token == last_token
        and ((is_partial and was_applied) or _is_same_spec(spec, template, live, was_applied=was_applied))
    ):
        kept = _as_rendered(live)
        hashes = (each["metadata"]["annotations"].get(names.TEMPLATE_ANNOTATION) for each in (kept, template))
        if len(set(hashes)) > 1:
            template = _with_header_values(kept, _header_values(template))
    return _pinned(deployment, template, spec_hash(spec), token)
