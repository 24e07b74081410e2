"""The leader's end of the links: it takes the workers' reports, and sends them its commands."""

import asyncio
import contextlib
import hmac
import logging
import time
from collections.abc import Callable

import aiohttp
from aiohttp import web

from glowplug_agent.api import names
from glowplug_agent.engine.plugin_link import Command, EngineProcesses
from glowplug_agent.group import protocol
from glowplug_agent.group.nodes import Group
from glowplug_agent.group.protocol import Instruction, News, Standing

log = logging.getLogger("glowplug")

TICK_SECONDS = 0.25
# When the API server is up, every rank has started. This is for its agent to come, and for DNS to know it.
JOIN_SECONDS = 60.0


class Leader:
    """Makes the vLLM processes of the other nodes a part of `processes`."""

    def __init__(self, group: Group, processes: EngineProcesses) -> None:
        self.group, self._processes = group, processes
        processes.is_leader = True
        # The nodes whose pods are being stopped.
        self.leaving: set[int] = set()
        self._short_since: tuple[str, float] | None = None

    @property
    def absent(self) -> str:
        """Names the nodes none of whose ranks report, for a message."""
        present = {worker.node for worker in self._processes.workers}
        hosts = [self.group.host(node) for node in range(1, len(self.group.agents)) if node not in present]
        return ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if hosts[3:] else "")

    def awaits(self, boot: str, ranks: int) -> bool:
        """Whether a warm-up of this boot should wait, since fewer ranks report and the rest may yet."""
        self._processes.forget_unlinked()
        if len(self._processes.workers) >= ranks:
            self._short_since = None
            return False
        if self._short_since is None or self._short_since[0] != boot:
            self._short_since = boot, time.monotonic()
        return time.monotonic() - self._short_since[1] < JOIN_SECONDS

    async def admit(self, request: web.Request) -> int:
        """Returns the node that sent the request, once the agent at that node's address has confirmed it."""
        nodes = {str(node): node for node in range(1, len(self.group.agents))}
        if node := nodes.get(request.query.get("node", "")):
            wanted = protocol.proof_of(request.headers.get(protocol.TOKEN_HEADER, "")).encode()
            url = self.group.agents[node].with_path(names.PROOF_PATH)
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, asyncio.IncompleteReadError):
                async with (
                    asyncio.timeout(protocol.CONNECT_SECONDS),
                    aiohttp.request("GET", url, allow_redirects=False) as answer,
                ):
                    if hmac.compare_digest(await answer.content.readexactly(len(wanted)), wanted):
                        return node
        raise web.HTTPForbidden(text="Only the agent at the address of one of this group's nodes may join.\n")

    async def serve(
        self, request: web.Request, node: int, standing_of: Callable[[int], Standing]
    ) -> web.WebSocketResponse:
        """Runs one node's link until it closes."""
        socket = web.WebSocketResponse(heartbeat=protocol.PING_SECONDS, compress=False)
        await socket.prepare(request)
        commands: asyncio.Queue[Command] = asyncio.Queue()
        sending: asyncio.Task[None] | None = None
        log.info("The agent of %s has joined.", self.group.host(node))
        try:
            with self._processes.linked(node, commands.put_nowait):
                async for message in socket:
                    if message.type is not aiohttp.WSMsgType.TEXT:
                        break
                    news = News.model_validate_json(message.data)
                    (self.leaving.add if news.leaving else self.leaving.discard)(node)
                    self._processes.relayed(node, news.reports, news.ended)
                    # Only now, since the standing is about the ranks that it has reported.
                    sending = sending or asyncio.create_task(
                        _instruct(socket, commands, lambda: standing_of(node))
                    )
        except ValueError:
            log.warning("The agent of %s cannot be understood. Give both one image.", self.group.host(node))
        finally:
            self.leaving.discard(node)
            if sending:
                sending.cancel()
        return socket


async def _instruct(
    socket: web.WebSocketResponse, commands: asyncio.Queue[Command], standing: Callable[[], Standing]
) -> None:
    told = None
    with contextlib.suppress(ConnectionError):
        while True:
            if (now := standing()) != told:
                told = now
                await socket.send_str(Instruction(standing=now).model_dump_json())
            try:
                async with asyncio.timeout(TICK_SECONDS):
                    command = await commands.get()
            except TimeoutError:
                continue
            await socket.send_str(Instruction(command=command).model_dump_json())
