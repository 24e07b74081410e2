"""Carries out one planned step on every engine core, and counts what came back."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from glowplug_agent.api.status import StepReport
from glowplug_agent.engine.http import Client, Request, RequestError, patiently
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup import user_plan
from glowplug_agent.warmup.actions import PROMPTS_PER_REQUEST as PROMPTS_PER_REQUEST
from glowplug_agent.warmup.actions import Action, Batch, Beside, Ladder, PlannedStep, Together
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.ladder import Climber

FILL_TRIES = 4
# The kernel picks the API server, so reaching each one is a matter of trying.
TRIES_PER_SERVER = 16
# The tokens added to a batch's answers on each repeat. Longer answers are likelier to reach a gap in the
# outside traffic.
ALONE_TOKENS = (0, 8, 24, *[64] * 9)
OUTSIDE_TRAFFIC = (
    "Requests from outside kept joining its batches, so some kernels may still be cold. "
    "Send traffic only once the engine is Ready."
)


class _SharedBatchError(Exception):
    """Outside traffic joined a batch on every try."""


@dataclass
class Sent:
    """What went wrong in a step without failing it."""

    refusals: list[RequestError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # How many actions were refused or ended in an error.
    failed: int = 0
    # Where a ladder fell short, if that is no fault.
    note: str = ""


async def _all(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Runs all at once. The first error is raised, and cancels the rest."""
    # Not a TaskGroup: before Python 3.13 its errors stop an enclosing time-out from being one.
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Sender:
    """Sends the steps of one warm-up, which times out at `deadline`, by the monotonic clock.

    Outside traffic may prolong a sweep by `spare_seconds`.
    """

    def __init__(
        self,
        client: Client,
        members: EngineProcesses,
        engine: Engine,
        spare_seconds: float,
        deadline: float = math.inf,
    ) -> None:
        self._spare_seconds, self._deadline = spare_seconds, deadline
        self._climber = Climber(members, self._act)
        self._client, self._processes, self._engine = client, members, engine
        self._cores: list[int | None] = list(range(engine.cores)) if engine.cores > 1 else [None]
        # For each batch size, how long the answers had to be for it to fill, and how far it filled.
        self._lengths: dict[int, int] = {}
        self._filled: dict[int, int] = {}
        # A request that the engine refuses puts an error in its log, so it is sent only once.
        self._refused: list[tuple[Action, RequestError]] = []

    async def run(self, step: PlannedStep, report: StepReport) -> Sent:
        self._report, self._sent = report, Sent()
        await (self._sweep(step) if step.sweep else self._each(step, self._act))
        return self._sent

    async def timed(self, requests: Sequence[Request], report: StepReport) -> float:
        """Sends the requests at once to every core, and returns how long the slowest took."""

        async def attempt() -> float:
            started = time.perf_counter()
            await self._send(requests)
            return time.perf_counter() - started

        self._report = report
        return await patiently(attempt)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _shared_steps(self) -> int:
        return sum(worker.shared_steps for worker in self._processes.workers)

    async def _sweep(self, step: PlannedStep) -> None:
        """Sends a sweep. If outside traffic shared a batch, repeats it slowly, checking each batch."""
        try:
            async with self.watching():
                before = self._shared_steps()
                await self._each(step, self._act)
                await self._processes.refresh()
                if self._shared_steps() > before:
                    self._sent.refusals.clear()
                    async with asyncio.timeout(self._spare_seconds):
                        await self._each(step, self._act_alone)
        except (_SharedBatchError, TimeoutError):
            self._sent.warnings.append(OUTSIDE_TRAFFIC)

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Has the workers look into each step's requests, which they otherwise only count."""
        try:
            await self._processes.command("watch")
            yield
        finally:
            self._processes.tell("unwatch")

    async def _each(self, step: PlannedStep, act: Callable[[Action], Awaitable[None]]) -> None:
        for action in step.actions:
            error = next((error for known, error in self._refused if known == action), None)
            if error is None:
                try:
                    await patiently(partial(self._on_each_server if step.frontend else act, action))
                    continue
                except RequestError as failure:
                    if step.required or not (failure.is_refusal or failure.is_denial or step.tolerant):
                        raise
                    error = failure
                    self._refused.append((action, error))
            self._sent.failed += 1
            if error.is_refusal or error.is_denial:
                self._sent.refusals.append(error)
            else:
                self._sent.warnings.append(f"{error}. That route may be cold, or broken. See vLLM's log.")

    async def _on_each_server(self, action: Action) -> None:
        if len(self._processes.servers) < 2:
            return await self._act(action)
        await self._processes.refresh()
        before = {server.id: server.requests for server in self._processes.servers}
        for attempt in range(TRIES_PER_SERVER * len(before)):
            # An idle server can take every connection, so later tries come several at once.
            await _all(self._act(action) for _ in range(min(attempt + 1, 2 * len(before))))
            await self._processes.refresh()
            missed = sum(server.requests == before.get(server.id) for server in self._processes.servers)
            if not missed:
                return None
        self._sent.warnings.append(f"{missed} of {len(before)} API servers got none of its requests.")
        return None

    async def _act(self, action: Action) -> None:
        match action:
            case Request() if user_plan.changes_state(action):
                # The API server passes it on to every core.
                await self._send_one(action, None)
            case Request():
                await self._send([action])
            case Together(requests):
                await self._send(requests)
            case Batch():
                await self._fill(action)
            case Beside():
                await _all(self._beside(action, core) for core in self._cores)
            case Ladder():
                await self._climb(action)

    async def _climb(self, ladder: Ladder) -> None:
        seconds, top = self.seconds_left() * ladder.time_share, max(ladder.rungs[-1])
        if (reached := await self._climber.climb(ladder, seconds)) < top:
            short = f"Its {seconds:.0f} s were enough for {reached} of {top} tokens."
            if ladder.one_step:
                self._sent.warnings.append(f"{short} Raise `warmup.timeoutSeconds`.")
            else:
                self._sent.note = short
        elif missed := self._climber.missed:
            self._sent.note = f"vLLM spread {missed} of its sizes over several steps."

    async def _act_alone(self, action: Action) -> None:
        match action:
            case Batch(size):
                await self._alone(
                    self._filled[size], self._lengths[size], partial(self._send_batches, action)
                )
            case Beside(running, requests):
                for request in requests:
                    await self._alone(2, 1, partial(self._send_longer, request, running))
            case Request():
                await self._alone(1, 1, partial(self._send_longer, action, None))
            case Ladder():
                # Outside rows only change a step's size by a few tokens, so once more is as good as alone.
                await self._climb(action)

    async def _send_longer(self, request: Request, running: Request | None, length: int) -> None:
        longer = replace(request, body={**request.body, "max_tokens": length})
        await self._act(Beside(running, [longer]) if running else longer)

    async def _alone(self, rows: int, length: int, send: Callable[[int], Awaitable[None]]) -> None:
        """Repeats `send` with longer answers until its `rows` have a step with no outside traffic."""
        for more in ALONE_TOKENS:
            await self._processes.command("mark")
            before = self._shared_steps()
            await send(min(length + more, self._engine.max_model_len - 2))
            own = min((worker.own_batch_since_mark for worker in await self._processes.refresh()), default=0)
            if own >= rows or self._shared_steps() == before:
                return
        raise _SharedBatchError

    async def _send(self, requests: Iterable[Request]) -> None:
        await _all(self._send_one(request, core) for request in requests for core in self._cores)

    async def _send_one(self, request: Request, core: int | None) -> None:
        try:
            tokens = await self._client.send(request, core)
        except RequestError as error:
            if not user_plan.was_done_before(request, error):
                raise
            tokens = 0
        self._report.requests += 1
        self._report.tokens += tokens

    @contextlib.asynccontextmanager
    async def _holding(self, request: Request, core: int | None) -> AsyncIterator[None]:
        async with self._client.holding(request, core):
            self._report.requests += 1
            yield

    async def _beside(self, action: Beside, core: int | None) -> None:
        async with self._holding(action.running, core):
            for request in action.requests:
                await self._send_one(request, core)

    async def _send_batch(self, batch: Batch, length: int, core: int | None) -> None:
        async with self._holding(batch.beside, core) if batch.beside else contextlib.nullcontext():
            bulk = batch.requests(length, self._engine.sequences_per_request)
            await _all(self._send_one(request, core) for request in bulk)

    async def _send_batches(self, batch: Batch, length: int) -> None:
        await _all(self._send_batch(batch, length, core) for core in self._cores)

    async def _fill(self, batch: Batch) -> None:
        """Sends a batch, with longer answers each time, until all its sequences run in one step."""
        longest = self._engine.max_model_len - 2
        # Pipeline stages share the running sequences between them.
        target = batch.size // self._engine.limits.pipeline_stages
        # Short answers fill the batch if steps are slow, and if they are fast a second try is cheap.
        length = min(longest, self._lengths.get(batch.size, 4 + batch.size // 128))
        reached = 0
        for _ in range(FILL_TRIES):
            await self._processes.command("mark")
            await self._send_batches(batch, length)
            before, workers = reached, await self._processes.refresh()
            reached = min((worker.batch_since_mark for worker in workers), default=target)
            self._lengths[batch.size], self._filled[batch.size] = length, min(reached, target)
            if reached >= target:
                return
            # If longer answers did not help, it is the KV cache that is full.
            if length == longest or (reached <= before and length >= 64):
                break
            length = min(longest, length * 4)
        self._sent.warnings.append(
            f"The batch reached {reached} of {batch.size} sequences with answers of "
            f"{self._lengths[batch.size]} tokens. The KV cache may be too small: lower `--max-num-seqs`."
        )
