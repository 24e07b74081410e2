"""Warnings about a container that gets the agent, where that may not work as the user expects."""

import re
from collections.abc import Iterator

from glowplug_agent.api import flags
from glowplug_agent.api import names as agent_names
from glowplug_cli.inject import engines
from glowplug_cli.inject.workloads import Template
from glowplug_operator.api.types import Json
from glowplug_operator.manifests import versions, vllm_flags

_PROXY = re.compile(r"\b(nginx|envoy|haproxy|caddy|socat)\b|proxy")


def _may_have_proxy(template: Template, pod: Json, engine: Json) -> bool:
    sidecars = [each for each in pod.get("initContainers") or [] if each.get("restartPolicy")]
    ports = {each["containerPort"] for each in engine.get("ports") or []} - {engines.port(engine)}
    starts_one = any(map(_PROXY.search, engines.words(engine)))
    return bool(template.has_presets or sidecars or len(pod["containers"]) > 1 or ports or starts_one)


def _about_serving(template: Template, pod: Json, engine: Json) -> Iterator[str]:
    name, words = repr(engine["name"]), engines.server_words(engine)
    if not template.has_presets and engines.likeness(engine) is not engines.Likeness.SURE:
        yield (
            f"{name} is taken for vLLM's server. If it is not one, its pods will never be Ready: "
            f"{template.switches.skip}."
        )
    if flags.has(words, "--enable-sleep-mode"):
        yield (
            "a pod that sleeps is now unready, so wake it at its own address. "
            f"If your router wakes pods, use {template.switches.observe_only}."
        )
    if vllm_flags.is_loopback(words) and not _may_have_proxy(template, pod, engine):
        remedy = vllm_flags.RUST_HOST if vllm_flags.is_rust(words) else "Remove --host"
        yield (
            f"{name} has a loopback address in --host, and the pod seems to have no proxy, so it will be "
            f"Ready and refuse every connection through a Service. {remedy}."
        )


def about(
    template: Template, pod: Json, engine: Json, *, has_probes: bool, observe_only: bool, joins: bool = False
) -> Iterator[str]:
    """Yields the warnings. `pod` must not have the agent yet."""
    name = repr(engine["name"])
    if has_probes:
        yield from _about_serving(template, pod, engine)
    elif not (observe_only or joins) and engines.has_no_server(engine):
        yield f"{name} seems to have no API server, so it is only measured."
    elif not (observe_only or joins) and (found := engines.obstacle(engine)):
        yield f"{name} is only measured, not warmed, since {found.flag} {found.why}. {found.remedy}."
    if warning := versions.too_old(str(engine.get("image"))):
        yield f"in {name}, {warning}"
    if variable := engines.hides_the_plugin(engine):
        yield f"its script sets {variable}, so the plugin will not load. Keep the old value in the new one."
    if any(map(flags.is_ignored_config, engines.words(engine))):
        yield f"{flags.IGNORED_CONFIG}. Write `--config FILE`."
    if pod.get("hostNetwork"):
        yield f"with hostNetwork the agent takes the node's port {agent_names.PORT}: one pod to a node."
    if template.is_runtime:
        yield (
            "Knative refuses the agent's volumes and hooks. "
            "Use this runtime only in KServe's Standard (RawDeployment) mode."
        )
