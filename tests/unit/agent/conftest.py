import asyncio
import contextlib
import tempfile
from pathlib import Path

import aiohttp
import pytest

from glowplug_agent.api import names
from glowplug_agent.api.config import AgentConfig, Warmup
from glowplug_agent.engine import discovery
from glowplug_agent.engine.http import Address
from glowplug_agent.launch.main import running_sidecar
from glowplug_agent.lifecycle import agent, drain, rewarm, supervisor
from glowplug_agent.server.status import status_of
from glowplug_agent.warmup import explore
from tests.rigs.engine import free_port
from tests.rigs.standin import StandIn


class Pod:
    """The real agent beside a stand-in engine."""

    def __init__(self, folder):
        self.folder, self.port, self.engine_port = folder, free_port(), free_port()
        self.engine = self.siblings_file = self.group = None
        self._agent = contextlib.AsyncExitStack()

    def new_engine(self, **settings):
        self.engine = StandIn(self.folder / names.SOCKET_FILE, port=self.engine_port, **settings)
        return self.engine

    async def start_agent(self, key="", lifecycle=None, observe_only=False, **warmup):
        fallback = Address(f"http://127.0.0.1:{self.engine_port}", key)
        config = AgentConfig(warmup=Warmup(**warmup), lifecycle=lifecycle or {}, observe_only=observe_only)
        files = self.folder / "order", self.siblings_file
        context = running_sidecar(self.folder, config, fallback, "127.0.0.1", self.port, *files, self.group)
        self.agent = await self._agent.enter_async_context(context)

    async def stop_agent(self):
        await self._agent.aclose()

    async def warm(self, expected="Warm", **warmup):
        await self.start_agent(**warmup)
        await (self.engine or self.new_engine()).start()
        return await self.reaches(expected)

    async def until(self, check):
        try:
            async with asyncio.timeout(90):
                while not check():  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        except TimeoutError:
            pytest.fail(f"Still {self.agent.phase}: {self.agent.message}")
        return status_of(self.agent)

    async def reaches(self, phase):
        return await self.until(lambda: self.agent.phase == phase and self.agent.warmup is None)

    async def get(self, path):
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.port}{path}") as response:
            return response.status, await response.text()


@pytest.fixture
async def pod(monkeypatch, request):
    if request.path.parent.name != "warmup":
        # A whole pass of `verify` would be most of the time of a test that is about something else.
        monkeypatch.setattr(explore, "SHORT_SEED", 1)
    monkeypatch.setattr(discovery, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(discovery, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(agent, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(agent, "HINDSIGHT_SECONDS", 0.2)
    for name in ("TICK_SECONDS", "SIGNAL_SECONDS", "SETTLE_SECONDS", "RESTART_SETTLE_SECONDS"):
        monkeypatch.setattr(supervisor, name, 0.02)
    monkeypatch.setattr(drain, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(drain, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(rewarm, "PAUSE_SECONDS", 0.01)
    # Not tmp_path, which is too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        pod = Pod(Path(folder))
        yield pod
        # In a pod's order.
        if pod.engine:
            await pod.engine.stop()
        await pod.stop_agent()
