"""The server that is checked: its address, its certificate, and how long it takes to answer."""

import asyncio
import contextlib
import json
import re
import ssl
import time
from collections.abc import Iterator
from dataclasses import replace

import aiohttp
from yarl import URL

from glowplug_agent.api.names import API_KEY_ENV
from glowplug_agent.engine import kv_stores
from glowplug_agent.engine.http import BUSY, Address, Client, Request, RequestError
from glowplug_agent.engine.vllm_metrics import read_metrics

CONNECT_SECONDS = 10
# vLLM closes a connection that has been idle for 5 s.
IDLE_SECONDS = 3


class CheckError(Exception):
    """The check cannot go on. The message is one line, with the remedy."""


def address_of(text: str, key: str) -> Address:
    """Checks the user's URL and key. No error repeats the URL, which may hold a password."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or re.search(r"\s", text):
        raise CheckError("URL should be the server's address, such as http://localhost:8000.")
    if url.user or url.password or url.query_string:
        raise CheckError(f"URL should hold no user, password or query. Put the key in {API_KEY_ENV}.")
    if not re.fullmatch(r"[ -~]*", key := key.strip()):
        raise CheckError(f"{API_KEY_ENV} holds a character that a header cannot. Set it to the bare key.")
    if key and "://" not in text and url.host not in ("localhost", "127.0.0.1", "::1"):
        raise CheckError(
            f"URL should begin with https:// or http://, since {API_KEY_ENV} would be sent to it."
        )
    # People paste a client's base URL, or the route that they call.
    root = re.sub(r"(/v1(/(models|completions|chat/completions|embeddings))?)?/*$", "", url.raw_path, count=1)
    return Address(f"{url.origin()}{root}", key)


def trust(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise CheckError(f"--ca-file {ca_file} holds no certificate. Give a PEM file.") from None
    except OSError as error:
        raise CheckError(f"--ca-file {ca_file}: {error.strerror}.") from None


def _unreachable(url: str, cause: Exception | None) -> str:
    if isinstance(cause, aiohttp.ClientConnectorCertificateError):
        why = str(getattr(cause.certificate_error, "verify_message", "not valid")).rstrip(".")
        return (
            f"The certificate of {url} is not trusted ({why}). Use the name in it, and its CA as --ca-file."
        )
    if isinstance(cause, aiohttp.ClientSSLError):
        return f"{url} does not speak TLS as expected. Try http://."
    if isinstance(cause, aiohttp.ClientConnectorDNSError):
        return f"The host of {url} is not known. Check its spelling, or use `kubectl port-forward`."
    if isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return f"Nothing answers at {url}. Check the port, and that vLLM has finished starting."
    return f"{url} broke off its answer. See the server's log, and check whether it needs https://."


class Server:
    """One connection, kept open, so that a Service sends every request to the same pod."""

    def __init__(self, address: Address, tls: ssl.SSLContext, timeout: float) -> None:
        self._address, self._timeout, self._began = address, timeout, 0.0
        trace = aiohttp.TraceConfig()
        # If the server does close it, the name look-up and the handshakes of the next are not counted.
        trace.on_connection_create_end.append(self._begin)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=1, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
            trace_configs=[trace],
        )
        self._client = Client(address, self._session)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _begin(self, *_: object) -> None:
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def _stopping(self, route: str) -> Iterator[None]:
        """Ends the check at an error that more requests would only repeat, or make worse."""
        url = self._address.url
        try:
            yield
        except RequestError as error:
            if error.status is None:
                raise CheckError(_unreachable(url, error.cause)) from None
            if error.status == 401:
                what = "refused the key" if self._address.api_key else "needs a key"
                raise CheckError(f"{url} {what} ({error.status}). Set {API_KEY_ENV} to its key.") from None
            if error.status in BUSY:
                raise CheckError(f"{url} is busy or not ready ({error.status}). Try again later.") from None
            raise
        except TimeoutError:
            raise CheckError(
                f"{route} got no answer in {self._timeout:g} s. The server may be asleep, overloaded or "
                "still compiling. Raise --timeout."
            ) from None

    async def model(self, wanted: str | None) -> str:
        """Returns the model to use: `wanted` if it is served, and by default the first base model."""
        try:
            with self._stopping("/v1/models"):
                async with asyncio.timeout(self._timeout):
                    listed = json.loads(await self._client.get("/v1/models"))["data"]
            served = [
                str(model["id"]) for model in sorted(listed, key=lambda model: bool(model.get("parent")))
            ]
            first = served[0]
        except (RequestError, ValueError, LookupError, TypeError, AttributeError) as error:
            if wanted:
                return wanted
            code = f" (it answered {error.status})" if isinstance(error, RequestError) else ""
            remedy = "Check the URL and the key, or give --model"
            raise CheckError(f"{self._address.url}/v1/models lists no model{code}. {remedy}.") from None
        if wanted and wanted not in served:
            raise CheckError(
                f"The server has no model {wanted}. Give --model one of: {', '.join(served[:8])}."
            )
        return wanted or first

    async def _metrics(self) -> str:
        with contextlib.suppress(RequestError, TimeoutError, ValueError):
            async with asyncio.timeout(CONNECT_SECONDS):
                return await self._client.get("/metrics")
        return ""

    async def spare_kv_store(self) -> None:
        """Keeps the later requests out of a KV store that shows in vLLM's metrics."""
        opt_out = kv_stores.opt_out(kv_stores.connectors_in(await self._metrics()))
        self._client = Client(replace(self._address, kv_transfer_params=opt_out), self._session)

    async def may_speculate(self) -> bool:
        """True unless vLLM's metrics show that speculative decoding is off."""
        page = await self._metrics()
        if read_metrics(page, "vllm:num_requests_running"):
            return bool(read_metrics(page, "vllm:spec_decode"))
        return True

    async def time(self, request: Request) -> float:
        """Sends a request, and returns the milliseconds to the end of its answer."""
        with self._stopping(request.path):
            async with asyncio.timeout(self._timeout):
                await self._begin()
                await self._client.send(request)
        return (time.perf_counter() - self._began) * 1000
