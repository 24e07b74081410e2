"""Runs one warm-up: inspects the engine, sends the plan, allocates the arena, verifies, and times."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

from glowplug_agent.api.config import Step, Warmup
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.speed import Gate
from glowplug_agent.api.status import Outcome, StepReport
from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import Client, Request, RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.engine.requests import first_accepted
from glowplug_agent.warmup import messages, negotiation, speed_plan, user_plan
from glowplug_agent.warmup.actions import PlannedStep
from glowplug_agent.warmup.engine import Engine, learn, ranks_of, relearn_adapters
from glowplug_agent.warmup.plan import SKIPPED_BY_USER, USER_STEP, plan, repeats, smallest
from glowplug_agent.warmup.probe_request import probe_request_for
from glowplug_agent.warmup.progress import ENGINE_STEP, Progress
from glowplug_agent.warmup.records import Records
from glowplug_agent.warmup.sender import Sender
from glowplug_agent.warmup.speed import SpeedProbe
from glowplug_agent.warmup.user_requests import load_requests
from glowplug_agent.warmup.verify import Exploring, Proof

# The extra time for the arena, after a time-out under `onFailure: Serve`.
LAST_SECONDS = 30
# The wait after a lost connection. If vLLM has died, the run is cancelled in the step that killed it.
DYING_SECONDS = 1.5
# The share of the time-out that each kernel sweep may spend on repeats because of outside traffic.
OUTSIDE_TRAFFIC_SHARE = 1 / 8
# The share of the remaining time that `verify` may spend on new traffic.
EXPLORING_SHARE = 1 / 8
_FATAL = "It was left out, since vLLM stopped in it when it last started."


class WarmupError(Exception):
    """The warm-up failed. The message names the step, the figures and the remedy."""


class WarmupRun:
    """One warm-up of one boot.

    With `after_flush`, only `arena` and `verify` run: a sleep empties torch's cache, but keeps the compiled
    kernels. `fatal` names the steps that vLLM died in when it last started. `read_gate` returns what the
    pod's speed is compared with.
    """

    def __init__(
        self,
        boot: Boot,
        members: EngineProcesses,
        config: Warmup,
        *,
        after_flush: bool,
        fatal: Collection[str],
        read_gate: Callable[[], Gate | None] = lambda: None,
    ) -> None:
        self._boot, self._processes, self._config = boot, members, config
        self._after_flush = after_flush
        # A pod that will serve whatever happens gets all of the warm-up that it can take.
        self._serves_anyway = config.on_failure == "Serve"
        # No pod needs the records or its own figures, so any pod goes without them if they killed vLLM.
        self._fatal = fatal if self._serves_anyway else {*fatal} & {Step.RECORDED_KERNELS, Step.SPEED}
        # After a death the records are read only in their own step, so that a second one names the cause.
        self._loads_early = not (fatal or after_flush)
        # So too the speed probe, which `verify` otherwise sends first.
        self._rehearses = not (after_flush or Step.VERIFY in fatal)
        self._failures: list[str] = []
        self._prove: Callable[[], Proof] | None = None
        self._plan: dict[str, PlannedStep] = {}
        self._plan_for: Engine | None = None
        self._own: Sequence[Request] = ()
        self._refusals: list[RequestError] = []
        # Whether the user's requests made the engine take a step. Some routes' answers count no tokens.
        self._stepped = False
        self.progress = Progress(members)
        self._ranks = ranks_of(members, boot.settings)
        self._records = Records(members, self.progress, config, self._ranks)
        self._sender: Sender | None = None
        self.speed = SpeedProbe(members, self.progress, read_gate)
        self.engine: Engine | None = None
        # True if no step fits the model, or all that do are skipped. It may serve, but it is not warm.
        self.had_no_work = False

    async def run(self) -> None:
        seconds = self._config.timeout_seconds
        self._deadline = time.monotonic() + seconds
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
            # It keeps its own time, so that it cannot time out a pod that is warm.
            if not self._after_flush and (self._serves_anyway or not self._failures):
                await self._time_speed()
        if self._failures:
            raise WarmupError(self._failures[0])
        if not self._after_flush:
            await self._records.finish()

    async def _allocate_arena_anyway(self) -> None:
        """Allocates the arena after a time-out, if the pod will serve. The warm-up has emptied its cache."""
        if self._serves_anyway and self._prove and self.progress[Step.ARENA].outcome is Outcome.PENDING:
            with contextlib.suppress(TimeoutError, RequestError):
                async with asyncio.timeout(LAST_SECONDS):
                    await self._measured_step(Step.ARENA, self._prove().arena)

    async def _time_speed(self) -> None:
        engine, sender, speed, skip = self.engine, self._sender, self.speed, self._config.skip
        if not (engine and sender) or self._processes.last_crash:
            return
        async with self.progress.running(Step.SPEED):
            if Step.SPEED in skip:
                speed.skip(SKIPPED_BY_USER)
            elif self.had_no_work:
                speed.skip("Nothing was warmed.")
            elif Step.SPEED in self._fatal and not speed.decides:
                speed.skip(_FATAL)
                self.progress.warn(_FATAL)
            elif self._failures and not speed.decides:
                # They would not be the figures of a warm pod.
                speed.skip("The warm-up has failed.")
            else:
                await speed.run(engine, sender, {*skip, *self._fatal})
        if speed.lost_connection:
            await asyncio.sleep(DYING_SECONDS)
        if speed.failure:
            self._failures.insert(0, speed.failure)

    async def _stages(self, client: Client) -> None:
        progress, skip = self.progress, self._config.skip
        self._own = own = self._own_requests()
        if self._loads_early:
            self._records.start_loading()
        async with progress.running(ENGINE_STEP):
            self.engine = await self._inspect_engine(client)
            for route in negotiation.STEPS if self._after_flush else ():
                self.engine = await negotiation.negotiate(route, client.send, self.engine, skip, own)
        spare_seconds = self._config.timeout_seconds * OUTSIDE_TRAFFIC_SHARE
        self._sender = sender = Sender(client, self._processes, self.engine, spare_seconds, self._deadline)
        names = [] if self._after_flush else list(self._planned())
        if names:
            # It ends with a request, so it comes once the accepted forms are known.
            names.insert(names.index(Step.CHAT) + 1, Step.RECORDED_KERNELS)
        last = [Step.ARENA, Step.VERIFY, *([] if self._after_flush else [Step.SPEED])]
        progress.report.steps += (StepReport(name=name) for name in (*names, *last))

        self._prove = partial(self._prove_with, sender)
        for name in names:
            if name == Step.RECORDED_KERNELS:
                probe = smallest(self.engine, self.engine.model)
                await self._measured_step(Step.RECORDED_KERNELS, partial(self._records.load, sender, probe))
                continue
            adapters = self.engine.adapters
            await self._step(name, partial(self._send, client, sender, name))
            if self.engine.adapters != adapters:
                await self._step(Step.LORA, partial(self._send, client, sender, Step.LORA))
        if names and not self._failures:
            self._demand_work(self.engine)
        broken = {*self._fatal, *(s.name for s in progress.report.steps if s.outcome is Outcome.FAILED)}
        proof = self._prove()
        await self._measured_step(Step.ARENA, proof.arena)
        repeated = [step for step in repeats(self.engine, skip, own) if step.name not in broken]
        left_out, seconds = {*skip, *broken}, sender.seconds_left() * EXPLORING_SHARE
        repeated += speed_plan.rehearsal(self.engine, left_out) if self._rehearses else []
        exploring = Exploring(self.engine, left_out, self._records, seconds, self._after_flush)
        await self._measured_step(Step.VERIFY, partial(proof.verify, repeated, exploring))
        dialect = self.engine.dialect
        if self._after_flush and not own and dialect.completions_refusal and not dialect.chat:
            # The refusals left `verify` nothing to repeat. The user's own requests may not be repeatable.
            self._demand_work(self.engine)

    def _planned(self) -> dict[str, PlannedStep]:
        """The plan for what is known of the engine so far. Steps find out its dialect, and load adapters."""
        assert self.engine
        if self._plan_for is not self.engine:
            self._plan = {step.name: step for step in plan(self.engine, self._config.skip, self._own)}
            self._plan_for = self.engine
        return self._plan

    def _prove_with(self, sender: Sender) -> Proof:
        assert self.engine
        engine = self.engine
        # No step has shown that a pooling model accepts its smallest request.
        forms = smallest(engine, engine.model), probe_request_for(engine.summary(), self._config)
        return Proof(self._processes, sender, self.progress, first_accepted([*filter(None, forms)]))

    def _demand_work(self, engine: Engine) -> None:
        """Fails a warm-up that was refused all work, and warns if there was none to ask for."""
        dialect, steps = engine.dialect, self.progress.report.steps
        if not (self._stepped or any(step.tokens for step in steps)):
            skips = bool(self._config.skip and smallest(engine, engine.model))
            refusals = [*filter(None, (dialect.chat_refusal, dialect.completions_refusal)), *self._refusals]
            # If a route generates, it is `skip` that left no work, whatever the other route said.
            if not refusals or (skips and "generate" in engine.tasks):
                self.had_no_work = True
                self.progress.warn(
                    messages.ALL_SKIPPED if skips else messages.nothing_sent(engine.tasks), ENGINE_STEP
                )
                return
            self._failures.append(messages.no_work(refusals))
            if not self._serves_anyway:
                raise WarmupError(self._failures[0])
        elif dialect.completions_refusal and not dialect.chat:
            self.progress.warn(messages.no_route(dialect.completions_refusal), ENGINE_STEP)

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
        if flag := self._boot.refused_flag:
            raise WarmupError(f"glowplug cannot warm a vLLM that has `{flag}`. Remove that flag.")
        engine = await learn(client, self._processes, settings, self._own)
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
        if len(workers) < self._ranks:
            shortfall = f"Only {len(workers)} of {self._ranks} ranks report."
            if not self._processes.is_leader:
                progress.warn(f"{shortfall} The rest get no arena and are not verified.")
                return engine
            self._failures.append(
                f"Warm-up failed in step `{ENGINE_STEP}`: {shortfall} {messages.JOIN_REMEDY}"
            )
            if not self._serves_anyway:
                raise WarmupError(self._failures[0])
        return engine

    async def _step(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with self.progress.running(name):
                if name in self._fatal:
                    self.progress.warn(_FATAL)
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

    async def _send(self, client: Client, sender: Sender, name: str) -> None:
        assert self.engine
        if name in negotiation.STEPS:
            skip = self._config.skip
            send = client.send if name in skip else partial(self._send_counted, client)
            self.engine = await negotiation.negotiate(name, send, self.engine, skip, self._own)
        step, progress = self._planned()[name], self.progress
        before = self._engine_steps()
        if step.sweep:
            sent, note = await self._records.sweep(step, sender)
        elif step.spot_checks and Step.VERIFY not in self._config.skip:
            sent, note = await self._records.measure_peak(step, sender)
        else:
            sent, note = await sender.run(step, progress.step), step.note
        if name == USER_STEP and step.actions:
            await self._processes.refresh()
            self._stepped = self._engine_steps() > before and any(map(user_plan.may_work, self._own))
            sent.warnings += await self._note_adapters(client, self.engine)
        refusals = [step.refusal] if step.refusal else sent.refusals
        self._refusals += refusals
        progress.conclude(note, refusals, [*sent.warnings, *filter(None, [step.warning])])
        progress.step.short_of_memory = step.short_of_memory

    async def _send_counted(self, client: Client, request: Request) -> None:
        self.progress.step.tokens += await client.send(request)
        self.progress.step.requests += 1

    def _engine_steps(self) -> int:
        return sum(worker.steps for worker in self._processes.workers)

    async def _note_adapters(self, client: Client, engine: Engine) -> list[str]:
        """Learns the adapters again if the user's requests changed them, and returns any warnings."""
        if not (wanted := user_plan.adapters_after(self._own)):
            return []
        self.engine = await relearn_adapters(client, engine, self._boot.settings)
        paths = self.engine.adapter_paths
        return [
            messages.other_adapter(name) for name in wanted if paths.get(name) not in (None, "", wanted[name])
        ]
