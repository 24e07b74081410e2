"""Asks a running vLLM what the plugin cannot tell: whether it says it is healthy, and can be reached."""

import asyncio
import contextlib
import os
import time
from http import HTTPStatus

from glowplug_agent.api import names
from glowplug_agent.engine.discovery import Boot, Boots
from glowplug_agent.engine.http import Client, RequestError

POLL_SECONDS = 2.0
ANSWER_SECONDS = 5.0
# Three answers in a row, as a readiness probe would wait for.
FAILURES = 3


class Health:
    """Polls `/health`, which fails when the engine is dead but its processes live on."""

    def __init__(self, boots: Boots) -> None:
        self._boots = boots
        self._boot: str | None = None
        self._failures, self._failing_since = 0, 0.0
        # Why the Service cannot reach this boot. None until that has been tried.
        self._unreachable: str | None = None

    def _is_current(self) -> bool:
        boot = self._boots.current()
        return boot is not None and boot.id == self._boot

    @property
    def failing_seconds(self) -> float:
        """How long `/health` has answered 503, or 0 if it does not."""
        failing = self._failures >= FAILURES and self._is_current()
        return time.monotonic() - self._failing_since if failing else 0

    @property
    def warnings(self) -> list[str]:
        return [self._unreachable] if self._unreachable and self._is_current() else []

    async def watch(self) -> None:
        while True:
            if (boot := self._boots.current()) and not boot.headless:
                if boot.id != self._boot:
                    self._boot, self._failures, self._unreachable = boot.id, 0, None
                # No answer is a busy or a hung engine, which is for the hang detector to tell.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(ANSWER_SECONDS):
                        await self._poll(boot)
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self, boot: Boot) -> None:
        status: int | None = HTTPStatus.OK
        async with contextlib.aclosing(Client(boot.address)) as client:
            try:
                await client.get("/health")
            except RequestError as error:
                status = error.status
        if status is None:
            return
        if not self._failures:
            self._failing_since = time.monotonic()
        # Any other error is a middleware's, and says nothing of the engine.
        self._failures = self._failures + 1 if status == HTTPStatus.SERVICE_UNAVAILABLE else 0
        if self._unreachable is None and boot.listeners:
            # `vllm-rs serve` listens on loopback unless it is told otherwise.
            remedy = "Remove `--host`" if boot.settings else "Set `--host` to 0.0.0.0, or to :: for IPv6"
            self._unreachable = await _why_unreachable(boot.listeners[0].port, remedy)


async def _why_unreachable(port: int, remedy: str) -> str:
    """Connects to the pod's primary address, as a Service would."""
    address = os.environ.get(names.POD_IPS_ENV, "").partition(",")[0]
    if not address:
        return ""
    try:
        _, writer = await asyncio.open_connection(address, port)
    except OSError:
        # Without the address, so that the warnings of several pods are one.
        return (
            f"vLLM takes no connection on port {port} of the pod's {'IPv6' if ':' in address else 'IPv4'} "
            f"address, so a Service cannot reach it. {remedy}, or declare the port of your proxy."
        )
    writer.close()
    return ""
