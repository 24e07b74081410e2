"""Runs one warm-up: inspects the engine, sends the plan's steps, allocates the arena, and verifies."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from glowplug_agent.api.config import Step, Warmup
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.status import Outcome, StepReport
from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import Client, Request, RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup import messages
from glowplug_agent.warmup.actions import PlannedStep
from glowplug_agent.warmup.engine import Engine, learn
from glowplug_agent.warmup.plan import SKIPPED_BY_USER, USER_STEP, plan
from glowplug_agent.warmup.probe_request import probe_request_for
from glowplug_agent.warmup.progress import ENGINE_STEP, Progress
from glowplug_agent.warmup.sender import Sender
from glowplug_agent.warmup.user_requests import load_requests
from glowplug_agent.warmup.verify import Proof

# The extra time for the arena, after a time-out under `onFailure: Serve`.
LAST_SECONDS = 30
# The wait after a lost connection. If vLLM has died, the run is cancelled in the step that killed it.
DYING_SECONDS = 1.5
# The share of the time-out that each kernel sweep may spend on repeats because of outside traffic.
OUTSIDE_TRAFFIC_SHARE = 1 / 8


class WarmupError(Exception):
    """The warm-up failed. The message names the step, the figures and the remedy."""


class WarmupRun:
    """One warm-up of one boot.

    With `after_flush`, only `arena` and `verify` run: a sleep empties torch's cache, but keeps the compiled
    kernels. `fatal` names the steps that vLLM died in when it last started.
    """

    def __init__(
        self,
        boot: Boot,
        members: EngineProcesses,
        config: Warmup,
        *,
        after_flush: bool,
        fatal: Collection[str],
    ) -> None:
        self._boot, self._processes, self._config = boot, members, config
        self._after_flush = after_flush
        # A pod that will serve whatever happens gets all of the warm-up that it can take.
        self._serves_anyway = config.on_failure == "Serve"
        self._fatal = fatal if self._serves_anyway else ()
        self._failures: list[str] = []
        self._proof: Proof | None = None
        self.progress = Progress(members)
        self.engine: Engine | None = None

    async def run(self) -> None:
        seconds = self._config.timeout_seconds
        async with contextlib.aclosing(Client(self._boot.address)) as client:
            try:
                async with asyncio.timeout(seconds):
                    await self._stages(client)
            except TimeoutError:
                step = self.progress.step
                self._failures.append(messages.timed_out(step.name, seconds, step.seconds))
                await self._allocate_arena_anyway()
            except RequestError as error:
                self._failures.append(messages.request_failed(self.progress.step.name, error))
        if self._failures:
            raise WarmupError(self._failures[0])

    async def _allocate_arena_anyway(self) -> None:
        """Allocates the arena after a time-out, if the pod will serve. The warm-up has emptied its cache."""
        if self._serves_anyway and self._proof and self.progress[Step.ARENA].outcome is Outcome.PENDING:
            with contextlib.suppress(TimeoutError, RequestError):
                async with asyncio.timeout(LAST_SECONDS):
                    await self._measured_step(Step.ARENA, self._proof.arena)

    async def _stages(self, client: Client) -> None:
        progress, own = self.progress, self._own_requests()
        async with progress.running(ENGINE_STEP):
            self.engine = engine = await self._inspect_engine(client)
        sender = Sender(client, self._processes, engine, self._config.timeout_seconds * OUTSIDE_TRAFFIC_SHARE)
        steps = plan(engine, self._config.skip, own)
        first = [] if self._after_flush else steps
        names = (*(step.name for step in first), Step.ARENA, Step.VERIFY)
        progress.report.steps += (StepReport(name=name) for name in names)
        probe = probe_request_for(engine.summary(), self._config)
        self._proof = proof = Proof(self._processes, sender, progress, probe)

        for step in first:
            await self._step(step.name, partial(self._send, sender, step))
        if first and not self._failures and not any(step.requests for step in progress.report.steps):
            progress.warn(messages.nothing_sent(engine.tasks), ENGINE_STEP)
        broken = {*self._fatal, *(s.name for s in progress.report.steps if s.outcome is Outcome.FAILED)}
        await self._measured_step(Step.ARENA, proof.arena)
        repeated = [step for step in steps if not step.sweep and step.name not in broken]
        await self._measured_step(Step.VERIFY, partial(proof.verify, repeated))

    def _own_requests(self) -> Sequence[Request]:
        try:
            return load_requests(self._config)
        except InputError as error:
            self._failures.append(f"Warm-up failed in step `{USER_STEP}`: {error}")
            if not self._serves_anyway:
                raise WarmupError(self._failures[0]) from None
            return []

    async def _inspect_engine(self, client: Client) -> Engine:
        settings, progress = self._boot.settings, self.progress
        if settings and settings.refused_flag:
            raise WarmupError(
                f"glowplug cannot warm a vLLM that has `{settings.refused_flag}`. Remove that flag."
            )
        engine = await learn(client, self._processes, settings)
        workers = self._processes.workers
        if not workers:
            progress.warn(messages.NO_PLUGIN)
            return engine
        graphs = "captured" if workers[0].graphs == "Captured" else "off"
        progress.step.detail = f"vLLM {engine.version} on {workers[0].device}, CUDA graphs {graphs}."
        if missing := [worker.label for worker in workers if worker.graphs == "Missing"]:
            progress.warn(
                f"No CUDA graph was captured on {missing[0]}. See vLLM's log, or set `--enforce-eager`."
            )
        if settings and len(workers) < (expected := settings.engines * settings.world_size):
            progress.warn(
                f"Only {len(workers)} of {expected} ranks report. The rest get no arena and are not verified."
            )
        return engine

    async def _step(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with self.progress.running(name):
                if name in self._fatal:
                    self.progress.warn("It was left out, since vLLM stopped in it when it last started.")
                else:
                    await work()
        except RequestError as error:
            if not self._serves_anyway or self._processes.last_crash:
                raise
            if error.status is None:
                await asyncio.sleep(DYING_SECONDS)
            self._failures.append(messages.request_failed(name, error))

    async def _measured_step(self, name: Step, work: Callable[[], Awaitable[None]]) -> None:
        async def if_possible() -> None:
            if name in self._config.skip:
                self.progress.skip(SKIPPED_BY_USER)
            elif not self._processes.workers:
                self.progress.skip("It needs the plugin.")
            else:
                await work()

        await self._step(name, if_possible)

    async def _send(self, sender: Sender, step: PlannedStep) -> None:
        progress = self.progress
        if not step.actions:
            return progress.skip(step.note)
        sent = await sender.run(step, progress.step)
        if not progress.step.requests and not sent.warnings:
            return progress.skip(f"{sent.refusals[0]}.")
        refused = f"{len(sent.refusals)} refused: {sent.refusals[0]}." if sent.refusals else ""
        progress.step.detail = f"{step.note} {refused}".strip()
        # The last warning is about the largest batch, so it is the most useful.
        if warning := step.warning or next(reversed(sent.warnings), ""):
            progress.warn(warning)
        progress.step.short_of_memory = step.short_of_memory
        return None
