"""The agent's HTTP routes. None of them takes a command."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from glowplug_agent.api import names
from glowplug_agent.engine.load import LoadReader
from glowplug_agent.lifecycle import group
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.server.metrics import exposition
from glowplug_agent.server.status import status_of
from glowplug_agent.server.transfers import Transfers

# Every answer but an archive is small and ready, so a connection that lasts longer is not waiting for one.
CONNECTION_SECONDS = 10.0
MAX_CONNECTIONS = 256


@web.middleware
async def _one_answer(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """Tells the client not to keep the connection, which is about to be closed."""
    response = await handler(request)
    response.force_close()
    return response


def _application(agent: Agent, transfers: Transfers) -> web.Application:
    loads = LoadReader(agent.boots)

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        ready = agent.answer_probe(
            from_kubelet=request.headers.get("User-Agent", "").startswith("kube-probe/")
        )
        return web.Response(status=200 if ready else 503, text=f"{agent.phase}: {agent.message}\n")

    async def status(request: web.Request) -> web.Response:
        # First, so that the rest is no older for the wait.
        load = await loads.read() if request.query.get("load") == "1" else None
        report = status_of(agent, history=request.query.get("history") == "1")
        report.load = load
        return web.json_response(text=report.model_dump_json())

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=exposition(status_of(agent)), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    app = web.Application(middlewares=[_one_answer])
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (healthz, readyz, status, metrics))
    app.router.add_get(f"{names.CACHES_PATH}/{{digest}}", transfers.send, allow_head=False)
    return app


def _add_group_routes(
    app: web.Application, agent: Agent, keep_open: Callable[[web.RequestHandler], None]
) -> None:
    async def join(request: web.Request) -> web.StreamResponse:
        assert agent.leader
        node = await agent.leader.admit(request)
        keep_open(request.protocol)
        return await agent.leader.serve(request, node, functools.partial(group.standing_of, agent))

    async def proof(_: web.Request) -> web.Response:
        assert agent.relay
        return web.Response(text=agent.relay.proof)

    if agent.leader:
        app.router.add_get(names.GROUP_PATH, join, allow_head=False)
    if agent.relay:
        app.router.add_get(names.PROOF_PATH, proof)


def _is_ours(record: logging.LogRecord) -> bool:
    """Drops the traceback that aiohttp logs for each malformed request, which quotes the sender's text."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


@contextlib.asynccontextmanager
async def serving(agent: Agent, host: str | None, port: int) -> AsyncIterator[None]:
    """Serves the routes. Connections are limited in age and number, so that idle ones cannot block probes.

    aiohttp by itself waits for ever for a request's headers.
    """
    loop = asyncio.get_running_loop()
    logging.getLogger("aiohttp.server").addFilter(_is_ours)
    options = {"access_log": None, "lingering_time": 0, "auto_decompress": False, "max_headers": 32}
    connections: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    def forget(handler: web.RequestHandler) -> None:
        if timer := connections.pop(handler, None):
            timer.cancel()

    app = _application(agent, Transfers(agent.caches.offering, keep_open=forget))
    _add_group_routes(app, agent, keep_open=forget)
    runner = web.AppRunner(app, shutdown_timeout=1, **options)  # type: ignore[arg-type]

    def drop(handler: web.RequestHandler) -> None:
        forget(handler)
        if handler.transport:
            handler.transport.abort()

    def accept() -> web.RequestHandler:
        assert runner.server
        if len(connections) >= MAX_CONNECTIONS:
            drop(next(iter(connections)))
        handler = runner.server()
        connections[handler] = loop.call_later(CONNECTION_SECONDS, drop, handler)
        return handler

    await runner.setup()
    try:
        with contextlib.closing(await loop.create_server(accept, host, port)):
            yield
    finally:
        for handler in list(connections):
            drop(handler)
        await runner.cleanup()
