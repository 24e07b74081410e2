"""The Service in front of the warm pods."""

from glowplug_operator.api import names, owners
from glowplug_operator.api.blocks import ServiceSpec
from glowplug_operator.api.types import Json, Resource
from glowplug_operator.manifests.metadata import child_metadata


def service(resource: Resource) -> Json:
    wanted, metadata = resource.spec.service or ServiceSpec(), child_metadata(resource)
    if wanted.annotations:
        metadata["annotations"] = metadata.get("annotations", {}) | wanted.annotations
    # The target is a name, so that old and new pods may listen on different ports during a rollout.
    port = {"name": "http", "port": wanted.port or names.SERVICE_PORT, "targetPort": names.ENGINE_PORT_NAME}
    selector = owners.serving(resource.metadata.name, is_group=resource.spec.is_group)
    spec: Json = {"selector": selector, "ports": [port]}
    # Without it the type is left out, so that one which somebody set on the Service stays.
    if wanted.type:
        spec["type"] = wanted.type
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
