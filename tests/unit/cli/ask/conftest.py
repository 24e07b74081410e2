import asyncio
import re

import pytest
from aiohttp import web
from click.testing import CliRunner

from glowplug_cli.ask import follow
from glowplug_cli.main import main
from glowplug_operator.api import names
from tests.unit.cli.status.test_command import kubeconfig
from tests.unit.operator.world import TICK, World


class Api:
    """An API server in front of the simulated cluster, in which each read of the resource takes one tick.

    `after[n]` is called before the nth read that follows the request. It may return that read's status code.
    """

    def __init__(self):
        self.world, self.has_operator = None, True
        self.after, self.forbidden, self.other_pods = {}, set(), []
        self.patches, self.reads, self.token = [], 0, None

    def start(self, *faults, **spec):
        """Brings up a resource, and gives its first pods one fault each."""
        self.world = World(**{"replicas": 2} | spec)
        asyncio.run(self.world.settle())
        for replica, fault in zip(self.world.replicas, faults, strict=False):
            replica.faults |= set(fault.split())
        return self.world

    def run(self, line):
        result = CliRunner().invoke(main, line.split(), env={"GLOWPLUG_TRACEBACK": "1"})
        assert isinstance(result.exception, SystemExit | None), result.exception
        return result

    async def _pods(self, label):
        pods = await self.world.pods()
        for pod in pods:
            pod["metadata"]["namespace"] = "ns"
            pod["metadata"]["labels"] |= names.selector("m")
        return [pod for pod in pods + self.other_pods if label.partition("=")[0] in pod["metadata"]["labels"]]

    async def _resource(self, request):
        if request.method == "PATCH":
            assert request.content_type == "application/merge-patch+json"
            [(key, value)] = (await request.json())["metadata"]["annotations"].items()
            self.world.annotate(key, value)
            self.patches.append(value)
            self.reads = 0
        elif self.patches:
            self.reads += 1
            if isinstance(code := self.after.get(self.reads, lambda: None)(), int):
                return web.json_response({"message": "etcd is away"}, status=code)
            await self.world.run(TICK, operator=self.has_operator)
        return web.json_response(self.world.objects[names.KIND])

    async def __call__(self, request):
        path = request.path.partition("/namespaces/ns/")[2]
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return web.json_response({"message": "Unauthorized"}, status=401)
        if {request.method, path.rpartition("/")[2]} & self.forbidden:
            return web.json_response({"message": f"{path} is forbidden"}, status=403)
        if path == f"{names.PLURAL}/m":
            return await self._resource(request)
        if path == names.PLURAL:
            return web.json_response({"items": [self.world.objects[names.KIND]]})
        if path == "pods":
            return web.json_response({"items": await self._pods(request.query["labelSelector"])})
        if proxied := re.fullmatch(r"pods/(.+):9480/proxy/status", path):
            [replica] = (each for each in self.world.replicas if each.name == proxied[1])
            return web.Response(text=replica.report().model_dump_json())
        return web.json_response({"message": "not found"}, status=404)


@pytest.fixture
def api(serve, tmp_path, monkeypatch):
    api = Api()
    api.url = serve(api)
    monkeypatch.setenv("KUBECONFIG", kubeconfig(tmp_path / "config", api.url, namespace="ns"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(follow, "POLL_SECONDS", 0)
    return api
