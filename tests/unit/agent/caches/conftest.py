import asyncio
import contextlib
import fcntl
import json

import pytest
from aiohttp import web

from glowplug_agent.caches import exchange, fetcher, offer
from glowplug_agent.server.status import status_of
from glowplug_plugin import cache_files, cache_offer, cache_restore
from tests.rigs.archives import archive_of, enter_container, tar_of

KEY = "own-secret"


class Sharing:
    """Adds to a pod the operator's annotation, the plugin's own code for caches, and donors on loopback."""

    key = KEY

    def __init__(self, pod, home):
        self.pod, self.folder, self.triton = pod, pod.folder / cache_files.SUBDIR, home / ".triton/cache"
        pod.siblings_file = pod.folder / "siblings.json"
        self.servers = contextlib.AsyncExitStack()
        self.asked, self.packs, self._donors = [], [], 0

    def annotate(self, *donors, **fields):
        self.pod.siblings_file.write_text(json.dumps({"key": KEY, "donors": donors, **fields}))

    async def donor(self, base=None, learned=None, *, answer=None, dead=False):
        """`answer` gets a request and the archive that it asks for, and may return another response."""
        self._donors += 1
        name, address = f"donor-{self._donors}", f"127.0.0.{self._donors + 1}"
        archives = {"base": base or tar_of(f"triton/{name}")} | ({"learned": learned} if learned else {})
        by_digest = {archive_of(data)["digest"]: data for data in archives.values()}

        async def serve(request):
            assert request.headers["Authorization"] == f"Bearer {name}-secret"
            data = by_digest[request.match_info["digest"]]
            self.asked.append(name)
            response = await answer(request, data) if answer else None
            return web.Response(body=data) if response is None else response

        if not dead:
            app = web.Application()
            app.router.add_get("/caches/{digest}", serve)
            runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
            await runner.setup()
            self.servers.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, address, self.pod.port).start()
        offered = {kind: archive_of(data) for kind, data in archives.items()}
        return {"pod": name, "address": address, "key": f"{name}-secret", "offer": offered}

    @property
    def caches(self):
        return status_of(self.pod.agent).caches

    @property
    def is_held(self):
        with (self.folder / cache_files.FETCHING_LOCK).open() as lock:
            return not cache_files.try_lock(lock.fileno(), fcntl.LOCK_SH)

    async def restore(self):
        await asyncio.to_thread(cache_restore.begin_start, self.folder)
        await self.pod.until(lambda: self.caches.source != "Pending")
        return self.caches

    async def take_from(self, *donors, **fields):
        self.annotate(*donors, **fields)
        await self.pod.start_agent()
        return await self.restore()

    def pack(self, command):
        self.packs.append(command)
        cache_offer.run_job(self.folder, command["job"], share=command["share"])

    async def warm(self, **worker):
        engine = self.pod.new_engine()
        engine.on_pack = self.pack
        engine.workers[0] |= worker
        await engine.start()
        return (await self.pod.reaches("Warm")).caches


@pytest.fixture
async def sharing(pod, tmp_path, monkeypatch):
    enter_container(monkeypatch, tmp_path, pod.folder)
    for module in (exchange, fetcher):
        monkeypatch.setattr(module, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(fetcher, "BUSY_SECONDS", 0.01)
    monkeypatch.setattr(offer, "SETTLE_SECONDS", 0.05)
    sharing = Sharing(pod, tmp_path)
    async with sharing.servers:
        yield sharing
