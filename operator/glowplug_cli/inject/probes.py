"""Adds glowplug's probes and preStop hook to a container that may have its own."""

from glowplug_cli.inject.options import Config
from glowplug_cli.inject.workloads import ensure
from glowplug_operator.api.types import Json
from glowplug_operator.manifests import sidecar

DEFAULT_GRACE_SECONDS = 30


def _number(holder: Json, key: str, default: int) -> int:
    value = holder.get(key)
    return value if isinstance(value, int) else default


def _seconds_to_fail(probe: Json) -> int:
    tries = _number(probe, "failureThreshold", 3) * _number(probe, "periodSeconds", 10)
    return _number(probe, "initialDelaySeconds", 0) + tries


def _is_replaceable(probe: Json) -> bool:
    """Whether /readyz can replace the probe. One with a command, a header or a query cannot.

    It may check something else, or hold a key that must not be copied into the undo record.
    """
    request = probe.get("httpGet") or {}
    return not (probe.get("exec") or request.get("httpHeaders") or "?" in str(request.get("path")))


def add_probes(engine: Json, agent: Json, config: Config, *, has_presets: bool) -> list[str]:
    """Points the start-up and readiness probes at the agent's /readyz. Returns warnings.

    A liveness probe waits for the start-up probe, so it cannot kill a warming pod.
    """
    start, warmup = engine.get("startupProbe") or {}, config.warmup.timeout_seconds
    probes = sidecar.engine_probes(max(_seconds_to_fail(start), sidecar.ENGINE_START_SECONDS) + warmup)
    warnings = []
    if has_presets:
        # KServe merges probes field by field with its own, which may be HTTPS, and has a liveness probe.
        for name in ("startupProbe", "readinessProbe"):
            probes[name]["httpGet"]["scheme"] = "HTTP"
    elif not engine.get("livenessProbe"):
        engine["livenessProbe"] = probes["livenessProbe"]
    if _is_replaceable(start):
        engine["startupProbe"] = probes["startupProbe"]
    elif (liveness := engine.get("livenessProbe")) is not probes["livenessProbe"]:
        delay = max(_number(liveness or {}, "initialDelaySeconds", 0), _seconds_to_fail(start) + warmup)
        ensure(engine, "livenessProbe", {})["initialDelaySeconds"] = delay
        warnings.append(
            f"its start-up probe has a command, a header or a query, so it stays, and the liveness probe now "
            f"waits {delay} s. Remove that start-up probe, and it waits only until the pod is warm."
        )
    if _is_replaceable(engine.get("readinessProbe") or {}):
        engine["readinessProbe"] = probes["readinessProbe"]
    else:
        agent["readinessProbe"] = probes["readinessProbe"]
        warnings.append(
            "its readiness probe has a command, a header or a query, so it stays, and /readyz is probed on "
            "the sidecar. Remove that probe if your router reads the containers' status, not the pod's."
        )
    return warnings


def add_drain(pod: Json, engine: Json, config: Config) -> list[str]:
    """Adds the preStop hook that drains, after the user's own, and the grace period. Returns warnings."""
    hook = (engine.get("lifecycle") or {}).get("preStop") or {}
    first = (hook.get("exec") or {}).get("command") or []
    if hook.get("sleep"):
        first = ["sleep", str(hook["sleep"].get("seconds", 0))]
    if hook and not first:
        return [
            "its preStop hook is no command, so it stays and the pod is not drained. Make it an `exec` hook."
        ]
    ours = sidecar.engine_hooks(config.lifecycle, first)["lifecycle"]
    ensure(engine, "lifecycle", {}).update(ours)
    own = _number(pod, "terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS)
    # The user's hook keeps the time that it had.
    needed = own + config.lifecycle.drain_seconds if first else own
    pod["terminationGracePeriodSeconds"] = max(needed, sidecar.grace_seconds(config.lifecycle))
    return []
