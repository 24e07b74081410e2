"""The Deployment that runs the pods."""

import hashlib
import json

from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Resource, Spec
from glowplug_operator.manifests.agent_defaults import NO_DEFAULTS, AgentDefaults
from glowplug_operator.manifests.metadata import child_metadata
from glowplug_operator.manifests.pod import pod_template, start_budget_seconds

# For a node to be added and the image pulled, which the start-up probe's budget does not include.
PLACEMENT_SECONDS = 1200


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def deadline_seconds(spec: Spec) -> int:
    return PLACEMENT_SECONDS + start_budget_seconds(spec)


def strategy(unavailable: int, surge: int | str | None = None) -> Json:
    """Returns a rolling update. With 0 unavailable, an old pod stays until an extra pod is warm."""
    limits = {"maxSurge": 0 if unavailable else surge or 1, "maxUnavailable": unavailable}
    return {"type": "RollingUpdate", "rollingUpdate": limits}


def deployment(resource: Resource, agent_image: str, agent_defaults: AgentDefaults = NO_DEFAULTS) -> Json:
    template, policy = pod_template(resource, agent_image, agent_defaults), resource.spec.rollout
    template["metadata"]["annotations"][names.TEMPLATE_ANNOTATION] = digest(template)
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": child_metadata(resource),
        "spec": {
            "replicas": resource.spec.replicas,
            "selector": {"matchLabels": names.selector(resource.metadata.name)},
            "strategy": strategy(int(policy.strategy == "ReplaceFirst"), policy.max_surge),
            "progressDeadlineSeconds": deadline_seconds(resource.spec),
            "template": template,
        },
    }
