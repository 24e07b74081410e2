"""The pod: the user's vLLM image with its own entry point, and the agent beside it."""

from glowplug_agent.api import names as agent
from glowplug_agent.api.errors import InputError
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Resource, Spec
from glowplug_operator.manifests import (
    command,
    eviction,
    gating,
    node_flags,
    pod_fields,
    resources,
    sidecar,
    spread,
    storage,
    vllm_flags,
)
from glowplug_operator.manifests.agent_defaults import NO_DEFAULTS, AgentDefaults
from glowplug_operator.manifests.merge import merge_template, users_parts

DEFAULT_PORT = 8000


def start_budget_seconds(spec: Spec) -> int:
    return sidecar.ENGINE_START_SECONDS + spec.warmup.timeout_seconds


def _engine(spec: Spec, own: Json) -> Json:
    return {
        "name": names.ENGINE_CONTAINER,
        "image": spec.image,
        "args": command.args(spec, own),
        "env": [entry.model_dump(exclude_none=True) for entry in spec.env],
        **sidecar.engine_probes(start_budget_seconds(spec)),
        **sidecar.engine_hooks(spec.lifecycle),
        "volumeMounts": [sidecar.shared_mount(), *storage.mounts()],
    }


def _generated(resource: Resource, agent_image: str, own_pod: Json, own_engine: Json) -> Json:
    spec = resource.spec
    pod: Json = {
        # With links, a Service called vllm sets VLLM_PORT=tcp://..., which kills vLLM.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": sidecar.grace_seconds(spec.lifecycle),
        "initContainers": [sidecar.container(agent_image, spec.warmup)],
        "containers": [_engine(spec, own_engine)],
        "volumes": [*sidecar.volumes(spec.warmup), *storage.volumes(spec)],
        **spread.preference(resource.metadata.name, own_pod),
    }
    annotations = {
        "kubectl.kubernetes.io/default-container": names.ENGINE_CONTAINER,
        names.CONFIG_ANNOTATION: sidecar.config(spec.warmup, spec.lifecycle),
    }
    return {
        "metadata": {"labels": names.labels(resource.metadata.name), "annotations": annotations},
        "spec": pod,
    }


def _named_port(containers: list[Json]) -> int | None:
    ports = (port for container in containers for port in container.get("ports") or [])
    return next((port["containerPort"] for port in ports if port.get("name") == names.ENGINE_PORT_NAME), None)


def _expose(pod: Json, engine: Json, words: list[str]) -> int:
    """Makes sure that some container has the port that the Service targets. Returns vLLM's own port."""
    flagged = vllm_flags.container_port(words, engine)
    number = flagged or _named_port([engine]) or DEFAULT_PORT
    if agent.PORT in (number, *vllm_flags.other_ports(words, number)):
        raise InputError.at("spec.args", f"port {agent.PORT} is the agent's. Choose another --port.")
    if _named_port(pod["containers"] + pod["initContainers"]) is None:
        if flagged is None and vllm_flags.has(words, "--port"):
            raise InputError.at(
                "spec.args",
                "the Service cannot tell which port --port is. Give a number from 1 to 65535, or "
                f"declare a container port named {names.ENGINE_PORT_NAME} in spec.podTemplate.",
            )
        ports = engine.setdefault("ports", [])
        if not (declared := [port for port in ports if port["containerPort"] == number]):
            ports.insert(0, {"name": names.ENGINE_PORT_NAME, "containerPort": number})
        elif declared[0].setdefault("name", names.ENGINE_PORT_NAME) != names.ENGINE_PORT_NAME:
            raise InputError.at(
                "spec.podTemplate", f"the Service needs port {number} to be called {names.ENGINE_PORT_NAME}."
            )
    return number


def _merged(resource: Resource, agent_image: str, agent_defaults: AgentDefaults) -> Json:
    """Merges the everyday fields and then `podTemplate` over the generated template, and fits the agent."""
    overlay = resource.spec.pod_template
    own_pod, own_engine, own_agent = users_parts(overlay)
    generated = _generated(resource, agent_image, own_pod, own_engine)
    generated = merge_template(generated, pod_fields.overlay(resource.spec))
    # The agent's defaults follow the other containers, and the user's own values then win over them.
    draft, [ours] = merge_template(generated, overlay)["spec"], generated["spec"]["initContainers"]
    others = draft | {"initContainers": draft["initContainers"][1:]}
    is_guaranteed = resources.fit_agent(others, ours, agent_defaults)
    template = merge_template(generated, overlay)
    pod, annotations = template["spec"], template["metadata"]["annotations"]
    merged = pod["initContainers"][0]
    resources.defer_to(
        own_agent.get("resources") or {}, merged.get("resources", {}), is_guaranteed=is_guaranteed
    )
    # An empty list asks for the service account's pull secrets, which only a pod with none of its own gets.
    if own_pod.get("imagePullSecrets", True):
        agent_defaults.add_pull_secrets(pod)

    # `kubectl apply` and Helm drop a null, so `{}` removes the profile too. OpenShift's anyuid takes none.
    if (own_agent.get("securityContext") or {}).get("seccompProfile") == {}:
        del merged["securityContext"]["seccompProfile"]
    own_volumes = {volume["name"] for volume in generated["spec"]["volumes"]}
    scratch = [each["name"] for each in pod["volumes"] if each["name"] in own_volumes and "emptyDir" in each]
    annotations |= eviction.safe_to_evict(annotations, scratch)
    return template


def pod_template(resource: Resource, agent_image: str, agent_defaults: AgentDefaults = NO_DEFAULTS) -> Json:
    template = _merged(resource, agent_image, agent_defaults)
    pod = template["spec"]
    # Merging keeps the generated containers first.
    engine, agent_container = pod["containers"][0], pod["initContainers"][0]
    sidecar.add_defaults(engine, sidecar.env_list(storage.environment(engine["image"])))

    words = command.items(engine)
    scheme = sidecar.scheme(words)
    if scheme == "https":
        template["metadata"]["annotations"].setdefault(names.SCHEME_ANNOTATION, scheme)
    port = _expose(pod, engine, words)
    sidecar.connect(pod, agent_container, engine, f"{scheme}://127.0.0.1:{port}", sidecar.api_key(engine))
    if resource.spec.is_group:
        node_flags.make_leader(template, resource.spec)
    gating.settle(template, resource.spec, port)
    return template
