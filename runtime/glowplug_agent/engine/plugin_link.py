"""The agent's end of the socket: the engine's processes that are connected now, and their reports."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from glowplug_agent.engine.plugin_reports import REPORT, CoreReport, Envelope, ServerReport, WorkerReport

MAX_REPORT_BYTES = 1 << 18
# A compile or a long prefill can hold a worker's GIL for a while.
ANSWER_SECONDS = 30


@dataclass
class _Member:
    report: Envelope
    at: float


class EngineProcesses:
    def __init__(self) -> None:
        self._members: dict[asyncio.StreamWriter, _Member] = {}
        self._lines: set[asyncio.StreamWriter] = set()
        self._commands = 0
        self._changed = asyncio.Event()
        # Why a worker's step raised. It outlives the worker, which is when it is wanted.
        self.last_crash = ""
        self.on_worker: Callable[[WorkerReport], None] = lambda _: None

    async def listen(self, path: Path) -> None:
        self._server = await asyncio.start_unix_server(self._serve, path, limit=MAX_REPORT_BYTES)
        # vLLM's container may run as any user. Only the pod can reach the folder.
        path.chmod(0o666)  # noqa: ASYNC240

    def close(self) -> None:
        self._server.close()
        for line in self._lines:
            line.close()

    async def _serve(self, reader: asyncio.StreamReader, line: asyncio.StreamWriter) -> None:
        self._lines.add(line)
        try:
            with contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
                while data := await reader.readline():
                    self._take(line, data)
        finally:
            self._lines.discard(line)
            self._members.pop(line, None)
            line.close()
            self._announce()

    def _take(self, line: asyncio.StreamWriter, data: bytes) -> None:
        try:
            report = REPORT.validate_json(data)
        except ValidationError:
            # Keep the last whole report, which goes stale, and take the errors that say why.
            report = Envelope.model_validate_json(data)
            report.errors = report.errors or ["The plugin sent a report that the agent cannot read."]
            if known := self._members.get(line):
                known.report = known.report.model_copy(update=report.model_dump())
                self._announce()
                return
        if isinstance(report, WorkerReport) and report.crash:
            self.last_crash = report.crash
        self._members[line] = _Member(report, time.monotonic())
        self._announce()
        if isinstance(report, WorkerReport):
            self.on_worker(report)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    def tell(self, do: str, **arguments: int) -> int:
        """Returns the command's number, and waits for nobody."""
        self._commands += 1
        for line in self._members:
            line.write(json.dumps({"do": do, "number": self._commands, **arguments}).encode() + b"\n")
        return self._commands

    async def command(self, do: str, **arguments: int) -> None:
        """Returns once each member has obeyed and reported, has left, or has kept silent too long."""
        number, asked = self.tell(do, **arguments), set(self._members)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                while any(m.report.answered < number for line, m in self._members.items() if line in asked):
                    await self.changed()

    async def refresh(self) -> list[WorkerReport]:
        await self.command("report")
        return self.workers

    def __len__(self) -> int:
        return len(self._members)

    @property
    def servers(self) -> list[ServerReport]:
        return [m.report for m in self._members.values() if isinstance(m.report, ServerReport)]

    @property
    def cores(self) -> list[CoreReport]:
        return [m.report for m in self._members.values() if isinstance(m.report, CoreReport)]

    @property
    def workers(self) -> list[WorkerReport]:
        workers = (m.report for m in self._members.values() if isinstance(m.report, WorkerReport))
        return sorted(workers, key=lambda worker: (worker.engine, worker.rank))

    @property
    def gpus(self) -> list[WorkerReport]:
        return [worker for worker in self.workers if worker.device.startswith("cuda")]

    @property
    def errors(self) -> list[str]:
        return sorted({error for member in self._members.values() for error in member.report.errors})

    @property
    def asleep(self) -> bool:
        return any(core.asleep for core in self.cores)

    @property
    def flushes(self) -> int:
        return sum(worker.flushes for worker in self.workers)

    @property
    def interruptions(self) -> int:
        """Rises with every sleep, wake, pause and weight update, however short."""
        return self.flushes + sum(core.pauses for core in self.cores)

    @property
    def longest_silence(self) -> float:
        """Seconds since the quietest process last reported."""
        return max((time.monotonic() - member.at for member in self._members.values()), default=0)

    def age(self, report: Envelope) -> float:
        return time.monotonic() - next(m.at for m in self._members.values() if m.report.id == report.id)
