"""Tells the workers to allocate their arenas, for the warm-up and for a Rewarm.

`glowplug_plugin.arena` does the allocating, and explains what an arena is.
"""

from collections.abc import Awaitable, Callable

from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup import messages

TRIES = 3
STEPS_PER_TRY = 8


async def allocate(
    members: EngineProcesses, step: Callable[[], Awaitable[object]], *, extra: int = 0, tries: int = TRIES
) -> str:
    """Has every GPU worker allocate an arena, and returns what went wrong, or nothing.

    A worker does that just before its next step, so `step` must make an idle engine take one. `extra` bytes
    are added to the arena's size. An old arena that a live tensor pins is tried up to `tries` times.
    """
    for attempt in range(tries):
        before = {worker.id: worker.arenas for worker in members.gpus}
        await members.command("arena", extra_bytes=0 if attempt else extra)
        for _ in range(STEPS_PER_TRY):
            await step()
            await members.refresh()
            if not (late := [w for w in members.gpus if w.arenas <= before.get(w.id, 0)]):
                break
        else:
            return f"On {late[0].label}: The worker took no step in which to allocate it. See vLLM's log."
        # The tensor that pins an old arena may be gone a few steps later.
        if not any(worker.arena and worker.arena.pinned for worker in members.gpus):
            break
    for worker in members.gpus:
        if not worker.arena:
            return f"On {worker.label}: The plugin allocated none. See vLLM's log."
        if problem := messages.arena_problem(worker.arena):
            return f"On {worker.label}: {problem}"
    return ""


def describe(members: EngineProcesses) -> str:
    """Gives the size of the first worker's arena, as the end of a sentence."""
    arena = next((worker.arena for worker in members.gpus if worker.arena), None)
    return (
        f"{messages.size(arena.size_bytes)} for a peak of {messages.size(arena.peak_bytes)}." if arena else ""
    )
