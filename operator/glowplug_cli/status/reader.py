"""Reads lists from the API server, and the agents through its pod proxy. It only ever sends GET."""

import asyncio
import dataclasses
import json
import urllib.request
from typing import Any

import aiohttp
from yarl import URL

from glowplug_agent.api.names import PORT
from glowplug_agent.api.status import Status as Report
from glowplug_cli.terminal import printable
from glowplug_operator.api.types import Json
from glowplug_operator.controller.agent_scraper import MAX_BYTES, WrongPodError, parse_status
from glowplug_operator.kube.client import Connection, TooLargeError, pages
from glowplug_operator.kube.cluster import PAGE_SIZE
from glowplug_operator.kube.credentials import Login

LIST_SECONDS = 30
AGENT_SECONDS = 8
MAX_IN_FLIGHT = 16
MAX_PAGE_BYTES = 256 << 20


class ReadError(Exception):
    """A read failed. `code` is the HTTP status, or 0. The message is one line, with the remedy."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


def _clean(value: Any) -> Any:
    """Strips terminal control characters from every string, since a pod runs its user's code."""
    if isinstance(value, dict):
        return {printable(key): _clean(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_clean(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def parse_report(body: bytes, uid: str | None = None) -> Report:
    """Parses `/status` for display. A report that names no pod is accepted for any `uid`."""
    try:
        return parse_status(body, () if uid is None else (uid, None), _clean)
    except WrongPodError:
        raise ReadError("Another pod's agent answered. Try again.") from None
    except (ValueError, RecursionError):
        remedy = "If the agent is newer, upgrade this command"
        raise ReadError(f"Its agent's answer cannot be read. {remedy}.") from None


def _proxy(login: Login) -> str | None:
    """Picks the proxy as kubectl does: the kubeconfig's, or else the environment's unless on loopback."""
    url = URL(login.host)
    is_local = url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or "")
    return login.proxy or (None if is_local else urllib.request.getproxies().get(url.scheme))


class Reader:
    """Reads through a Connection, and words each failure for the command's user."""

    def __init__(self, login: Login) -> None:
        self._login, self._slots = login, asyncio.Semaphore(MAX_IN_FLIGHT)
        self._failures_in_a_row = 0
        self._connection = Connection.for_login(dataclasses.replace(login, proxy=_proxy(login)))

    async def aclose(self) -> None:
        await self._connection.close()

    async def _get(self, path: str, query: Json, seconds: float, limit: int) -> tuple[int, bytes]:
        try:
            async with asyncio.timeout(seconds):
                response, body = await self._connection.request("GET", path, query, limit=limit)
        except TooLargeError:
            raise ReadError(f"The answer is larger than {limit >> 20} MiB.") from None
        return response.status, body

    async def _page(self, path: str, **query: Any) -> Json:
        where = f"The API server of context {self._login.context}"
        try:
            code, body = await self._get(path, query, LIST_SECONDS, MAX_PAGE_BYTES)
        except (aiohttp.ClientError, TimeoutError) as error:
            untrusted = isinstance(error, aiohttp.ClientSSLError)
            what = "has a certificate that is not trusted" if untrusted else "does not answer"
            raise ReadError(f"{where} {what} at {self._login.host}. Try `kubectl cluster-info`.") from None
        if code == 401:
            raise ReadError(f"{where} refused your credentials. Log in again.", code)
        try:
            page: Json = _clean(json.loads(body))
            if code == 200 and "items" in page:
                return page
            why = str(page["message"]).rstrip(".")
        except (ValueError, LookupError, TypeError):
            why = f"{where} answered {code}, with no list"
        remedy = "Give -n a namespace that you may read" if code == 403 else "Try `kubectl cluster-info`"
        raise ReadError(f"{why}. {remedy}.", code)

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
                # An older agent ignores the query, and has no history.
                answer = await self._get(path, {"history": "1"}, AGENT_SECONDS, MAX_BYTES)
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
