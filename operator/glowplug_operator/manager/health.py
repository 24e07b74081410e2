"""Tells whether this replica makes progress, and serves that and its metrics."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics import disable_created_metrics

from glowplug_operator.controller.handlers import Scope
from glowplug_operator.kube.cache import Owner
from glowplug_operator.telemetry import metrics

log = logging.getLogger(__name__)

# Several times as long as any request may take.
STUCK_RECONCILE_SECONDS = 120.0
# Several times as long as a watch lasts.
WATCH_SECONDS = 300.0


def stall(
    now: float, turns: Mapping[Owner, float], watches: Mapping[Scope, float], active_at: float
) -> str | None:
    """What has stopped, given when each running turn began, each watch last asked, and a request last ended.

    Attempts count, not successes: restarting the operator does not bring an API server back.
    """
    for (kind, _), asked_at in watches.items():
        if now - asked_at > WATCH_SECONDS:
            return f"The watch of each {kind} has not been renewed for {now - asked_at:.0f} s."
    # While requests keep ending, a long turn may only be waiting for its own.
    if now - active_at > STUCK_RECONCILE_SECONDS:
        for (namespace, name, _), began in turns.items():
            if now - began > STUCK_RECONCILE_SECONDS:
                return f"The turn of {namespace}/{name} has been stuck for {now - began:.0f} s."
    return None


def _every_address() -> str:
    """The kubelet probes the pod's first address, and a socket listens on one family only."""
    return "::" if ":" in os.environ.get("POD_IP", "") else "0.0.0.0"


def application(stalled: Callable[[], str | None], is_ready: Callable[[], bool]) -> web.Application:
    """It shares the event loop with the work, so a loop that is blocked fails the probes too."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    process = CollectorRegistry()
    ProcessCollector(registry=process)

    async def healthz(_: web.Request) -> web.Response:
        if why := stalled():
            log.error("%s", why)
        return web.Response(status=503 if why else 200, text=f"{why or 'ok'}\n")

    async def readyz(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ok\n")
        return web.Response(status=503, text="The API server has not answered yet.\n")

    async def expose(_: web.Request) -> web.Response:
        body = generate_latest(metrics.REGISTRY) + generate_latest(process)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", expose)])
    return app


@contextlib.asynccontextmanager
async def serving(app: web.Application, port: int) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, _every_address(), port).start()
        yield
    finally:
        await runner.cleanup()
