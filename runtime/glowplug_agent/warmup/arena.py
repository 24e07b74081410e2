"""Has the workers lay their arenas, for the warm-up and for Rewarm."""

from collections.abc import Awaitable, Callable

from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup import messages
from glowplug_plugin import moved

TRIES = 3
STEPS_PER_TRY = 8


async def allocate(
    members: EngineProcesses, step: Callable[[], Awaitable[object]], *, extra: int = 0, tries: int = TRIES
) -> str:
    """Returns what is wrong, or nothing. `step` gives the workers a chance to take a step."""
    for attempt in range(tries):
        before = {worker.id: worker.arenas for worker in members.gpus}
        await members.command("arena", extra_bytes=0 if attempt else extra)
        for _ in range(STEPS_PER_TRY):
            await step()
            await members.refresh()
            if not (late := [w for w in members.gpus if w.arenas <= before.get(w.id, 0)]):
                break
        else:
            return f"On {late[0].label}: The worker took no step in which to lay it. See vLLM's log."
        # The tensor that pins an old arena may be gone a few steps later.
        if not any(worker.arena and worker.arena.pinned for worker in members.gpus):
            break
    for worker in members.gpus:
        laid = worker.arena
        if problem := messages.arena_problem(laid) if laid else "The plugin laid none. See vLLM's log.":
            return f"On {worker.label}: {problem}"
    return ""


def describe(members: EngineProcesses) -> str:
    laid = next((worker.arena for worker in members.gpus if worker.arena), None)
    return f"{messages.size(laid.size_bytes)} for a peak of {messages.size(laid.peak_bytes)}." if laid else ""


moved.forward(__name__)
