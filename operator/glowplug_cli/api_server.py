"""Talks to the API server with the user's own credentials, and words each failure for that user."""

import asyncio
import dataclasses
import json
import urllib.request
from typing import Any

import aiohttp
from yarl import URL

from glowplug_cli.terminal import printable
from glowplug_operator.api.types import Json
from glowplug_operator.kube.client import Connection, TooLargeError
from glowplug_operator.kube.credentials import Login

LIST_SECONDS = 30
MAX_PAGE_BYTES = 256 << 20


class ReadError(Exception):
    """A request failed. `code` is the HTTP status, or 0. The message is one line, with the remedy."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


def clean(value: Any) -> Any:
    """Strips terminal control characters from every string, since a pod runs its user's code."""
    if isinstance(value, dict):
        return {printable(key): clean(item) for key, item in value.items()}
    if isinstance(value, list):
        return [clean(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def _proxy(login: Login) -> str | None:
    """Picks the proxy as kubectl does: the kubeconfig's, or else the environment's unless on loopback."""
    url = URL(login.host)
    is_local = url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host or "")
    return login.proxy or (None if is_local else urllib.request.getproxies().get(url.scheme))


class ApiServer:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._connection = Connection.for_login(dataclasses.replace(login, proxy=_proxy(login)))

    async def aclose(self) -> None:
        await self._connection.close()

    async def send(
        self, method: str, path: str, query: Json, seconds: float, limit: int, patch: Json | None = None
    ) -> tuple[int, bytes]:
        """Returns the answer's status and body. A time-out or a lost connection is the caller's to word."""
        media = "application/json" if patch is None else "application/merge-patch+json"
        try:
            async with asyncio.timeout(seconds):
                response, body = await self._connection.request(method, path, query, patch, media, limit)
        except TooLargeError:
            raise ReadError(f"The answer is larger than {limit >> 20} MiB.") from None
        return response.status, body

    async def call(
        self,
        method: str,
        path: str,
        query: Json,
        patch: Json | None = None,
        *,
        expected: str,
        if_forbidden: str,
    ) -> Json:
        """Returns a document that has the key `expected`. `if_forbidden` is the remedy for a 403."""
        where = f"The API server of context {self._login.context}"
        try:
            code, body = await self.send(method, path, query, LIST_SECONDS, MAX_PAGE_BYTES, patch)
        except (aiohttp.ClientError, TimeoutError) as error:
            untrusted = isinstance(error, aiohttp.ClientSSLError)
            what = "has a certificate that is not trusted" if untrusted else "does not answer"
            raise ReadError(f"{where} {what} at {self._login.host}. Try `kubectl cluster-info`.") from None
        if code == 401:
            raise ReadError(f"{where} refused your credentials. Log in again.", code)
        try:
            document: Json = clean(json.loads(body))
            if code == 200 and expected in document:
                return document
            why = str(document["message"]).rstrip(".")
        except (ValueError, LookupError, TypeError):
            why = f"{where} answered {code}, with no {expected}"
        raise ReadError(f"{why}. {if_forbidden if code == 403 else 'Try `kubectl cluster-info`'}.", code)
