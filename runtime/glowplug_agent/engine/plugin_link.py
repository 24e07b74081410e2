"""The agent's end of the plugin's Unix socket, and the vLLM processes that it knows through it."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from glowplug_agent.api.status import Accounted
from glowplug_agent.engine.plugin_reports import (
    REPORT,
    CoreReport,
    Envelope,
    RustReport,
    ServerReport,
    StartReport,
    WorkerReport,
)

MAX_REPORT_BYTES = 1 << 18
# A compile or a long prefill can hold a worker's GIL for a while.
ANSWER_SECONDS = 30
# Processes report once a second, and the agents of other nodes more often.
SILENT_SECONDS = 3.0

Command = dict[str, Any]


@dataclass
class _Process:
    report: Envelope
    at: float


@dataclass
class _Link:
    """The way to the agent of another node."""

    send: Callable[[Command], None]
    heard_at: float


def _line(do: str, number: int, **arguments: object) -> bytes:
    return json.dumps({"do": do, "number": number, **arguments}).encode() + b"\n"


class EngineProcesses:
    """The vLLM processes that are connected now, each with its latest report.

    In a group's leader they include those of the other nodes. Such a process stays when its node's link
    breaks, since only the agent may have died. It goes when that agent says that it has ended.
    """

    def __init__(self) -> None:
        # By connection, or by id if it runs on another node.
        self._processes: dict[asyncio.StreamWriter | str, _Process] = {}
        self._links: dict[int, _Link] = {}
        self._regroupings = 0
        self.is_leader = False
        # The processes of other nodes that have ended, by id: the node, and when.
        self.ended: dict[str, tuple[int, float]] = {}
        # Workers that are still starting. They do not count as connected processes.
        self._starting: dict[asyncio.StreamWriter, StartReport] = {}
        self._connections: set[asyncio.StreamWriter] = set()
        self._commands = 0
        self._changed = asyncio.Event()
        # The error from a worker's last failed step. It is kept after the worker dies, to explain why.
        self.last_crash = ""
        # The sweeps whose kernels a starting worker builds ahead. With None, it leaves Triton's cache alone.
        self.build_ahead: Sequence[str] | None = None
        self.on_worker: Callable[[WorkerReport], None] = lambda _: None

    async def listen(self, path: Path) -> None:
        self._server = await asyncio.start_unix_server(self._serve, path, limit=MAX_REPORT_BYTES)
        # vLLM's container may run as any user. Only the pod can reach the folder.
        path.chmod(0o666)  # noqa: ASYNC240

    def close(self) -> None:
        self._server.close()
        for writer in self._connections:
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        try:
            with contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
                while data := await reader.readline():
                    self._receive(writer, data)
        finally:
            self._connections.discard(writer)
            self._processes.pop(writer, None)
            self._starting.pop(writer, None)
            writer.close()
            self._notify()

    def _receive(self, writer: asyncio.StreamWriter, data: bytes) -> None:
        try:
            report = REPORT.validate_json(data)
        except ValidationError:
            # Keep the last whole report, which goes stale, and take the errors that say why.
            report = Envelope.model_validate_json(data)
            report.errors = report.errors or ["The plugin sent a report that the agent cannot read."]
            if known := self._processes.get(writer):
                known.report = known.report.model_copy(update=report.model_dump(exclude={"accounted"}))
                self._notify()
                return
        if isinstance(report, StartReport):
            if self.build_ahead is not None and writer not in self._starting:
                writer.write(_line("begin", 0, sweeps=self.build_ahead))
            self._starting[writer] = report
            return
        self._store(writer, report)

    def _store(self, key: asyncio.StreamWriter | str, report: Envelope) -> None:
        if isinstance(report, WorkerReport) and report.crash:
            self.last_crash = report.crash
        self._processes[key] = _Process(report, time.monotonic())
        self._notify()
        if isinstance(report, WorkerReport):
            report.sample.accounted = self._accounted(report)
            self.on_worker(report)

    @contextlib.contextmanager
    def linked(self, node: int, send: Callable[[Command], None]) -> Iterator[None]:
        """Within the block, commands also go to that node through `send`."""
        self._links[node] = link = _Link(send, time.monotonic())
        self._regroupings += 1
        try:
            yield
        finally:
            if self._links.get(node) is link:
                del self._links[node]
                self._regroupings += 1
                self._notify()

    def relayed(self, node: int, reports: Sequence[Envelope], ended: Sequence[str]) -> None:
        """Takes what the agent of another node says of its processes."""
        if link := self._links.get(node):
            link.heard_at = time.monotonic()
        for report in reports:
            report.node = node
            self._regroupings += report.id not in self._processes
            self.ended.pop(report.id, None)
            self._store(report.id, report)
        for each in ended:
            if self._processes.pop(each, None):
                self.ended[each] = node, time.monotonic()
                self._notify()

    def forget_unlinked(self) -> None:
        """Drops the processes of the nodes that have no link. Their last reports prove nothing."""
        for key in self._processes.keys() - self._reachable():
            del self._processes[key]

    def _reachable(self) -> set[asyncio.StreamWriter | str]:
        return {key for key, p in self._processes.items() if p.report.node in (0, *self._links)}

    @property
    def lost_nodes(self) -> set[int]:
        """The nodes that have processes, and whose agents are not heard."""
        now = time.monotonic()
        heard = (node for node, link in self._links.items() if now - link.heard_at < SILENT_SECONDS)
        return {p.report.node for p in self._processes.values()} - {0, *heard}

    def _accounted(self, worker: WorkerReport) -> Accounted | None:
        """The worker's caches on its device, and every process's on the host, whose memory they share."""
        neighbours = (p.report for p in self._processes.values() if p.report.node == worker.node)
        caches = [report.accounted for report in neighbours if report.accounted]
        # What a worker holds beyond its scheduler's bound is a leak.
        tokens = [core.encoder_cache_tokens for core in self.cores if core.encoder_cache_tokens is not None]
        bounds = [each * worker.bytes_per_encoder_token for each in tokens]
        total = Accounted(
            device_bytes=min([worker.accounted.device_bytes if worker.accounted else 0, *bounds]),
            host_bytes=sum(each.host_bytes for each in caches),
            host_capacity_bytes=sum(each.host_capacity_bytes for each in caches),
        )
        return total if total.device_bytes or total.host_bytes else None

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    @property
    def next_change(self) -> asyncio.Event:
        """Is set by the first change from now on, even one that comes before it is awaited."""
        return self._changed

    def tell(self, do: str, **arguments: object) -> int:
        """Sends a command to every process without waiting, and returns the command's number."""
        self._commands += 1
        for writer in self._processes:
            if not isinstance(writer, str):
                writer.write(_line(do, self._commands, **arguments))
        for link in self._links.values():
            link.send({"do": do, "number": self._commands, **arguments})
        return self._commands

    async def command(self, do: str, **arguments: object) -> None:
        """Sends a command, and waits until each process has answered or disconnected, or time runs out."""
        number, asked = self.tell(do, **arguments), self._reachable()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                while any(self._processes[key].report.answered < number for key in asked & self._reachable()):
                    await self.changed()

    async def refresh(self) -> list[WorkerReport]:
        """Asks every process for a new report, and returns those of the workers."""
        await self.command("report")
        return self.workers

    def __len__(self) -> int:
        return len(self._processes)

    @property
    def servers(self) -> list[ServerReport]:
        return [p.report for p in self._processes.values() if isinstance(p.report, ServerReport)]

    @property
    def rust_servers(self) -> list[RustReport]:
        return [p.report for p in self._processes.values() if isinstance(p.report, RustReport)]

    @property
    def has_requests(self) -> bool:
        """Whether a request is in flight. Behind a Rust front end, only the engine cores can tell."""
        return any(report.open for report in (self.cores if self.rust_servers else self.servers))

    @property
    def cores(self) -> list[CoreReport]:
        return [p.report for p in self._processes.values() if isinstance(p.report, CoreReport)]

    @property
    def workers(self) -> list[WorkerReport]:
        workers = (p.report for p in self._processes.values() if isinstance(p.report, WorkerReport))
        return sorted(workers, key=lambda worker: (worker.engine, worker.rank))

    @property
    def own_workers(self) -> list[WorkerReport]:
        """The workers of this node."""
        return [worker for worker in self.workers if not worker.node]

    @property
    def starting(self) -> list[StartReport]:
        return list(self._starting.values())

    @property
    def gpus(self) -> list[WorkerReport]:
        return [worker for worker in self.workers if worker.device.startswith("cuda")]

    @property
    def errors(self) -> list[str]:
        return sorted({error for p in self._processes.values() for error in p.report.errors})

    @property
    def asleep(self) -> bool:
        return any(core.asleep for core in self.cores)

    @property
    def flushes(self) -> int:
        return sum(worker.flushes for worker in self.workers)

    @property
    def interruptions(self) -> int:
        """A count that rises with every sleep, wake, pause, weight update and change in the group."""
        return self.flushes + sum(core.pauses for core in self.cores) + self._regroupings

    @property
    def longest_silence(self) -> float:
        """Seconds since the quietest process last reported."""
        return max((time.monotonic() - p.at for p in self._processes.values()), default=0)

    def age(self, report: Envelope) -> float:
        return time.monotonic() - next(p.at for p in self._processes.values() if p.report.id == report.id)
