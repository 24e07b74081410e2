"""The objects that a resource stands for, as plain dicts. `glowplug render` and the operator share them."""

from glowplug_operator.api.types import Json, Notice, Resource
from glowplug_operator.manifests import vllm_flags
from glowplug_operator.manifests.budget import budget
from glowplug_operator.manifests.deployment import deployment
from glowplug_operator.manifests.service import service


def render(resource: Resource, agent_image: str) -> list[Json]:
    """Raises InputError for a spec that cannot make a pod."""
    children = [deployment(resource, agent_image), service(resource)]
    return [*children, budget(resource)] if resource.spec.disruption_budget.enabled else children


def notices(resource: Resource) -> list[Notice]:
    return vllm_flags.suspects([str(item) for item in resource.spec.args])
