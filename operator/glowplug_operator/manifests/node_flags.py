"""Makes a pod template that of a group's leader, and derives the workers' from it."""

import copy

from glowplug_agent.api import flags
from glowplug_agent.api import names as agent
from glowplug_agent.api.errors import InputError
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Spec
from glowplug_operator.manifests import command, sidecar

_SUPPLIED = ("--nnodes", "-n", "--node-rank", "-r", "--master-addr", "--headless")
# With these each node has an API server, and the Service would reach only the leader's.
_OWN_SERVERS = (
    *("--data-parallel-hybrid-lb", "-dph", "--data-parallel-external-lb", "-dpe"),
    *("--data-parallel-rank", "-dpn", "--data-parallel-start-rank", "-dpr"),
    *("--data-parallel-multi-port-external-lb", "-dpm"),
)
_PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def _check(spec: Spec, engine: Json) -> None:
    own = [str(item) for item in spec.args]
    given = [name for words in command.vllm_words(engine) for name, _ in flags.read(words)]
    for name in given:
        field = "spec.args" if flags.has(own, name) else "spec.podTemplate"
        if name in _SUPPLIED:
            raise InputError.at(field, f"with spec.nodes, glowplug gives each pod its `{name}`. Remove it.")
        if name in _OWN_SERVERS:
            raise InputError.at(
                field,
                f"`{name}` is for a load balancer of your own, and with spec.nodes only the leader serves. "
                "Remove it, or write a LeaderWorkerSet and use `glowplug inject`.",
            )
    if obstacle := command.obstacle(engine):
        raise InputError.at(
            "spec.nodes",
            f"`{obstacle.flag}` {obstacle.why}, and a group needs its warm-up. {obstacle.remedy}.",
        )


def make_leader(template: Json, spec: Spec) -> None:
    """Adds the node flags, and has the agent lead or join the group."""
    pod = template["spec"]
    engine, agent_container = pod["containers"][0], pod["initContainers"][0]
    _check(spec, engine)
    # LeaderWorkerSet puts its variables first in every container, and Kubernetes expands them.
    node_flags = [
        f"--nnodes={spec.nodes}",
        f"--node-rank=$({agent.LWS_INDEX_ENV})",
        f"--master-addr=$({agent.LWS_LEADER_ENV})",
    ]
    engine["args"] = [*(engine.get("args") or []), *node_flags]
    if not set(node_flags) <= set(command.words(engine)):
        raise InputError.at(
            "spec.podTemplate",
            'its script drops its arguments, so vLLM gets no node flags. End `vllm serve` with "$@".',
        )
    # vLLM otherwise guesses its address from the default route.
    own_address = {"name": "VLLM_HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    sidecar.add_defaults(engine, [own_address])
    sidecar.add_defaults(agent_container, sidecar.env_list({agent.GROUP_ENV: agent.LWS_GROUP}))
    agent_container.setdefault("command", ["sh", "-c", sidecar.KEEP_RUNNING, "glowplug"])
    template["metadata"]["annotations"][names.NODES_ANNOTATION] = str(spec.nodes)


def _asks_vllm(probe: Json) -> bool:
    if request := probe.get("httpGet") or probe.get("tcpSocket") or probe.get("grpc"):
        return request.get("port") not in (agent.PORT, names.AGENT_PORT_NAME)
    return not any(ours in str(probe.get("exec")) for ours in (sidecar.SHARED, f":{agent.PORT}"))


def for_workers(leader: Json) -> Json:
    """Returns the workers' template. Only the leader's is recorded, so a change here restarts every group."""
    template = copy.deepcopy(leader)
    pod = template["spec"]
    engine = pod["containers"][0]
    # vLLM refuses API servers under --headless, and takes the last of a repeated flag.
    counts_servers = flags.setting(command.words(engine), "--api-server-count", "--api-s", "-asc") is not None
    engine["args"] += ["--headless", *(["--api-server-count=0"] if counts_servers else [])]
    # Nothing listens there, for a probe or for Prometheus.
    for kind in _PROBES:
        if kind in engine and _asks_vllm(engine[kind]):
            del engine[kind]
    if ports := [port for port in engine.pop("ports", []) if port.get("name") != names.ENGINE_PORT_NAME]:
        engine["ports"] = ports
    return template
