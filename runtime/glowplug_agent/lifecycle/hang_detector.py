"""Tells a hung engine from an idle or a busy one. `/health` stays 200 when the core or a worker hangs."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import BUSY, Client, Request, RequestError
from glowplug_agent.engine.plugin_link import SILENT_SECONDS, EngineProcesses
from glowplug_agent.warmup.probe_request import cores_of

# When to send the probe, and when to leave the Service, as shares of `hangSeconds`. Leaving can be
# undone, so it comes long before the restart.
ASK_AT, LEAVE_AT = 1 / 8, 1 / 4
# A rank on another node has more ways to fail, so a group does both this much sooner.
GROUP_HASTE = 2
# While a node's agent is not heard, only an answer shows that its ranks live. These are the wait before the
# probe, and for its answer.
LOST_ASK_SECONDS, LOST_LEAVE_SECONDS = 1.0, 2.0
BUSY_SECONDS = 5.0


@dataclass
class _Interval:
    """A time in which one engine core has taken no step."""

    steps: list[int]
    # How many requests had ended in a server error when it began.
    failed: int = 0
    # When a step was first expected. It stays set even if the clients disconnect.
    expected_since: float | None = None
    probe: asyncio.Task[None] | None = None
    probed_at: float = 0.0


async def _probe(boot: Boot, request: Request, core: int | None) -> None:
    """Returns once the engine answers. "Queue full" does not count, since a hung engine says that too."""
    async with contextlib.aclosing(Client(boot.address)) as client:
        while True:
            try:
                await client.send(request, core)
            except RequestError as error:
                if error.status in BUSY:
                    await asyncio.sleep(BUSY_SECONDS)
                    continue
            return


class HangDetector:
    """Sends a probe request to an engine that should be taking steps and is not, and times the answer.

    Step counts and missing reports alone prove nothing, since the plugin itself may be at fault.
    """

    def __init__(self, members: EngineProcesses, limit: float) -> None:
        self._processes, self._limit = members, limit
        self._intervals: dict[int, _Interval] = {}

    def forget(self) -> None:
        for engine in list(self._intervals):
            self._end(engine)

    def _end(self, engine: int) -> None:
        if (idle := self._intervals.pop(engine, None)) and idle.probe:
            idle.probe.cancel()

    def share(self, boot: Boot, nudge: Request, *, suspect: bool) -> float:
        """Returns how long the engine has seemed hung, as a share of the limit. At 1 it is hung.

        In a group the share reaches `LEAVE_AT` sooner than its time would, and 1 no sooner.
        `nudge` is the probe request. `suspect` expects a step even if no request is in flight.
        """
        processes, now = self._processes, time.monotonic()
        # Blocks that wait to be read by another pod are no work, and call for no step.
        expected = suspect or processes.has_requests or processes.longest_silence > SILENT_SECONDS
        # A stuck API server counts by itself, since the other servers would keep the engines stepping.
        worst = max((server.stuck_seconds for server in processes.servers), default=0) / self._limit
        # An engine that refuses every request at once has none in flight.
        failed = sum(server.failed for server in processes.servers)
        lost, haste = processes.lost_nodes, GROUP_HASTE if any(w.node for w in processes.workers) else 1
        for engine, core in cores_of(processes).items():
            workers = [worker for worker in processes.workers if worker.engine == engine]
            steps, is_lost = (
                [worker.steps for worker in workers],
                any(worker.node in lost for worker in workers),
            )
            ask, wait = ASK_AT * self._limit / haste, (LEAVE_AT - ASK_AT) * self._limit / haste
            if is_lost:
                ask, wait = min(ask, LOST_ASK_SECONDS), min(wait, LOST_LEAVE_SECONDS)
            idle = self._intervals.get(engine)
            if idle is None or idle.steps != steps or (idle.probe and idle.probe.done()):
                self._end(engine)
                idle = self._intervals[engine] = _Interval(steps, failed)
            # A worker that has never counted a step has no hook to count them with.
            if idle.expected_since is None and (expected or is_lost or failed != idle.failed) and any(steps):
                idle.expected_since = now
            if idle.probe:
                waited = now - idle.probed_at
                worst = max(worst, (ask + waited) / self._limit, LEAVE_AT if waited >= wait else ASK_AT)
            elif idle.expected_since is not None and now - idle.expected_since >= ask:
                idle.probe, idle.probed_at = asyncio.create_task(_probe(boot, nudge, core)), now
        return worst
