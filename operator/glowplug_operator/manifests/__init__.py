"""Builds a VLLMDeployment's child objects as plain dicts, for the operator and `glowplug render`."""

from glowplug_operator.api.types import Json, Notice, Resource
from glowplug_operator.manifests import vllm_flags
from glowplug_operator.manifests.budget import budget
from glowplug_operator.manifests.deployment import deployment
from glowplug_operator.manifests.service import service


def render(resource: Resource, agent_image: str) -> list[Json]:
    """Returns the resource's Deployment, its Service and, if it is enabled, its PodDisruptionBudget.

    `resource` comes from `api.types.parse`, and `agent_image` is the sidecar's image. It needs no cluster.
    Raises `InputError` for a spec that cannot make a pod.
    """
    children = [deployment(resource, agent_image), service(resource)]
    return [*children, budget(resource)] if resource.spec.disruption_budget.enabled else children


def notices(resource: Resource) -> list[Notice]:
    """Returns warnings about a spec that is valid but probably wrong."""
    return vllm_flags.suspects([str(item) for item in resource.spec.args])
