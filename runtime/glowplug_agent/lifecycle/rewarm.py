"""Lays the arena again while the pod goes on serving."""

import asyncio
import contextlib

from glowplug_agent.api.config import Step, Warmup
from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import Client, RequestError
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.warmup import arena
from glowplug_agent.warmup.probe_request import cores_of, probe_request_for

# Under load, what pins the old arena may be a request that has some way to go.
TRIES = 10
PAUSE_SECONDS = 1.0
# A full engine queues the nudge, and takes steps anyway.
PROBE_SECONDS = 2
TIMEOUT_SECONDS = 90


async def rewarm(agent: Agent, boot: Boot, config: Warmup) -> str:
    """Returns why it failed, or nothing. Only a sound arena earns a new baseline."""
    members, record = agent.members, agent.record
    if not (agent.ready and record.engine):
        return f"The pod is not Ready: {agent.message}"
    if not members.gpus:
        return "No worker reports a CUDA allocator, so there is no arena to lay."
    if Step.ARENA in config.skip:
        return "`arena` is in `warmup.skip`."
    nudge, interruptions = probe_request_for(record.engine, config), members.interruptions

    async def step() -> None:
        if any(worker.arena and worker.arena.pinned for worker in members.gpus) or not nudge:
            await asyncio.sleep(PAUSE_SECONDS)
        if nudge and agent.ready:
            cores = cores_of(members).values()
            sends = (asyncio.wait_for(client.send(nudge, core), PROBE_SECONDS) for core in cores)
            answers = await asyncio.gather(*sends, return_exceptions=True)
            if any(isinstance(answer, RequestError) for answer in answers):
                await asyncio.sleep(PAUSE_SECONDS)

    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), contextlib.aclosing(Client(boot.address)) as client:
            problem = await arena.allocate(members, step, tries=TRIES)
    except TimeoutError:
        problem = f"The arena was not laid within {TIMEOUT_SECONDS} s. See vLLM's log."
    if agent.record is not record or not agent.ready or members.interruptions != interruptions:
        return "The engine stopped, slept or paused meanwhile."
    if not problem:
        agent.take_baselines()
    return problem
