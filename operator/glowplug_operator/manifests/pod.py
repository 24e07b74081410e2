"""The pod: the user's vLLM image with its own entry point, and the agent beside it."""

from glowplug_agent.api import names as agent
from glowplug_agent.api.errors import InputError
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Resource, Spec
from glowplug_operator.manifests import sidecar, storage, vllm_flags
from glowplug_operator.manifests.merge import merge_template

DEFAULT_PORT = 8000


def start_budget_seconds(spec: Spec) -> int:
    return sidecar.ENGINE_START_SECONDS + spec.warmup.timeout_seconds


def _args(spec: Spec) -> list[str]:
    own = [str(item) for item in spec.args]
    split = spec.gpus > 1 and not vllm_flags.chooses_parallelism(own)
    return [spec.model, *([f"--tensor-parallel-size={spec.gpus}"] if split else []), *own]


def _engine(spec: Spec) -> Json:
    return {
        "name": names.ENGINE_CONTAINER,
        "image": spec.image,
        "args": _args(spec),
        "env": [entry.model_dump(exclude_none=True) for entry in spec.env],
        **({"resources": {"limits": {names.GPU_RESOURCE: spec.gpus}}} if spec.gpus else {}),
        **sidecar.engine_probes(start_budget_seconds(spec)),
        **sidecar.engine_hooks(spec.lifecycle),
        "volumeMounts": [sidecar.shared_mount(), *storage.mounts()],
    }


def _generated(resource: Resource, agent_image: str) -> Json:
    spec = resource.spec
    pod: Json = {
        # With links, a Service called vllm sets VLLM_PORT=tcp://..., which kills vLLM.
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": sidecar.grace_seconds(spec.lifecycle),
        "initContainers": [sidecar.container(agent_image, spec.warmup)],
        "containers": [_engine(spec)],
        "volumes": [*sidecar.volumes(spec.warmup), *storage.volumes(spec)],
    }
    if spec.gpus:
        pod["tolerations"] = [{"key": names.GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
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
    if number == agent.PORT:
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


def pod_template(resource: Resource, agent_image: str) -> Json:
    template = merge_template(_generated(resource, agent_image), resource.spec.pod_template)
    pod = template["spec"]
    # Merging keeps the generated containers first.
    engine, agent_container = pod["containers"][0], pod["initContainers"][0]
    sidecar.add_defaults(engine, sidecar.env_list(storage.environment(engine["image"])))

    words = engine.get("command", []) + engine.get("args", [])
    scheme = sidecar.scheme(words)
    if scheme == "https":
        template["metadata"]["annotations"].setdefault(names.SCHEME_ANNOTATION, scheme)
    url = f"{scheme}://127.0.0.1:{_expose(pod, engine, words)}"
    sidecar.connect(pod, agent_container, engine, url, sidecar.api_key(engine))
    return template
