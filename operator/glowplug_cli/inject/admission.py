"""Adds the agent to a pod that is being created, for the webhook. Its annotations stand in for the flags."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from glowplug_agent.api.errors import InputError
from glowplug_cli.inject import engines, groups, pod_options, wiring, workloads
from glowplug_cli.inject.choice import Choice, near_misses
from glowplug_cli.inject.options import Options
from glowplug_cli.inject.switches import ANNOTATIONS
from glowplug_cli.inject.workloads import Template
from glowplug_cli.yamledit.parser import unshared
from glowplug_operator.api import names, owners
from glowplug_operator.api.admission import Admission, lacks_agent
from glowplug_operator.api.types import Json
from glowplug_operator.manifests.agent_defaults import NO_DEFAULTS, AgentDefaults

# The API server refuses a pod whose annotations total more.
MAX_ANNOTATION_BYTES = 256 << 10
_MIRROR = "kubernetes.io/config.mirror"
_LIMIT_RANGER = "kubernetes.io/limit-ranger"
_DEFAULTED = re.compile(r"[:;] ([^:;]+) (request|limit) for (?:init )?container ([-a-z0-9]+)")


@contextlib.contextmanager
def _without_defaults(template: Template) -> Iterator[None]:
    """Hides the resources that a LimitRange has filled in, which the sidecar's must not follow.

    `inject` never sees them. The API server applies the LimitRange again, to the sidecar.
    """
    pod, hidden = template.body["spec"], []
    containers = {each["name"]: each for each in [*pod.get("initContainers", []), *pod["containers"]]}
    for listed, side, name in _DEFAULTED.findall(template.notes("annotations").get(_LIMIT_RANGER, "")):
        values = containers.get(name, {}).get("resources", {}).get(f"{side}s", {})
        hidden.append((values, {key: values.pop(key) for key in listed.split(", ") if key in values}))
    yield
    for values, defaults in hidden:
        values.update(defaults)


def _engine(template: Template) -> Json:
    """Returns the container that gets the agent."""
    containers = {each["name"]: each for each in template.containers("spec")}
    wish = template.notes("annotations").get(names.CONTAINER_ANNOTATION)
    if wish is not None and wish not in containers:
        raise InputError(
            f"the annotation {names.CONTAINER_ANNOTATION} names no container of this pod. "
            f"Give one of {', '.join(list(containers)[:8])}."
        )
    if name := Choice((), [template]).of(template, "spec", wish):
        return containers[name]
    raise InputError(
        " ".join(near_misses(template))
        or f"found no vLLM. Name its container with {ANNOTATIONS.choose()}, or {ANNOTATIONS.skip}."
    )


def _cautions(template: Template, engine: Json, options: Options) -> list[str]:
    """Returns the warnings that `inject` has no need of, since it has flags and sees the whole workload."""
    ours = (name for name in template.notes("annotations") if name.startswith(f"{names.GROUP}/"))
    warnings = [
        f"the annotation {name} is ignored. The webhook reads {', '.join(pod_options.READ)}."
        for name in ours
        if name not in (*pod_options.READ, names.INJECT_LABEL)
    ][:1]
    is_in_turn = owners.workload(template.owner["metadata"])[:1] == ("StatefulSet",)
    if is_in_turn and engines.spans_nodes(engine) and wiring.is_gated(engine, options):
        warnings.append(
            "it is Ready only when its workers run, so its StatefulSet needs `podManagementPolicy: Parallel`."
        )
    return warnings


def _injected(pod: Json, image: str, defaults: AgentDefaults) -> Admission:
    [template] = (replace(each, switches=ANNOTATIONS) for each in workloads.templates(pod))
    if _MIRROR in template.notes("annotations"):
        raise InputError("the kubelet runs a static pod from its file. Put that through `glowplug inject`.")
    options, engine = pod_options.options(template.notes("annotations"), image, defaults), _engine(template)
    chosen = {"spec": engine["name"]}
    warnings = _cautions(template, engine, options) + near_misses(template, chosen)
    plan = groups.of_pod(template, engine["name"], options)
    with _without_defaults(template):
        warnings += wiring.add(template, chosen, options, joins=plan.joins)
    if warnings := list(dict.fromkeys(warnings)):
        template.note("annotations", {names.WARNINGS_ANNOTATION: "\n".join(warnings)})
    size = sum(len(f"{name}{value}".encode()) for name, value in template.notes("annotations").items())
    if size > MAX_ANNOTATION_BYTES:
        raise InputError(
            f"with the agent's, its annotations would total {size >> 10} KiB, over Kubernetes' limit of "
            f"{MAX_ANNOTATION_BYTES >> 10} KiB. Shorten them."
        )
    return Admission(pod, warnings)


def admit(pod: Json, agent_image: str, defaults: AgentDefaults = NO_DEFAULTS) -> Admission:
    """Returns a copy of the pod with what `inject` would give it, or the reason why it cannot have that."""
    if not lacks_agent(pod):
        return Admission()
    try:
        return _injected(unshared(pod) | {"kind": "Pod"}, agent_image, defaults)
    except InputError as error:
        return Admission(None, [str(error)])
