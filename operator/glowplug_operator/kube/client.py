"""The API server's client, for both the operator and `glowplug status`."""

import asyncio
import functools
import json
import logging
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from math import inf
from typing import Any, Self
from urllib.request import getproxies

import aiohttp
from kubernetes.aio.client import ApiClient, Configuration

from glowplug_operator.api.types import Json
from glowplug_operator.kube.credentials import Login, LoginError, log_in

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
MAX_IN_FLIGHT = 16
ATTEMPTS = 4
MAX_RETRY_AFTER_SECONDS = 10
# The least time between logins. A login may run a credential plugin, and many requests get 401 at once.
LOGIN_GAP_SECONDS = 1.0
_JSON = "application/json"


class ClusterError(Exception):
    """A request failed. `code` is its HTTP status, or 0 if there was no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class TooLargeError(ValueError):
    """A response's body is over the limit."""


async def read_body(response: aiohttp.ClientResponse, limit: float = inf) -> bytes:
    """Reads a response's body, and stops as soon as it is over `limit` bytes."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise TooLargeError(f"more than {limit} bytes")
    return bytes(body)


async def pages(get_page: Callable[..., Awaitable[Json]], path: str, **query: Any) -> AsyncIterator[Json]:
    """Yields each page of a list, which it fetches with `get_page(path, **query)`."""
    while True:
        yield (page := await get_page(path, **query))
        if not (token := page.get("metadata", {}).get("continue")):
            return
        query["continue"] = token


async def load_credentials() -> Configuration:
    """Loads the operator's credentials. A failure suggests a remedy that needs none of kubectl's flags."""
    try:
        return (await log_in(None, None, as_operator=True)).settings
    except LoginError as error:
        message = f"No usable credentials. {error.problem}. Set KUBECONFIG, or run in a pod."
        raise ClusterError(0, message) from None


def _retry_after(code: int, header: str, data: bytes) -> int | None:
    """Returns the seconds to wait if the request was throttled. An eviction that a PDB forbids is 429 too."""
    if code != 429 or not header.isdecimal() or b'"DisruptionBudget"' in data:
        return None
    return min(int(header), MAX_RETRY_AFTER_SECONDS)


def _decode(what: str, code: int, data: bytes) -> Json:
    try:
        answer = json.loads(data)
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise ClusterError(code, f"{what}: HTTP {code}{', not JSON' if code < 300 else ''}")
    if code >= 300:
        raise ClusterError(code, answer.get("message", f"HTTP {code}"))
    return answer


class Connection:
    """Sends requests to one API server, as plain dicts: the library's typed models cost 30 MiB and time."""

    def __init__(self, settings: Configuration, **session_options: Any) -> None:
        self.settings = settings
        self.may_write: Callable[[], bool] = lambda: True
        # When a request last ended, in success or failure.
        self.active_at = -inf
        # `trust_env` takes each request to a thread and back, twice, so it is on only if a proxy is set.
        self._options: Json = {"trust_env": bool(getproxies().keys() & {"http", "https"})} | session_options
        self._client, self._follows_redirects = ApiClient(settings), True
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)
        self._login, self._logged_in_at = asyncio.Lock(), -inf

    @classmethod
    def for_login(cls, login: Login) -> Self:
        """Connects with exactly the login's token and proxy. It ignores redirects and cookies from pods."""
        token = {"BearerToken": login.authorization} if login.authorization else {}
        settings = Configuration(login.host, token, proxy=login.proxy, tls_server_name=login.server_name)
        connection = cls(settings, trust_env=False, cookie_jar=aiohttp.DummyCookieJar())
        connection._client.rest_client.ssl_context, connection._follows_redirects = login.tls, False
        return connection

    @classmethod
    async def open(cls) -> Self:
        return cls(await load_credentials())

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        """The HTTP session. The library only builds the requests, since its own always follows redirects."""
        connector = aiohttp.TCPConnector(ssl=self.tls)
        return aiohttp.ClientSession(connector=connector, read_bufsize=1 << 21, **self._options)

    async def close(self) -> None:
        await self._session.close()

    @property
    def tls(self) -> ssl.SSLContext:
        return self._client.rest_client.ssl_context

    async def authorization(self) -> str | None:
        return await self.settings.get_api_key_with_prefix("BearerToken", "authorization")

    async def log_in_again(self) -> None:
        """Reloads the token. The library reads a kubeconfig's only once, and a pod's once a minute."""
        async with self._login:
            if time.monotonic() - self._logged_in_at < LOGIN_GAP_SECONDS:
                return
            try:
                fresh = await load_credentials()
            except ClusterError as error:
                # The file may be half written, so the old token stays.
                log.warning("The token cannot be reloaded: %s", error)
            else:
                # After `kubectl config use-context`, the token is another cluster's.
                if fresh.host == self.settings.host:
                    self.settings.api_key.update(fresh.api_key)
                    self.settings.refresh_api_key_hook = fresh.refresh_api_key_hook
            self._logged_in_at = time.monotonic()

    async def request(
        self, method: str, path: str, query: Json, body: Any = None, media: str = _JSON, limit: float = inf
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """Sends one request, and reads at most `limit` bytes. Time-outs and errors are the caller's job."""
        _, url, headers, content, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": _JSON, "Content-Type": media},
            body=body,
            auth_settings=["BearerToken"],
        )
        async with self._session.request(
            method,
            url,
            headers=headers,
            data=content if isinstance(content, bytes | None) else json.dumps(content),
            allow_redirects=self._follows_redirects,
            proxy=self.settings.proxy,
            proxy_headers=self.settings.proxy_headers,
            server_hostname=self.settings.tls_server_name or None,
        ) as response:
            return response, await read_body(response, limit)

    async def _send(
        self, method: str, path: str, body: Json | bytes | None, media: str, query: Json
    ) -> tuple[int, str, bytes]:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                response, data = await self.request(method, path, query, body, media)
        except (aiohttp.ClientError, TimeoutError) as error:
            why = str(error) or "timed out"
            raise ClusterError(0, f"The API server at {self.settings.host} does not answer: {why}") from None
        if response.status == 401:
            await self.log_in_again()
        return response.status, response.headers.get("Retry-After", ""), data

    async def call(
        self, method: str, path: str, body: Json | bytes | None = None, media: str = _JSON, **query: Any
    ) -> Json:
        """Sends a request, and retries it when throttled or after a 401. Only the leader may write."""
        # A throttled request keeps its slot while it waits, which slows the others down too.
        async with self._slots:
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    if method != "GET" and not self.may_write():
                        raise ClusterError(0, "This replica no longer holds the Lease.")
                    code, retry_after, data = await self._send(method, path, body, media, query)
                finally:
                    self.active_at = time.monotonic()
                delay = 0 if code == 401 and attempt == 1 else _retry_after(code, retry_after, data)
                if delay is None or attempt == ATTEMPTS:
                    break
                await asyncio.sleep(delay)
        return _decode(f"{method} {path}", code, data)

    async def call_at_once(self, method: str, path: str, body: Json | None = None) -> Json:
        """Sends a request with no queueing, retry or leadership check, as leader election needs."""
        code, _, data = await self._send(method, path, body, _JSON, {})
        return _decode(f"{method} {path}", code, data)
