"""Warnings about a pod that is valid, but will not do what its spec suggests."""

from collections.abc import Callable, Iterator

from glowplug_agent.api import flags
from glowplug_agent.api import names as agent
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Notice, Spec
from glowplug_operator.manifests import (
    accelerators,
    command,
    gating,
    shell,
    sidecar,
    storage,
    unused_mounts,
    versions,
    vllm_flags,
)

_DEFAULT_GRACE_SECONDS = 30


def _unwarmable(_: Spec, __: Json, engine: Json) -> Iterator[str]:
    if obstacle := command.obstacle(engine):
        yield f"`{obstacle.flag}` {obstacle.why}, so the pods serve cold. {obstacle.remedy}."


def _own_probes(_: Spec, pod: Json, engine: Json) -> Iterator[str]:
    if gating.follows_agent(pod) or command.obstacle(engine):
        return
    cause = "the startupProbe and readinessProbe of the container vllm do not ask"
    effect = "is cold, or its warm-up has failed"
    if gating.follows_agent(pod, "startupProbe"):
        cause, effect = "the readinessProbe of the container vllm does not ask", "drains or sleeps"
    yield (
        f"spec.podTemplate: {cause} the agent's /readyz, so a pod can be Ready while it {effect}. Remove "
        f"your probes, or give the container {names.AGENT_CONTAINER} a readinessProbe of /readyz on port "
        f"{agent.PORT}."
    )


def _dropped(spec: Spec, _: Json, engine: Json) -> Iterator[str]:
    if fields := command.dropped(spec, engine):
        yield (
            f"spec.podTemplate: with the command and args of the container vllm, vLLM does not get "
            f"{' or '.join(fields)}. Remove them, or repeat the values there, with --model for a Python "
            'module. A script for `sh -c` can take "$@" if one more item, such as sh, follows it.'
        )


def _served_port(engine: Json) -> int | None:
    """Returns the port that the Service targets, unless another container has it."""
    ports = (each for each in engine.get("ports") or [] if each.get("name") == names.ENGINE_PORT_NAME)
    return next((each["containerPort"] for each in ports), None)


def _script_port(_: Spec, __: Json, engine: Json) -> Iterator[str]:
    served, script = _served_port(engine), command.script(engine)
    port = vllm_flags.port(command.vllm_words(engine)[-1], {})
    # A job in the background may be a proxy.
    if served and port and port != served and script and not shell.has_background_job(script):
        yield (
            f"spec.podTemplate: the script gives vLLM port {port}, and the Service sends to port {served}. "
            f"Declare port {port} on the container vllm, with the name {names.ENGINE_PORT_NAME}."
        )


def _loopback(_: Spec, __: Json, engine: Json) -> Iterator[str]:
    words = command.vllm_words(engine)[-1]
    if _served_port(engine) and vllm_flags.is_loopback(words):
        remedy = vllm_flags.RUST_HOST if vllm_flags.is_rust(words) else "Remove the flag"
        yield (
            f"--host is a loopback address, so the Service cannot reach vLLM. {remedy}, or declare "
            f"the port {names.ENGINE_PORT_NAME} on a proxy's container in spec.podTemplate."
        )


def _other_ranks(_: Spec, __: Json, engine: Json) -> Iterator[str]:
    served, ports = _served_port(engine), [each["containerPort"] for each in engine.get("ports") or []]
    if served and flags.is_multi_port(command.vllm_words(engine)[-1]) and served + 1 not in ports:
        yield (
            f"Each data-parallel rank has a port of its own, and the Service sends only to port {served}. "
            f"Have your router send to the ports from {served + 1} on too, and declare them on the "
            "container vllm in spec.podTemplate."
        )


def _unused_mounts(spec: Spec, pod: Json, engine: Json) -> Iterator[str]:
    found = list(unused_mounts.find(pod))
    for path, setting in found:
        # A claim can stand in for a cache, but not for other files in the home folder, such as credentials.
        other = "" if setting.startswith("HOME=") else ", or remove the mount and use spec.cache.claimName"
        yield (
            f"spec.podTemplate: the volume at {path} is never used, since glowplug moves HOME and the "
            f"caches. Set {setting} in spec.env{other}."
        )
    env = {entry["name"]: (entry.get("value") or "").lower() for entry in engine["env"]}
    is_offline = any(env.get(name) in ("1", "true") for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
    if not found and is_offline and storage.has_no_weights(spec, pod):
        yield (
            f"spec.env: the Hub is turned off, and HF_HOME is an empty volume at {storage.CACHE}, so the "
            "model cannot be found. Set HF_HOME to where the weights are, also if the image sets it."
        )


def _short_drain(spec: Spec, pod: Json, engine: Json) -> Iterator[str]:
    grace = pod.get("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS)
    drain = spec.lifecycle.drain_seconds
    if isinstance(grace, int) and grace < drain:
        yield (
            f"spec.podTemplate: terminationGracePeriodSeconds is {grace}, below the {drain} of "
            "spec.lifecycle.drainSeconds, so streams are cut when a pod stops. Remove it, raise it to "
            f"{sidecar.grace_seconds(spec.lifecycle)}, or lower drainSeconds."
        )
    hook = str((engine.get("lifecycle") or {}).get("preStop"))
    if drain and f"{sidecar.SHARED}/{agent.STOPPING_FILE}" not in hook:
        yield (
            "spec.podTemplate: the preStop hook of the container vllm replaces the one that drains, so "
            "streams are cut when a pod stops. Remove it, or set spec.lifecycle.drainSeconds to 0."
        )


def _asker(spec: Spec, name: str, count: int) -> str:
    limits = (spec.resources.limits if spec.resources else None) or {}
    return "spec.resources" if str(limits.get(name)) == str(count) else "spec.podTemplate"


def _device_count(spec: Spec, _: Json, engine: Json) -> Iterator[str]:
    ours = f"--tensor-parallel-size={spec.gpus}"
    chosen = [*map(str, spec.args), *(word for word in command.words(engine) if word != ours)]
    if not spec.gpus or vllm_flags.chooses_parallelism(chosen):
        return
    for name, count in accelerators.whole_devices(engine, spec.gpu_resource).items():
        if count != spec.gpus and spec.gpu_resource in (None, name):
            yield (
                f"{_asker(spec, name, count)} asks for {count} of {name}, and spec.gpus has vLLM use "
                f"{spec.gpus}. Set spec.gpus to {count}, or give a parallel size in spec.args."
            )


def _two_devices(spec: Spec, _: Json, engine: Json) -> Iterator[str]:
    devices = accelerators.whole_devices(engine, spec.gpu_resource)
    for name, count in devices.items():
        if spec.gpu_resource in devices and name != spec.gpu_resource:
            yield (
                f"{_asker(spec, name, count)} asks for {name}, and spec.gpuResource for {spec.gpu_resource}, "
                "so only a node with both fits. Remove one of them."
            )


def _old_vllm(_: Spec, __: Json, engine: Json) -> Iterator[str]:
    if warning := versions.too_old(engine["image"]):
        yield f"spec.image: {warning}"


OWN_PROBES = "OwnProbes"


def _own_nodes(spec: Spec, _pod: Json, engine: Json) -> Iterator[str]:
    count = flags.setting(command.expanded(engine), "--nnodes", "--nn")
    if not spec.is_group and count not in (None, "1"):
        yield (
            "`--nnodes` makes vLLM wait for other nodes, and this resource starts none. Create a resource "
            "with spec.nodes in place of the node flags."
        )


_CHECKS: dict[str, Callable[[Spec, Json, Json], Iterator[str]]] = {
    "CannotWarm": _unwarmable,
    OWN_PROBES: _own_probes,
    "SpecNotPassed": _dropped,
    "ScriptPort": _script_port,
    "LoopbackHost": _loopback,
    "UnservedRanks": _other_ranks,
    "UnusedVolume": _unused_mounts,
    "ShortDrain": _short_drain,
    "DeviceCount": _device_count,
    "TwoAccelerators": _two_devices,
    "OldVLLM": _old_vllm,
    "NodesNotSet": _own_nodes,
}


def find(spec: Spec, pod: Json) -> list[Notice]:
    """Returns the warnings about `pod`, which is the pod spec that was rendered from `spec`."""
    return [
        Notice(reason=reason, message=message)
        for reason, check in _CHECKS.items()
        for message in check(spec, pod, pod["containers"][0])
    ]
