"""The baseline: kopf with its usual handlers, and one small Deployment for each resource."""

import asyncio
from typing import Any

import kopf

from glowplug_operator.api import names
from glowplug_operator.kube.client import Connection
from glowplug_operator.kube.cluster import path_of


async def main() -> None:
    connection = await Connection.open()

    @kopf.on.create(names.GROUP, names.VERSION, names.PLURAL)
    @kopf.on.update(names.GROUP, names.VERSION, names.PLURAL)
    async def apply(body: kopf.Body, **_: Any) -> None:
        name, spec = body["metadata"]["name"], body["spec"]
        pod = spec["podTemplate"]["spec"] | {"containers": [{"name": "vllm", "image": spec["image"]}]}
        deployment = {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": name},
            "spec": {
                "replicas": spec["replicas"],
                "selector": {"matchLabels": {"app": name}},
                "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
            },
        }
        kopf.append_owner_reference(deployment, body)
        path = path_of("Deployment", body["metadata"]["namespace"], name)
        await connection.call("PATCH", path, deployment, "application/apply-patch+yaml", fieldManager="bare")

    kopf.on.login()(kopf.login_with_kubeconfig)
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    await kopf.operator(settings=settings, standalone=True, clusterwide=True)


if __name__ == "__main__":
    asyncio.run(main())
