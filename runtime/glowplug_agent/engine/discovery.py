"""Tells whether an engine is running, which boot of it that is, and where it listens."""

import asyncio
import contextlib
import hashlib
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prometheus_client.utils import floatToGoString

from glowplug_agent.api.unwarmable import Obstacle, Outcome
from glowplug_agent.engine import kv_stores
from glowplug_agent.engine.http import Address, Client, RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.engine.plugin_reports import Listener, RustReport, ServerReport, Settings
from glowplug_agent.engine.vllm_metrics import read_metrics

# Several times the plugin's wait between two tries to connect.
GRACE_SECONDS = 3.0
POLL_SECONDS = 1.0
_STARTED = "process_start_time_seconds"


@dataclass(frozen=True)
class Boot:
    """One run of vLLM, from its start to its exit. A restart gives a new id."""

    id: str
    address: Address
    # None if the plugin did not load in the API server.
    settings: Settings | None = None
    # Why it will have no API server that the agent can use, such as `--grpc`.
    obstacle: Obstacle | None = None
    # How each API server listens, Python's or Rust's, in the order of their ports.
    listeners: Sequence[Listener] = ()

    @property
    def headless(self) -> bool:
        """Whether its API server is in another pod."""
        return not self.address.url

    @property
    def refused_flag(self) -> str:
        """The flag under which its warm-up must fail, if it has one."""
        return self.listeners[0].refused_flag if self.listeners else ""


def address_of(settings: Listener) -> Address:
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    host = f"[{host}]" if ":" in host else host
    scheme = "https" if settings.tls else "http"
    key = settings.api_key.get_secret_value()
    return Address(f"{scheme}://{host}:{settings.port}", key, first_rank=settings.first_rank)


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


class Boots:
    """Finds the current boot from the plugin's reports, or else by polling the `fallback` address."""

    def __init__(
        self, members: EngineProcesses, fallback: Address | None, headers: Mapping[str, str] | None = None
    ) -> None:
        self._processes, self._headers = members, headers or {}
        self._fallback = fallback and replace(fallback, headers=self._headers)
        self._without_plugin: Boot | None = None
        self._first_seen = ("", 0.0)
        # The last boot whose Rust front end has answered.
        self._answered = ""

    def _boot_of(self, reports: Sequence[ServerReport | RustReport]) -> Boot:
        listeners = sorted((report.settings for report in reports), key=lambda listener: listener.port)
        first, urls = listeners[0], tuple(address_of(listener).url for listener in listeners)
        settings = first if isinstance(first, Settings) else None
        connectors = [each for core in self._processes.cores for each in core.connectors]
        address = replace(
            address_of(first),
            headers=self._headers,
            core_urls=urls if first.ports > 1 else (),
            kv_transfer_params=kv_stores.opt_out(settings.connectors if settings else connectors),
        )
        return Boot(_digest(*sorted(report.id for report in reports)), address, settings, None, listeners)

    def _rust_boot(self) -> Boot | None:
        """The boot of the Rust front ends, once each is reported. That is long before they listen."""
        reports = self._processes.rust_servers
        return self._boot_of(reports) if reports and len(reports) >= reports[0].settings.ports else None

    def _serving_rust_boot(self) -> Boot | None:
        boot = self._rust_boot()
        # Its report does not say how many processes are to come. Only an agent that starts late waits here.
        if boot is None or not self._has_waited_for(boot):
            return None
        # One that the agent cannot reach never answers, and its warm-up says why.
        return boot if boot.id == self._answered or (boot.refused_flag and self._processes.workers) else None

    def _has_waited_for(self, boot: Boot) -> bool:
        """Whether all of its processes have had the time to connect."""
        if self._first_seen[0] != boot.id:
            self._first_seen = (boot.id, time.monotonic())
        return time.monotonic() - self._first_seen[1] > GRACE_SECONDS

    def current(self) -> Boot | None:
        """Returns the running boot, or None while there is none or its processes are still connecting."""
        if self._processes.rust_servers:
            return self._serving_rust_boot()
        servers = self._processes.servers
        if not servers:
            workers = self._processes.own_workers
            is_headless = bool(workers) and all(worker.headless for worker in workers)
            obstacle = workers[0].obstacle if workers and not is_headless else None
            # Under the other obstacles an API server is still to come.
            obstacle = obstacle if obstacle and obstacle.outcome is Outcome.UNSEEN else None
            if is_headless or obstacle:
                return Boot(_digest(*sorted(worker.id for worker in workers)), Address(""), None, obstacle)
            return self._without_plugin
        settings, boot = servers[0].settings, self._boot_of(servers)
        waited = self._has_waited_for(boot)
        if len(servers) < settings.servers:
            return None
        # Ray's workers on other nodes never connect, nor do those of a vLLM that lacks their hook.
        expected = settings.servers + settings.engines * (1 + settings.ranks)
        return boot if len(self._processes) >= expected or waited else None

    async def watch_rust(self) -> None:
        """Tells when a Rust front end has begun to serve, since no plugin runs inside it."""
        while True:
            if (boot := self._rust_boot()) and boot.id != self._answered:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(5), contextlib.aclosing(Client(boot.address)) as client:
                        if await _answers(client, "/health"):
                            self._answered = boot.id
            await asyncio.sleep(POLL_SECONDS / 4)

    async def watch_without_plugin(self) -> None:
        """Finds an engine that answers although no API server has reported."""
        if self._fallback is None:
            return
        async with contextlib.aclosing(Client(self._fallback)) as client:
            healthy_since = None
            while True:
                # A slow answer is a busy engine, and changes nothing.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(5):
                        is_reported = self._processes.servers or self._processes.rust_servers
                        if is_reported or not await _answers(client, "/health"):
                            self._without_plugin = healthy_since = None
                        elif healthy_since is None:
                            healthy_since = time.monotonic()
                        elif not self._without_plugin and time.monotonic() - healthy_since > GRACE_SECONDS:
                            self._without_plugin = await _unreported_boot(client, self._fallback)
                await asyncio.sleep(POLL_SECONDS)


async def _answers(client: Client, path: str) -> bool:
    try:
        await client.get(path)
    except RequestError:
        return False
    return True


async def _unreported_boot(client: Client, address: Address) -> Boot:
    metrics = ""
    with contextlib.suppress(RequestError):
        metrics = await client.get("/metrics")
    opt_out = kv_stores.opt_out(kv_stores.connectors_in(metrics))
    return Boot(_boot_id(metrics), replace(address, kv_transfer_params=opt_out))


def _boot_id(metrics: str) -> str:
    """Derives an id from vLLM's start time. Without one it is random, and a restarted agent warms again."""
    for started in read_metrics(metrics, _STARTED)[_STARTED]:
        # Written as vLLM writes it, so that the id matches the one in a stored record.
        return _digest(started if isinstance(started, str) else floatToGoString(started))  # type: ignore[no-untyped-call]
    return _digest(uuid.uuid4().hex)
