"""HTTP to an engine: the pod's own, or the one that `glowplug check` is given."""

import asyncio
import contextlib
import json
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import aiohttp

from glowplug_agent.engine import answers
from glowplug_agent.engine.redact import excerpt, redact
from glowplug_agent.engine.uploads import Upload, form
from glowplug_plugin.channel import OWN_ID

T = TypeVar("T")

# vLLM's answers to a request that this model or these flags do not offer.
REFUSALS = {400, 404, 405, 410, 422, 501}
# Those that mean that nobody can use the route.
CLOSED = {404, 405, 410, 501}
# A key or a middleware keeps us out, and perhaps not the users.
DENIALS = {401, 403}
# vLLM's queue is full, which requests from outside can cause.
BUSY = {429, 503}
BUSY_PAUSES = (0.1, 0.2, 0.5, 1, 2, 4, 8)
_STREAM_CODE = re.compile(rb'"code": ?(\d{3})')
_USAGE = re.compile(rb'"(completion_tokens|output_tokens|total_tokens)": ?(\d+)')
_STREAM_ERROR = re.compile(rb'data: ?(\{"error".*)')
# A stream has no `usage` unless the request asks for it, but an answer that ended has a token.
_ENDED = re.compile(rb'"finish_reason": ?"(stop|length|tool_calls)"')
# The speech routes count seconds, and no tokens.
_TRANSCRIPT = re.compile(rb'"text": ?"')
_OVERLAP = 64
# A thousand answers may arrive at once, and each is buffered by the kernel and again by us.
_RECEIVE_BYTES = 16 << 10
_ERROR_BYTES = 1 << 16
# For each of the two texts that a wrong answer's message quotes. A condition has room for 1,024 bytes.
_QUOTE_BYTES = 160


class Route(NamedTuple):
    """One API server's base URL, and the headers that choose a core behind it."""

    url: str
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Address:
    """An engine's base URL, its API key, and other headers that it wants. Both of those are secret."""

    url: str
    api_key: str = field(default="", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    # The URL of each engine core, where each has an API server of its own.
    core_urls: tuple[str, ...] = field(default=(), repr=False)
    # Otherwise a header chooses the core, and this is its value for the first one.
    first_rank: int = field(default=0, repr=False)
    # What a built-in request tells the engine's KV connector.
    kv_transfer_params: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def routes(self, core: int | None) -> list[Route]:
        """Where a request for that core goes. With None, any core will do, but each URL has to be asked."""
        if core is None:
            return [Route(url, {}) for url in self.core_urls or [self.url]]
        if self.core_urls:
            return [Route(self.core_urls[core], {})]
        return [Route(self.url, {"X-data-parallel-rank": str(self.first_rank + core)})]


@dataclass(frozen=True)
class Request:
    """What to post to one of the engine's routes: JSON or, with a `file`, a form."""

    path: str
    body: Mapping[str, Any]
    # Where a user's request came from. Ours have no origin, and are kept out of the prefix cache.
    origin: str = ""
    # Sent in its place, one after another, for as long as the engine refuses.
    fallbacks: tuple["Request", ...] = ()
    # The engine only encodes its prompt, and generates nothing whatever the body asks for.
    encodes: bool = False
    file: Upload | None = None
    # A part of its id, by which the plugin knows it in a batch.
    tag: str = ""
    # What the generated text of each choice must hold. Whoever reuses the request clears it.
    expect: str = ""

    @property
    def generates(self) -> bool:
        return "max_tokens" in self.body or "max_output_tokens" in self.body


class RequestError(Exception):
    """A request failed. `status` is None if there was no answer at all."""

    def __init__(self, message: str, status: int | None = None, cause: Exception | None = None) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause

    @property
    def is_refusal(self) -> bool:
        return self.status in REFUSALS

    @property
    def is_closed_route(self) -> bool:
        return self.status in CLOSED

    @property
    def is_denial(self) -> bool:
        return self.status in DENIALS


class WrongAnswerError(RequestError):
    """An answer lacks what its request expects. `remedy` is a sentence for the user."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, 200)
        self.remedy = remedy


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Calls `attempt`, and retries with back-off while the engine's queue is full."""
    for pause in BUSY_PAUSES:
        try:
            return await attempt()
        except RequestError as error:
            if error.status not in BUSY:
                raise
        await asyncio.sleep(pause)
    return await attempt()


def _small_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BYTES)
    return made


def _in_pod_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # The certificate names the Service, not this address, and the traffic never leaves the pod.
        # A new connection for each request is what spreads them over several API servers.
        connector=aiohttp.TCPConnector(ssl=False, force_close=True, limit=0, socket_factory=_small_socket),
        timeout=aiohttp.ClientTimeout(total=None),
        read_bufsize=_RECEIVE_BYTES,
    )


class Client:
    """Sends requests to one engine. The default session checks no certificate, so it is only for the pod."""

    def __init__(self, address: Address, session: aiohttp.ClientSession | None = None) -> None:
        self._address = address
        self._session = session or _in_pod_session()
        self._secrets = [address.api_key, *address.headers.values()]
        self._reading_turn = asyncio.Lock()
        if address.api_key:
            self._session.headers["Authorization"] = f"Bearer {address.api_key}"
        # Names match in any case, so the user's own Authorization replaces the key's.
        # A value from a Secret often ends in a newline, which no header can hold.
        self._session.headers.update({name: value.strip() for name, value in address.headers.items()})

    async def aclose(self) -> None:
        await self._session.close()

    async def get(self, path: str) -> str:
        """Returns the first server's page, once each server has answered."""
        return (await self._on_routes(None, partial(self._get, path)))[0]

    async def _get(self, path: str, route: Route) -> str:
        async with self._open("GET", route.url + path, path) as response:
            return await response.text()

    async def send(self, request: Request, engine: int | None = None) -> int:
        """Posts, and returns how many tokens were generated or, by a pooling model, taken in."""
        return sum(await self._on_routes(engine, partial(self._send_first_accepted, request)))

    async def _on_routes(self, core: int | None, ask: Callable[[Route], Awaitable[T]]) -> list[T]:
        routes = self._address.routes(core)
        if len(routes) == 1:
            return [await ask(routes[0])]
        # One server's error must not cut short another's request, which may be loading an adapter.
        answers = await asyncio.gather(*map(ask, routes), return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return cast(list[T], answers)

    async def _send_first_accepted(self, request: Request, route: Route) -> int:
        *earlier, last = request, *request.fallbacks
        for each in earlier:
            try:
                return await self._send(each, route)
            except RequestError as error:
                if not (error.is_refusal or error.is_denial):
                    raise
        return await self._send(last, route)

    async def _send(self, request: Request, route: Route) -> int:
        async with self._post(request, route) as response, self._checking(request, response) as reader:
            usage: dict[bytes, bytes] = {}
            window, ended = b"", False
            # An answer with logprobs can run to megabytes, so it is scanned and not kept.
            async for chunk in response.content.iter_any():
                window = window[-_OVERLAP:] + chunk
                await self._check_stream(request, window, response)
                usage.update(_USAGE.findall(window))
                ended = ended or bool(_ENDED.search(window) or (request.file and _TRANSCRIPT.search(window)))
                if reader:
                    await reader.feed(chunk)
        tokens = int(usage.get(b"completion_tokens") or usage.get(b"output_tokens") or ended or bool(reader))
        if request.encodes or not request.generates:
            tokens = tokens or int(usage.get(b"total_tokens", 0))
        # A user's request may be for a route that counts none, such as /tokenize.
        if not tokens and not request.origin:
            raise RequestError(f"{request.path} answered without a single token", 200)
        return tokens

    @contextlib.asynccontextmanager
    async def _checking(
        self, request: Request, response: aiohttp.ClientResponse
    ) -> AsyncIterator[answers.Reader | None]:
        """Yields a reader if the request expects something, and then judges what the block fed to it."""
        if not request.expect:
            yield None
            return
        is_json, name = response.content_type == "application/json", _name_of(request)
        is_stream = response.content_type == "text/event-stream" or (
            request.body.get("stream") is True and not is_json
        )
        reader = answers.Reader(
            request.expect,
            self._reading_turn,
            is_stream=is_stream,
            may_be_plain=bool(request.file) and not is_json,
        )
        try:
            with contextlib.closing(reader):
                yield reader
                reader.finish()
        except answers.TooLargeError:
            raise WrongAnswerError(
                f"{name} answered with over {answers.MAX_DOCUMENT_BYTES >> 20} MiB, too much for `expect`",
                "Ask for fewer tokens or logprobs in that request.",
            ) from None
        if reader.error:
            raise RequestError(f"{name}: {self._reason(json.dumps(reader.error).encode())}", 500)
        if wrong := reader.wrong_choice():
            raise self._wrong_answer(request, *wrong, several=len(reader.choices) > 1)

    def _wrong_answer(
        self, request: Request, index: int, choice: answers.Choice, *, several: bool
    ) -> WrongAnswerError:
        quote = partial(excerpt, secrets=self._secrets, max_bytes=_QUOTE_BYTES)
        which = f"choice {index}" if several else "its answer"
        got, remedy = "has no text", "raise the request's limit on tokens, which reasoning can use up"
        if choice.start.strip():
            got = f'is "{quote(choice.start, is_cut=choice.is_cut)}"'
            remedy = "correct `expect.contains`, or raise the request's limit on tokens"
        if request.body.get("temperature") not in (0, "0"):
            remedy += ". Unless `temperature` is 0, the answer is a matter of chance"
        return WrongAnswerError(
            f'{_name_of(request)} expects "{quote(request.expect)}", but {which} {got}',
            f"Check the model, its revision and vLLM's flags. If they are right, {remedy}.",
        )

    @contextlib.asynccontextmanager
    async def holding(self, request: Request, engine: int | None = None) -> AsyncIterator[None]:
        """Keeps a streamed request running, from its first token to the end of the block."""
        async with self._post(request, self._address.routes(engine)[0]) as response:
            await self._check_stream(request, await response.content.readany(), response)
            drain = asyncio.create_task(_discard(response))
            try:
                yield
            finally:
                drain.cancel()
                response.close()

    async def _check_stream(self, request: Request, data: bytes, response: aiohttp.ClientResponse) -> None:
        if found := _STREAM_ERROR.search(data):
            error, ended, _ = data[found.start(1) :].partition(b"\n")
            error += b"" if ended else (await _start_of(response)).partition(b"\n")[0]
            # vLLM checks a streamed request's options only after it has sent the 200.
            code = _STREAM_CODE.search(error)
            reason = f"{request.origin or request.path}: {self._reason(error)}"
            raise RequestError(reason, int(code[1]) if code else 500)

    def _post(
        self, request: Request, route: Route
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        body, headers = request.body, dict(route.headers)
        if not request.origin:
            body = {"cache_salt": secrets.token_hex(8), **body}
            headers["X-Request-Id"] = OWN_ID + request.tag + secrets.token_hex(8)
            # Only the routes that generate from JSON pass these on.
            if self._address.kv_transfer_params and request.generates and not request.file:
                body["kv_transfer_params"] = dict(self._address.kv_transfer_params)
        content = {"data": form(body, request.file)} if request.file else {"json": body}
        return self._open("POST", route.url + request.path, _name_of(request), headers=headers, **content)

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, url: str, name: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                if response.status >= 300:
                    reason = self._reason(await _start_of(response))
                    raise RequestError(f"{name} answered {response.status}: {reason}", response.status)
                yield response
        except aiohttp.ClientError as error:
            raise RequestError(f"{name} got no answer ({type(error).__name__})", cause=error) from None

    def _reason(self, body: bytes) -> str:
        reason: Any = body.decode(errors="replace")
        with contextlib.suppress(ValueError):
            reason = json.loads(reason)
        for key in ("error", "message", "detail"):
            if isinstance(reason, dict):
                reason = reason.get(key, reason)
        text = redact(str(reason), self._secrets)
        return " ".join(text.split())[:240].rstrip(".")


def _name_of(request: Request) -> str:
    return f"{request.origin} ({request.path})" if request.origin else request.path


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    """Reads past the first packet, which may end in the middle of a secret."""
    try:
        return await response.content.readexactly(_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial


async def _discard(response: aiohttp.ClientResponse) -> None:
    with contextlib.suppress(aiohttp.ClientError):
        while await response.content.readany():
            pass
