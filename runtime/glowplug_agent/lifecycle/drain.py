"""Waits until a pod that has left its Service has answered its last request, and given up its blocks."""

import asyncio
import contextlib
import logging
import time

from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import Client, RequestError
from glowplug_agent.engine.vllm_metrics import read_metrics
from glowplug_agent.lifecycle.agent import Agent

log = logging.getLogger("glowplug")

POLL_SECONDS = 0.25
# With no request for this long, the routers have stopped sending.
QUIET_SECONDS = 2.0
# Wait this long for a paused engine: streams resume after a weight update, but a sleep may never end.
PAUSE_SECONDS = 30.0
_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_UNREAD = (
    "The KV blocks of %d finished requests are still to be read after %d s. Raise `lifecycle.drainSeconds`."
)


async def _activity(agent: Agent, client: Client) -> tuple[bool, int]:
    """Returns whether a request may be in flight, and a number that changes with each new one."""
    if servers := agent.members.servers:
        agent.members.tell("drain")
        return any(server.open for server in servers), sum(server.begun for server in servers)
    gauged = await _has_requests(client)
    if agent.members.rust_servers and (cores := agent.members.cores):
        # Nothing of ours runs in a Rust front end. Its gauges also cover engines in other pods, but lag.
        agent.members.tell("report")
        return bool(gauged) or any(core.open for core in cores), sum(w.steps for w in agent.members.workers)
    # With no count of its requests, assume that the engine is busy until the deadline. A worker that is
    # in no group gets no answer, and ends when its leader has drained.
    return gauged is not False, 0


async def _has_requests(client: Client) -> bool | None:
    """What vLLM's own metrics say, if they can be read."""
    with contextlib.suppress(RequestError, TimeoutError, ValueError):
        async with asyncio.timeout(5):
            page = await client.get("/metrics")
        if counts := [count for gauge in _GAUGES for count in read_metrics(page, gauge)[gauge]]:
            return any(counts)
    return None


async def drain(agent: Agent, boot: Boot, *, settle: float, deadline: float) -> None:
    """Waits at least `settle` seconds, for every node to drop the endpoint, and at most `deadline`."""
    began = quiet_since = time.monotonic()
    processes, leave = agent.members, agent.journal.leave
    seen, awake_at = None, began
    steps: list[int] = []
    async with contextlib.aclosing(Client(boot.address)) as client:
        # A hang replaces the journal's `leave`, which ends the drain.
        while agent.facts.boot == boot.id and agent.journal.leave is leave:
            relay = agent.relay if boot.headless else None
            busy, count = (relay.is_needed(), 0) if relay else await _activity(agent, client)
            now, before, steps = time.monotonic(), steps, [worker.steps for worker in processes.workers]
            # A prefill request has been answered before the decode pod reads its blocks.
            held = sum(core.held for core in processes.cores)
            if busy or held or count != seen:
                quiet_since, seen = now, count
            if held or not processes.asleep or steps != before:
                awake_at = now
            if now - awake_at > PAUSE_SECONDS:
                return
            if now - began >= deadline:
                if busy:
                    log.warning(
                        "Requests are still open after %d s. Raise `lifecycle.drainSeconds`.", deadline
                    )
                elif held:
                    log.warning(_UNREAD, held, deadline)
                return
            if now - began >= settle and now - quiet_since >= QUIET_SECONDS:
                return
            await asyncio.sleep(POLL_SECONDS)
