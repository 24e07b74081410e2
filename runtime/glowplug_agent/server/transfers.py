"""Sends the pod's compile caches to a sibling that has its key."""

import asyncio
import os
from collections.abc import Callable
from typing import IO

from aiohttp import web

from glowplug_agent.caches.offer import Offering

# More at once would share the pod's network with its users, and finish none sooner.
MAX_TRANSFERS = 4
# A sibling that takes longer for one slice loses its place.
SLICE_BYTES, SLICE_SECONDS = 4 << 20, 10.0


class Transfers:
    """`keep_open` lifts the age limit from a request's connection."""

    def __init__(self, offering: Offering, keep_open: Callable[[web.RequestHandler], None]) -> None:
        self._offering, self._keep_open = offering, keep_open
        self._running = 0

    async def send(self, request: web.Request) -> web.StreamResponse:
        if not self._offering.admits(request.headers.get("Authorization", "")):
            return web.Response(status=401, text="Only a sibling may fetch this pod's caches.\n")
        if self._running >= MAX_TRANSFERS:
            return web.Response(status=503, text="Busy with other transfers.\n")
        path = self._offering.path_of(request.match_info["digest"])
        try:
            file = path.open("rb") if path else None
        except OSError:
            file = None
        if file is None:
            return web.Response(status=404, text="This pod does not offer that archive.\n")
        self._keep_open(request.protocol)
        self._running += 1
        try:
            with file:
                return await _stream(request, file)
        finally:
            self._running -= 1


async def _stream(request: web.Request, file: IO[bytes]) -> web.StreamResponse:
    size, transport = os.fstat(file.fileno()).st_size, request.transport
    response = web.StreamResponse(headers={"Content-Type": "application/x-tar", "Content-Length": str(size)})
    response.force_close()
    if transport is None:
        return response
    try:
        await response.prepare(request)
        for offset in range(0, size, SLICE_BYTES):
            async with asyncio.timeout(SLICE_SECONDS):
                await asyncio.get_running_loop().sendfile(transport, file, offset, SLICE_BYTES)
    # asyncio raises RuntimeError for a connection that has closed between two slices.
    except (OSError, RuntimeError):
        transport.abort()
    return response
