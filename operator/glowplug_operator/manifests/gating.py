"""Whether a pod's readiness waits for the agent, and what becomes of a vLLM that the agent cannot warm."""

from glowplug_agent.api import names as agent
from glowplug_agent.api import unwarmable
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.unwarmable import Outcome
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Spec
from glowplug_operator.manifests import command, sidecar

_GATES = ("startupProbe", "readinessProbe")


def _asks_agent(probe: Json | None) -> bool:
    request = (probe or {}).get("httpGet") or {}
    if request.get("port") in (agent.PORT, names.AGENT_PORT_NAME):
        return request.get("path") == "/readyz"
    return f":{agent.PORT}/readyz" in str((probe or {}).get("exec"))


def follows_agent(pod: Json, kind: str = "readinessProbe") -> bool:
    """Whether any container has a probe of that kind that asks the agent's /readyz."""
    return any(_asks_agent(each.get(kind)) for each in pod["containers"] + pod["initContainers"])


def _refusal(obstacle: unwarmable.Obstacle, spec: Spec, engine: Json) -> InputError:
    in_args = command.obstacle({"args": list(map(str, spec.args)), "env": engine["env"]}) == obstacle
    return InputError.at(
        "spec.args" if in_args else "spec.podTemplate",
        f"`{obstacle.flag}` {obstacle.why}, so the pods would never be Ready. {obstacle.remedy}. "
        "To serve without a warm-up, set spec.warmup.onFailure to Serve.",
    )


def settle(template: Json, spec: Spec, port: int) -> None:
    """Refuses a vLLM that cannot be warmed, or else lets it serve cold if the spec allows that."""
    pod = template["spec"]
    engine = pod["containers"][0]
    obstacle = command.obstacle(engine)
    if obstacle is None:
        return
    if any(follows_agent(pod, kind) for kind in _GATES):
        if spec.warmup.on_failure != "Serve":
            raise _refusal(obstacle, spec, engine)
        if obstacle.outcome is Outcome.FAILS:
            return
        # The agent would never pass them, since it never sees this server start.
        for kind in _GATES:
            if _asks_agent(engine.get(kind)):
                timing = {key: value for key, value in engine[kind].items() if key not in ("httpGet", "exec")}
                engine[kind] = {"tcpSocket": {"port": port}} | timing
    config = sidecar.config(spec.warmup, spec.lifecycle, observe_only=True)
    template["metadata"]["annotations"][names.CONFIG_ANNOTATION] = config
