"""The Service in front of the warm pods."""

from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Resource
from glowplug_operator.manifests.metadata import child_metadata


def service(resource: Resource) -> Json:
    # The target is a name, so that old and new pods may listen on different ports during a rollout.
    port = {"name": "http", "port": names.SERVICE_PORT, "targetPort": names.ENGINE_PORT_NAME}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(resource),
        "spec": {"selector": names.selector(resource.metadata.name), "ports": [port]},
    }
