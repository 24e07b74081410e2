"""Reads lists from the API server, and the agents through its pod proxy. It only ever sends GET."""

import asyncio
from typing import Any

import aiohttp

from glowplug_agent.api.names import PORT
from glowplug_agent.api.status import Status as Report
from glowplug_cli.api_server import LIST_SECONDS as LIST_SECONDS
from glowplug_cli.api_server import MAX_PAGE_BYTES as MAX_PAGE_BYTES
from glowplug_cli.api_server import ApiServer, clean
from glowplug_cli.api_server import ReadError as ReadError
from glowplug_cli.terminal import printable as printable
from glowplug_operator.api.types import Json
from glowplug_operator.controller.agent_scraper import MAX_BYTES, WrongPodError, parse_status
from glowplug_operator.kube.client import pages
from glowplug_operator.kube.cluster import PAGE_SIZE
from glowplug_operator.kube.credentials import Login

AGENT_SECONDS = 8
MAX_IN_FLIGHT = 16


def parse_report(body: bytes, uid: str | None = None) -> Report:
    """Parses `/status` for display. A report that names no pod is accepted for any `uid`."""
    try:
        return parse_status(body, () if uid is None else (uid, None), clean)
    except WrongPodError:
        raise ReadError("Another pod's agent answered. Try again.") from None
    except (ValueError, RecursionError):
        remedy = "If the agent is newer, upgrade this command"
        raise ReadError(f"Its agent's answer cannot be read. {remedy}.") from None


class Reader(ApiServer):
    """Reads lists and agents. The command's user sees each failure's message."""

    def __init__(self, login: Login) -> None:
        super().__init__(login)
        self._slots, self._failures_in_a_row = asyncio.Semaphore(MAX_IN_FLIGHT), 0

    async def _page(self, path: str, **query: Any) -> Json:
        remedy = "Give -n a namespace that you may read"
        return await self.call("GET", path, query, expected="items", if_forbidden=remedy)

    async def items(self, root: str, plural: str, namespace: str | None, **selectors: str) -> list[Json]:
        path = f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"
        listed = pages(self._page, path, **{"limit": PAGE_SIZE, **selectors})
        return [item async for page in listed for item in page["items"] or []]

    async def _get_status(self, path: str) -> tuple[int, bytes]:
        async with self._slots:
            # Behind a firewall every read would time out, which in a large cluster adds up to minutes.
            if self._failures_in_a_row >= MAX_IN_FLIGHT:
                raise ReadError(f"Its agent was not asked, since {MAX_IN_FLIGHT} in a row did not answer.")
            try:
                # An older agent ignores the query, and has neither.
                answer = await self.send("GET", path, {"history": "1", "load": "1"}, AGENT_SECONDS, MAX_BYTES)
            except (aiohttp.ClientError, TimeoutError):
                self._failures_in_a_row += 1
                return 0, b""
        self._failures_in_a_row = 0
        return answer

    async def agent(self, namespace: str, name: str, uid: str) -> Report:
        code, body = await self._get_status(f"/api/v1/namespaces/{namespace}/pods/{name}:{PORT}/proxy/status")
        if code == 403:
            raise ReadError("You may not read its agent.", code)
        if code != 200:
            remedy = f"If it is running, let the API server reach port {PORT} of the pod"
            raise ReadError(f"Its agent does not answer{f' ({code})' if code else ''}. {remedy}.", code)
        return parse_report(body, uid)
