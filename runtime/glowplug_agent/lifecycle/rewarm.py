"""Rewarm, the lightest repair: it allocates the arena again while the pod goes on serving.

The operator orders one when a worker's CUDA cache has drifted from its baseline. Each worker empties its
cache and allocates a new arena between two steps. The warm-up's requests are not repeated.
"""

import asyncio
import contextlib

from glowplug_agent.api.config import Step, Warmup
from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import Client, RequestError
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.warmup import arena
from glowplug_agent.warmup.probe_request import cores_of, probe_request_for

# Under load, a long request's tensor may pin the old arena, so try for longer than the warm-up does.
TRIES = 10
PAUSE_SECONDS = 1.0
# How long to wait for the probe request. A busy engine queues it, but is taking steps anyway.
PROBE_SECONDS = 2
TIMEOUT_SECONDS = 90


async def rewarm(agent: Agent, boot: Boot, config: Warmup) -> str:
    """Carries out a Rewarm, and returns why it failed, or nothing. Only success takes a new baseline."""
    processes, record = agent.members, agent.record
    if not (agent.ready and record.engine):
        return f"The pod is not Ready: {agent.message}"
    if not processes.gpus:
        return "No worker reports a CUDA allocator, so there is no arena to allocate."
    if Step.ARENA in config.skip:
        return "`arena` is in `warmup.skip`."
    probe, interruptions = probe_request_for(record.engine, config), processes.interruptions

    async def step() -> None:
        if any(worker.arena and worker.arena.pinned for worker in processes.gpus) or not probe:
            await asyncio.sleep(PAUSE_SECONDS)
        if probe and agent.ready:
            cores = cores_of(processes).values()
            sends = (asyncio.wait_for(client.send(probe, core), PROBE_SECONDS) for core in cores)
            answers = await asyncio.gather(*sends, return_exceptions=True)
            if any(isinstance(answer, RequestError) for answer in answers):
                await asyncio.sleep(PAUSE_SECONDS)

    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), contextlib.aclosing(Client(boot.address)) as client:
            problem = await arena.allocate(processes, step, tries=TRIES)
    except TimeoutError:
        problem = f"The arena was not allocated within {TIMEOUT_SECONDS} s. See vLLM's log."
    if agent.record is not record or not agent.ready or processes.interruptions != interruptions:
        return "The engine stopped, slept or paused meanwhile."
    if not problem:
        agent.take_baselines()
    return problem
