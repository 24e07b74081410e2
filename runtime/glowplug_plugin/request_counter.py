"""Counts an API server's open requests, so that a drain knows when they have ended."""

from collections.abc import Awaitable, Callable
from typing import Any

Asgi = Callable[[Any, Any, Any], Awaitable[None]]


class RequestCounter:
    """ASGI middleware that counts the requests in flight (`open`) and ever received (`begun`)."""

    def __init__(self) -> None:
        self.open = self.begun = 0
        self.draining = False

    def middleware(self, app: Asgi) -> Asgi:
        async def counted(scope: Any, receive: Any, send: Any) -> None:
            # Probes and scrapes never stop, and must not keep a drain waiting.
            if scope["type"] == "lifespan" or scope.get("method") in ("GET", "HEAD"):
                return await app(scope, receive, send)
            self.open += 1
            self.begun += 1
            try:
                await app(scope, receive, _closing(send) if self.draining else send)
            finally:
                self.open -= 1

        return counted


def _closing(send: Any) -> Any:
    """Adds `Connection: close`. Otherwise a pooled client keeps sending to a pod that left the Service."""

    async def closing(message: Any) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
        await send(message)

    return closing
