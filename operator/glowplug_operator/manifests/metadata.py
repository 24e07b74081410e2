"""What every child of a resource is called, and who owns it."""

from glowplug_operator.api import names
from glowplug_operator.api.types import Json, Resource


def child_metadata(resource: Resource) -> Json:
    own = resource.metadata
    metadata: Json = {"name": own.name}
    if own.namespace:
        metadata["namespace"] = own.namespace
    metadata["labels"] = names.labels(own.name)
    if own.uid:
        metadata["ownerReferences"] = [
            {
                "apiVersion": names.API_VERSION,
                "kind": names.KIND,
                "name": own.name,
                "uid": own.uid,
                "controller": True,
                "blockOwnerDeletion": True,
            }
        ]
    return metadata
