"""Builds a VLLMDeployment's child objects as plain dicts, for the operator and `glowplug render`."""

import contextlib

from glowplug_agent.api.errors import InputError
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Notice, Resource
from glowplug_operator.manifests import leader_worker_set, pitfalls, vllm_flags
from glowplug_operator.manifests.agent_defaults import NO_DEFAULTS, AgentDefaults
from glowplug_operator.manifests.budget import budget
from glowplug_operator.manifests.deployment import deployment
from glowplug_operator.manifests.pod import pod_template
from glowplug_operator.manifests.service import service


def render(resource: Resource, agent_image: str, agent_defaults: AgentDefaults = NO_DEFAULTS) -> list[Json]:
    """Returns the resource's Deployment, its Service and, if it is enabled, its PodDisruptionBudget.

    With `spec.nodes` above 1, a LeaderWorkerSet takes the Deployment's place.
    `resource` comes from `api.types.parse`, and `agent_image` is the sidecar's image. It needs no cluster.
    `agent_defaults` are the chart's settings for the sidecar.
    Raises `InputError` for a spec that cannot make a pod.
    """
    pods = deployment(resource, agent_image, agent_defaults)
    children = [
        leader_worker_set.from_deployment(pods) if resource.spec.is_group else pods,
        service(resource),
    ]
    return [*children, budget(resource)] if resource.spec.disruption_budget.enabled else children


def notices(resource: Resource) -> list[Notice]:
    """Returns warnings about a spec that is valid but probably wrong, for the status and for `render`."""
    found = vllm_flags.suspects([str(item) for item in resource.spec.args])
    # `render` reports a spec that makes no pod.
    with contextlib.suppress(InputError):
        found += pitfalls.find(resource.spec, pod_template(resource, names.DEFAULT_IMAGE)["spec"])
    return found
