"""Adds the agent to one pod template's data, and removes it again."""

import json
from typing import Any

from glowplug_agent.api import names as agent_names
from glowplug_agent.api.errors import InputError
from glowplug_cli.inject import cautions, engines, probes, serving_runtime, undo
from glowplug_cli.inject.options import Options
from glowplug_cli.inject.workloads import KSERVE_ENGINE, Template, controller_of, ensure, name_of
from glowplug_cli.yamledit.parser import unshared
from glowplug_operator.api import names, owners
from glowplug_operator.api.owners import label_value
from glowplug_operator.api.types import Json
from glowplug_operator.manifests import eviction, resources, sidecar, vllm_flags
from glowplug_operator.manifests.pod import DEFAULT_PORT
from glowplug_operator.manifests.sidecar import KEEP_RUNNING as KEEP_RUNNING

_LWS_VARIABLES = (agent_names.LWS_LEADER_ENV, agent_names.LWS_SIZE_ENV, agent_names.LWS_INDEX_ENV)


def _annotation(text: str) -> str:
    """Escapes `{{` in JSON, since KServe runs its whole spec through Go's templates."""
    return text.replace("{{", "{\\u007b")


def _containers(pod: Json) -> list[Json]:
    return [*(pod.get("initContainers") or []), *pod["containers"]]


def _check_conflicts(template: Template, pod: Json, engine: Json, volumes: list[Json]) -> None:
    containers = _containers(pod)
    ours = {names.AGENT_CONTAINER} | {volume["name"] for volume in volumes}
    for item in containers + (pod.get("volumes") or []):
        if item["name"] in ours:
            raise InputError(
                f"the pod has a container or volume {item['name']!r} that is not in inject's record. "
                "Rename it, or start again from the original file."
            )
    ports = [port["containerPort"] for container in containers for port in container.get("ports") or []]
    if agent_names.PORT in (*ports, engines.port(engine)):
        raise InputError(f"port {agent_names.PORT} is the agent's. Choose another for your container.")
    if not isinstance(template.notes("annotations").get(eviction.ANNOTATION) or "", str):
        raise InputError(
            f"the annotation {eviction.ANNOTATION} should be text. List the volumes with commas."
        )
    if any(mount.get("mountPath") == sidecar.SHARED for mount in engine.get("volumeMounts") or []):
        raise InputError(
            f"the container {engine['name']!r} mounts {sidecar.SHARED}, which is ours. Move that."
        )
    variables = [entry["name"] for entry in engine.get("env") or []]
    for name in ("PYTHONPATH", "VLLM_PLUGINS"):
        if variables.count(name) > 1:
            raise InputError(f"the container {engine['name']!r} sets {name} twice. Remove one.")
    if agent_names.DIR_ENV in variables:
        raise InputError(
            f"the container {engine['name']!r} sets {agent_names.DIR_ENV}, which is ours. Remove it."
        )


def _check_startup_order(template: Template, engine: Json) -> None:
    """Refuses workers that wait for their leader to be Ready, which it cannot be until they run."""
    kind, spec = template.owner["kind"], template.owner["spec"]
    observe = f"or use {template.switches.observe_only}"
    waits = "the workers would wait for a leader that is Ready only when they run"
    if (
        spec.get("startupPolicy") == "LeaderReady"
        and (spec.get("leaderWorkerTemplate") or {}).get("size", 1) != 1
    ):
        raise InputError.at("spec.startupPolicy", f"{waits}. Make it LeaderCreated, {observe}.")
    if engines.joins_ray(engine) and not template.is_group:
        raise InputError(
            "outside a LeaderWorkerSet, the agent cannot tell a Ray worker from a server that is still "
            f"starting. Give the workers a template of their own, {observe}."
        )
    one_by_one = kind == "StatefulSet" and spec.get("podManagementPolicy") != "Parallel"
    if one_by_one and spec.get("replicas", 1) != 1 and engines.spans_nodes(engine):
        raise InputError.at("spec.podManagementPolicy", f"{waits}. Make it Parallel, {observe}.")


def _engine_url(template: Template, engine: Json) -> str:
    """Guesses the engine's URL, which the agent uses only if the plugin does not load."""
    ports = [port["containerPort"] for port in engine.get("ports") or []]
    # With separate prefill pods, KServe puts a proxy on the usual port of the decode pods.
    behind_proxy = template.has_presets and template.body.get("prefill") is not None
    usual = DEFAULT_PORT + behind_proxy
    words = engines.server_words(engine)
    port = vllm_flags.port(words, {}) or (ports[0] if ports and usual not in ports else usual)
    return f"{sidecar.scheme(words)}://127.0.0.1:{port}"


def _group_env(engine: Json, *, joins: bool) -> list[Json]:
    # LeaderWorkerSet's webhook puts these first in each container, but it may have been called before ours.
    given = [entry for entry in unshared(engine["env"]) if entry["name"] in _LWS_VARIABLES]
    return given + sidecar.env_list({agent_names.GROUP_ENV: agent_names.LWS_GROUP} if joins else {})


def _wire(
    template: Template, pod: Json, engine: Json, options: Options, *, has_probes: bool, joins: bool
) -> list[str]:
    config, warnings, image = options.config, [], options.agent_image or names.DEFAULT_IMAGE
    if options.agent_image is None:
        warnings.append(f"no registry has the default image, {image}. Give yours with --agent-image.")
    agent, volumes = sidecar.container(image, config.warmup), sidecar.volumes(config.warmup)
    _check_conflicts(template, pod, engine, volumes)
    resources.fit_agent(pod, agent, options.agent_defaults)
    options.agent_defaults.add_pull_secrets(pod)
    if template.is_group or not has_probes:
        agent["command"] = ["sh", "-c", KEEP_RUNNING, "glowplug"]
    ensure(engine, "env", [])
    # A literal API key is not copied. The plugin, if it loads, passes it to the agent.
    key = [entry for entry in unshared(sidecar.api_key(engine)) if entry["name"] == agent_names.API_KEY_ENV]
    key = [entry for entry in key if entry.get("valueFrom")][-1:]
    sidecar.connect(pod, agent, engine, _engine_url(template, engine), key)
    if template.is_group:
        sidecar.add_defaults(agent, _group_env(engine, joins=joins))
    ensure(engine, "volumeMounts", []).append(sidecar.shared_mount())
    if not template.is_runtime:
        ensure(pod, "initContainers", []).append(agent)
    ensure(pod, "volumes", []).extend(volumes)
    if template.is_runtime:
        serving_runtime.add_agent(template, pod, engine, agent)
    local = [volume["name"] for volume in volumes if "emptyDir" in volume]
    template.note("annotations", eviction.safe_to_evict(template.notes("annotations"), local))
    if has_probes:
        _check_startup_order(template, engine)
        others = [each for each in _containers(pod) if each is not engine]
        warnings += probes.add_probes(engine, agent, config, has_presets=template.has_presets, others=others)
    # A worker's hook keeps its ranks running until the leader has drained.
    if has_probes or joins:
        if template.is_runtime:
            warnings += serving_runtime.add_drain(engine, agent, config)
        # KServe's presets drain by themselves, with a hook that ours would silently replace.
        elif not template.has_presets:
            warnings += probes.add_drain(pod, engine, config)
    return warnings


def is_gated(engine: Json, options: Options) -> bool:
    """Whether the container is warmed before it is Ready. Otherwise it is a worker, or only measured."""
    return not (options.observe_only or engines.has_no_server(engine) or engines.obstacle(engine))


def _workload_name(template: Template) -> str:
    owner = template.owner
    if not controller_of(owner):
        return label_value(name_of(owner))
    # A new worker may still lack the label by which `owners` tells its LeaderWorkerSet from its StatefulSet.
    group = template.notes("labels").get(owners.GROUP_LABEL)
    return label_value(str(group)) if group else owners.name(owner["metadata"])


def add(template: Template, chosen: dict[str, str], options: Options, *, joins: bool = False) -> list[str]:
    """Adds the agent and an undo record. `chosen` maps each pod to its vLLM container. Returns warnings.

    With `joins`, the agent works with those of the other pods in its LeaderWorkerSet's group.
    """
    warnings: list[str] = []
    before, has_probes, found = unshared(template.body), [], []
    for key, name in chosen.items():
        pod = ensure(template.body, key, {})
        containers = ensure(pod, "containers", [])
        is_preset = template.has_presets and name == KSERVE_ENGINE
        if is_preset and all(each["name"] != name for each in containers):
            containers.append({"name": name})
        found.append(next(each for each in containers if each["name"] == name))
        has_probes.append(is_gated(found[-1], options))
        warnings += cautions.about(
            template,
            pod,
            found[-1],
            has_probes=has_probes[-1],
            observe_only=options.observe_only,
            joins=joins,
        )
        warnings += _wire(template, pod, found[-1], options, has_probes=has_probes[-1], joins=joins)

    observe_only = not (joins or any(has_probes))
    config = sidecar.config(options.config.warmup, options.config.lifecycle, observe_only=observe_only)
    annotations = {names.CONFIG_ANNOTATION: _annotation(config)}
    if options.rewarm and any(has_probes):
        annotations[names.DRIFT_ACTION_ANNOTATION] = "Rewarm"
    if not (options.share_caches and options.config.cache.share):
        annotations[names.SHARE_ANNOTATION] = "false"
    template.note("labels", {names.WORKLOAD_LABEL: _workload_name(template)})
    template.note("annotations", annotations | {names.RECORD_ANNOTATION: ""})
    record = {"containers": chosen, "undo": undo.record(before, template.body)}
    text = json.dumps(record, sort_keys=True, separators=(",", ":"))
    template.note("annotations", {names.RECORD_ANNOTATION: _annotation(text)})
    return warnings


def _record(template: Template) -> tuple[dict[str, str], Any]:
    text = template.notes("annotations").get(names.RECORD_ANNOTATION, '{"containers": {}, "undo": {}}')
    try:
        record = json.loads(text)
        return dict(record["containers"]), undo.read(record["undo"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"the annotation {names.RECORD_ANNOTATION} is damaged. Start again from the original file."
        ) from None


def chosen_before(template: Template) -> dict[str, str]:
    """Returns the vLLM container that an earlier run chose for each pod."""
    return _record(template)[0]


def remove(template: Template) -> None:
    chosen, steps = _record(template)
    for pod in template.pods:
        if pod in chosen and all(each["name"] != chosen[pod] for each in template.containers(pod)):
            raise InputError(
                f"the container {chosen[pod]!r} was renamed after inject. Give it that name again."
            )
    undo.take_back(template.body, steps)


def agent_image(template: Template) -> str | None:
    """Returns the sidecar's image from an earlier run, if there was one."""
    key = "containers" if template.is_runtime else "initContainers"
    found = (each for pod in template.pods for each in (template.body.get(pod) or {}).get(key) or [])
    return next((each.get("image") for each in found if each["name"] == names.AGENT_CONTAINER), None)
