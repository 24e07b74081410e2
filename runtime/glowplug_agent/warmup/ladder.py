"""Sends a `Ladder`: prompts of rising sizes, with more sizes wherever one compiles a kernel."""

import time
from collections.abc import Awaitable, Callable, Sequence

from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup.actions import Action, Ladder

# Triton compiles a kernel again for each integer argument that is a multiple of this. Kernels take many
# sums and products of the token count, so any remainder can have a variant of its own.
ALIGNMENT = 16
# vLLM starts a step as soon as one prompt has arrived, and some schedulers cut a long prompt into chunks.
# So these are tried in turn: the longest part to send, and how many parts go first to keep the engine busy.
SPLITS = ((1 << 30, 0), (1 << 30, 1), (256, 1), (256, 4))


def split(size: int, longest: int, leading: int) -> list[int]:
    """The lengths of prompts that add up to `size`, after `leading` more. Only the last is unaligned."""
    part = longest if size <= longest else longest // ALIGNMENT * ALIGNMENT or longest
    whole, rest = divmod(size, part)
    return [min(part, size)] * leading + [part] * whole + [rest] * bool(rest)


class Climber:
    """Sends the ladders of one warm-up with `act`, and remembers which split suits the engine."""

    def __init__(self, processes: EngineProcesses, act: Callable[[Action], Awaitable[None]]) -> None:
        self._processes, self._act = processes, act
        self._splits = list(SPLITS)
        # How many sizes of the last ladder never ran as one step.
        self.missed = 0

    async def climb(self, ladder: Ladder, seconds: float) -> int:
        """Returns the largest size that was sent. It stops before a rung that may end after `seconds`."""
        deadline, sent = time.monotonic() + seconds, {0}
        top, last_seconds, self.missed = max(ladder.rungs[-1]), 0.0, 0
        for rung in ladder.rungs:
            # At worst, a prompt's time grows with the square of its length.
            growth = min(2, max(rung) / max(1, *sent)) ** 2
            if time.monotonic() + last_seconds * growth > deadline:
                break
            started, before = time.monotonic(), self._compiles()
            await self._send_each(ladder, rung, sent)
            if self._compiles() == before:
                last_seconds = time.monotonic() - started
            elif ladder.one_step:
                first = max(1, min(rung[0] - ALIGNMENT // 2, top - ALIGNMENT + 1))
                await self._send_each(ladder, range(first, min(first + ALIGNMENT, top + 1)), sent)
        return max(sent)

    def _compiles(self) -> int:
        return sum(worker.compiles for worker in self._processes.workers)

    async def _send_each(self, ladder: Ladder, sizes: Sequence[int], sent: set[int]) -> None:
        for size in sizes:
            if size not in sent:
                sent.add(size)
                await self._send(ladder, size)

    async def _send(self, ladder: Ladder, size: int) -> None:
        """Sends `size` tokens, in other splits if the plugin saw no step of that size."""
        # Nothing makes a scheduler cut a prompt that is shorter than every split's parts.
        is_sure = not ladder.one_step or size <= min(ladder.longest, *(most for most, _ in SPLITS))
        for choice in SPLITS[:1] if is_sure else list(self._splits):
            lengths = split(size, min(choice[0], ladder.longest), choice[1])
            if len(lengths) > ladder.most_prompts or sum(lengths) > ladder.most_tokens:
                continue
            await self._processes.command("mark")
            await self._act(ladder.make(lengths))
            steps = [worker.tokens_since_mark for worker in await self._processes.refresh()]
            if is_sure:
                return
            # A few more tokens are those of outside traffic.
            if all(tokens is None or 0 <= tokens - size < ALIGNMENT for tokens in steps):
                self._splits.sort(key=choice.__ne__)
                return
        self.missed += 1
