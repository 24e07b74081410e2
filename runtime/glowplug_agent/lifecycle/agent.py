"""Owns the pod's phase, and starts a warm-up whenever the phase calls for one."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from glowplug_agent.api import names
from glowplug_agent.api.config import AgentConfig, Step
from glowplug_agent.api.speed import Gate
from glowplug_agent.api.status import Phase
from glowplug_agent.api.unwarmable import Obstacle
from glowplug_agent.caches.annotation import read_siblings
from glowplug_agent.caches.exchange import EngineState, Exchange
from glowplug_agent.engine import startup
from glowplug_agent.engine.discovery import Boot, Boots
from glowplug_agent.engine.health import Health
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.engine.plugin_reports import WorkerReport
from glowplug_agent.group.leader import Leader
from glowplug_agent.group.nodes import Group
from glowplug_agent.group.protocol import Standing
from glowplug_agent.group.relay import Relay
from glowplug_agent.lifecycle.state import Journal, Record
from glowplug_agent.memory.trends import MemoryTracker
from glowplug_agent.warmup import messages
from glowplug_agent.warmup.engine import ranks_of
from glowplug_agent.warmup.progress import warnings_of
from glowplug_agent.warmup.records import sweeps_to_build_ahead
from glowplug_agent.warmup.run import WarmupError, WarmupRun

log = logging.getLogger("glowplug")

TICK_SECONDS = 0.5
# The wait after a failed warm-up. If the engine was dying or falling asleep, its report comes just after.
HINDSIGHT_SECONDS = 0.5
# A blocked pod holds a GPU, and nothing else would try again. The pause doubles after each failure.
RETRY_SECONDS, MAX_RETRY_SECONDS = 60.0, 900.0
# An engine that outlives one of its processes by this long has scaled itself down, and is warmed again.
SHRUNK_SECONDS = 30.0

UNHEALTHY = "vLLM's /health answers 503. See its log."


@dataclass(frozen=True)
class Facts:
    """What the phase depends on, at one moment. `members` counts the connected vLLM processes."""

    boot: str | None
    members: int = 0
    # How often vLLM slept, woke, updated weights or captured graphs again. Each calls for a new warm-up.
    flushes: int = 0
    asleep: bool = False
    draining: bool = False
    observing: bool = False
    # It has no API server that the agent could warm, and never will.
    unwarmable: bool = False


def engine_is_whole(facts: Facts, record: Record) -> bool:
    """Whether vLLM runs with all the processes that it was warmed with. Not so as it dies or reconnects."""
    return facts.boot is not None and (facts.boot != record.boot or facts.members >= record.members)


def phase_of(facts: Facts, record: Record) -> Phase:
    """Decides the phase from the engine's present state and the record of its last warm-up."""
    if facts.draining:
        return Phase.DRAINING
    if not engine_is_whole(facts, record):
        # If the warm-up killed the engine, the phase stays Failed while it starts again.
        return Phase.FAILED if record.failure else Phase.STARTING
    if facts.unwarmable:
        return Phase.FAILED
    if facts.asleep:
        return Phase.ASLEEP
    if facts.observing:
        return Phase.OBSERVING
    if (facts.boot, facts.flushes) != (record.boot, record.flushes):
        return Phase.WARMING
    if record.failure:
        return Phase.FAILED
    return Phase.OBSERVING if record.had_no_work else Phase.WARM


def cannot_warm(obstacle: Obstacle) -> str:
    return f"glowplug cannot warm this vLLM: `{obstacle.flag}` {obstacle.why}. {obstacle.remedy}."


class Agent:
    """Warms the engine and knows the pod's phase, which it works out on each call so that it is never stale.

    `members` are the connected vLLM processes, and `lookout` is the memory tracker. In a `group`, the agent
    is either its `leader`, or a `relay` that leaves the warm-up to the leader.
    """

    def __init__(
        self,
        members: EngineProcesses,
        boots: Boots,
        config: AgentConfig,
        shared: Path,
        caches: Exchange | None = None,
        siblings_file: Path | None = None,
        group: Group | None = None,
    ) -> None:
        group = None if config.observe_only else group
        self.leader = Leader(group, members) if group and not group.node else None
        self.relay = Relay(group, members) if group and group.node else None
        self.members, self.boots, self.health = members, boots, Health(boots)
        self.caches = caches or Exchange(shared, None, names.PORT, members, observe_only=config.observe_only)
        self._config, self._observe_only = config.warmup, config.observe_only
        self._record_file = shared / names.STATE_FILE
        self.record = Record.load(self._record_file)
        self._journal_file, self._siblings_file = shared / names.JOURNAL_FILE, siblings_file
        self.journal = Journal.load(self._journal_file)
        self.warmup: WarmupRun | None = None
        # Why the pod is out of the Service for the moment. The journal's `leave` is for good.
        self.hold = ""
        # True while the engine may be hung. Another warm-up would only hide that.
        self.in_doubt = False
        # Whether /readyz has ever passed. It is False, which means no users, only if the kubelet asks it.
        self.admitted: bool | None = True if self.record.boot else None
        self._whole_at = time.monotonic()
        self.lookout = MemoryTracker()
        self._requests_read = self._requests_version()
        self._last_try, self._retry_pause = time.monotonic(), RETRY_SECONDS
        self.lookout.set_baselines(self.record.baselines, self.record.first_baselines)
        members.on_worker, members.build_ahead = self._watch, sweeps_to_build_ahead(config)

    @property
    def draining(self) -> str:
        """Why the pod is out of the Service, or nothing."""
        boot, leave = self.boots.current(), self.journal.leave
        if leave and boot and boot.id == leave.boot:
            return leave.why
        # A warm-up reports such an engine in its own words.
        is_unhealthy = boot and boot.id == self.record.boot and self.health.failing_seconds
        return self.hold or (UNHEALTHY if is_unhealthy else "")

    @property
    def facts(self) -> Facts:
        boot = self.boots.current()
        return Facts(
            boot.id if boot else None,
            len(self.members),
            self.members.flushes,
            self.members.asleep,
            draining=bool(self.draining),
            observing=self._observe_only or bool(boot and boot.headless),
            unwarmable=bool(boot and boot.obstacle) and not self._observe_only,
        )

    def _watch(self, report: WorkerReport) -> None:
        if self.is_in_service:
            self.lookout.add(report.id, report.sample, time.monotonic())

    def take_baselines(self) -> None:
        """Stores each worker's memory as its baseline. The first is kept too, so no repair hides a leak."""
        record = self.record
        record.baselines = {worker.id: worker.sample for worker in self.members.workers}
        record.first_baselines = {
            worker: record.first_baselines.get(worker, sample) for worker, sample in record.baselines.items()
        }
        record.save(self._record_file)
        self.lookout.set_baselines(self.record.baselines, self.record.first_baselines)

    @property
    def phase(self) -> Phase:
        return phase_of(self.facts, self.record)

    @property
    def ready(self) -> bool:
        facts = self.facts
        phase = phase_of(facts, self.record)
        alive = engine_is_whole(facts, self.record) and not self.members.last_crash
        serves = (
            self._config.on_failure == "Serve" and alive and not (facts.unwarmable or self.record.held_by)
        )
        return phase in (Phase.WARM, Phase.OBSERVING) or (phase is Phase.FAILED and serves)

    @property
    def standing(self) -> Standing | None:
        """What the leader has said, if this is a worker of a group."""
        return self.relay.standing if self.relay else None

    @property
    def is_in_service(self) -> bool:
        """Whether users' requests may reach its ranks. A worker is Ready long before its group is."""
        return self.ready and (self.standing is None or self.standing.ready)

    @property
    def may_have_served(self) -> bool:
        """Whether the running boot may have had users' requests."""
        return self.facts.boot == self.record.boot and self.admitted is not False

    def answer_probe(self, *, from_kubelet: bool) -> bool:
        """Returns `ready`, and remembers whether the pod was ever let into its Service."""
        ready = self.ready
        if ready or (from_kubelet and self.admitted is None):
            self.admitted = ready
        return ready

    def engine_state(self) -> EngineState:
        if standing := self.standing:
            return EngineState(self.boots.current() is not None, standing.ready, standing.warmup_seconds)
        report = self.record.report if self.phase is Phase.WARM else None
        return EngineState(self.boots.current() is not None, self.ready, report.seconds if report else None)

    @property
    def stage(self) -> str | None:
        """What a starting vLLM is doing. None while a worker of the last warm-up is still there."""
        if any(worker.id in self.record.baselines for worker in self.members.workers):
            return None
        return "caches" if self.caches.holds_engine else startup.current_stage(self.members)

    def _starting_message(self) -> str:
        stage = self.stage
        if stage is None and self.leader and self.leader.absent:
            return f"Waiting for the ranks on {self.leader.absent}, which have stopped reporting."
        if stage is None:
            return "Waiting for vLLM, one of whose processes has stopped."
        if stage == "imports" and not self.caches.plugin_has_run:
            # Its image may still be pulling, and without the plugin nothing ever tells its stage.
            return "Waiting for vLLM to start and import its code (stage `imports`)."
        doing = "taking its compile caches" if stage == "caches" else startup.DOING[stage]
        return f"vLLM is {doing} (stage `{stage}`)."

    @property
    def message(self) -> str:
        match self.phase:
            case Phase.STARTING:
                return self._starting_message()
            case Phase.WARMING:
                run = self.warmup
                if not run and self.leader and self.leader.absent:
                    return f"Waiting for the agent on {self.leader.absent} to join the group."
                return f"Running warm-up step `{run.progress.step.name}`." if run else "Warming up."
            case Phase.ASLEEP:
                return "vLLM is asleep or paused. Wake it by the pod's own address."
            case Phase.DRAINING:
                return self.draining
            case Phase.OBSERVING if self.relay and self.standing:
                return f"A worker of {self.relay.group.host(0)}, whose agent warms and judges its ranks."
            case Phase.OBSERVING if self.record.had_no_work:
                return " ".join(["Measuring only.", *warnings_of(self.record.report)[:1]])
            case Phase.OBSERVING:
                why = "`observeOnly` is set" if self._observe_only else "this pod has no API server"
                return f"Measuring only, since {why}."
            case Phase.FAILED:
                boot = self.boots.current()
                return cannot_warm(boot.obstacle) if boot and boot.obstacle else self.record.failure
            case Phase.WARM:
                seconds = self.record.report.seconds if self.record.report else 0
                return " ".join([f"Warmed in {seconds:.1f} s.", *warnings_of(self.record.report)[:1]])

    async def run(self) -> None:
        shown = None
        while True:
            phase, boot = self.phase, self.boots.current()
            if self.ready and not self.journal.was_ready:
                self.journal.was_ready = True
                self.journal.save(self._journal_file)
            if boot is None:
                # The workers of the last group may outlive its leader, and find this one under its name.
                self.members.forget_unlinked()
                self.members.ended.clear()
            if phase is not shown:
                shown = phase
                level = logging.ERROR if phase is Phase.FAILED else logging.INFO
                log.log(level, "%s: %s", phase, self.message)
            if boot is None or self.members.last_crash or engine_is_whole(self.facts, self.record):
                self._whole_at = time.monotonic()
            elif time.monotonic() - self._whole_at > SHRUNK_SECONDS:
                self.record = Record(compiles=self.record.compiles)
            if boot and phase is Phase.WARMING and not self._awaits_group(boot):
                await self._warm(boot)
            elif boot and phase is Phase.FAILED and not self.ready and self._worth_another_try():
                self._retry_pause = min(2 * self._retry_pause, MAX_RETRY_SECONDS)
                self._requests_read = self._requests_version()
                self.record = Record(compiles=self.record.compiles)
            else:
                if boot and self.standing:
                    self._follow(boot, self.standing)
                elif boot and phase is Phase.OBSERVING:
                    self._observe(boot)
                await self._tick()

    def _awaits_group(self, boot: Boot) -> bool:
        return bool(self.leader and self.leader.awaits(boot.id, ranks_of(self.members, boot.settings)))

    def _follow(self, boot: Boot, standing: Standing) -> None:
        """Takes a worker's baselines from its leader, so that its own status and metrics are true."""
        proved = {name: getattr(standing, name) for name in ("baselines", "first_baselines", "compiles")}
        record = Record(boot=boot.id, members=len(self.members), flushes=self.members.flushes, **proved)
        if record != self.record:
            if record.first_baselines != self.record.first_baselines:
                self.lookout = MemoryTracker()
            self.record = record
            record.save(self._record_file)
            self.lookout.follow(record)

    def _observe(self, boot: Boot) -> None:
        facts, old, workers = self.facts, self.record, self.members.workers
        # With no API server to say so, only a step shows that the KV cache has been made.
        started = not boot.headless or all(worker.steps for worker in workers)
        if started and (boot.id, facts.flushes) != (old.boot, old.flushes):
            self.record = Record(
                boot=boot.id,
                members=facts.members,
                flushes=facts.flushes,
                first_baselines=old.first_baselines,
                compiles={worker.id: old.compiles.get(worker.id, worker.compiles) for worker in workers},
            )
            self.take_baselines()

    def _gate(self) -> Gate | None:
        """What the pod's annotation says now. No limit holds for a pod that has been Ready."""
        siblings = read_siblings(self._siblings_file)
        gate = siblings.gate if siblings else None
        return (
            gate.model_copy(update={"max_slowdown_percent": None})
            if gate and self.journal.was_ready
            else gate
        )

    def _worth_another_try(self) -> bool:
        due = time.monotonic() - self._last_try > self._retry_pause
        edited = self._requests_version() != self._requests_read
        edited |= bool(self.record.held_by and self.record.held_by != self._gate())
        facts = self.facts
        # A node has joined late.
        edited |= bool(self.leader) and facts.members > self.record.members
        return (
            (due or edited)
            and not (self.in_doubt or facts.unwarmable)
            and engine_is_whole(facts, self.record)
        )

    async def _tick(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TICK_SECONDS):
                await self.members.changed()

    def _requests_version(self) -> int | None:
        """The requests file's mtime. The kubelet updates a mounted ConfigMap, so a fix needs no new pod."""
        with contextlib.suppress(OSError):
            if self._config.requests_file:
                return Path(self._config.requests_file).stat().st_mtime_ns
        return None

    def _fatal_steps(self, boot: Boot) -> list[str]:
        """The steps that vLLM died in. A boot that survives clears them: the cause may have been another."""
        record = self.record
        return record.fatal_steps if record.failure or record.boot == boot.id else []

    async def _warm(self, boot: Boot) -> None:
        """Runs one warm-up and records the result. A drain or a sleep cancels it, and leaves no record."""
        processes, began = self.members, self.facts
        interruptions, processes.last_crash = processes.interruptions, ""
        earlier = self.record if self.record.boot == boot.id and not self.record.failure else None
        self._requests_read, fatal = self._requests_version(), self._fatal_steps(boot)
        self.warmup = run = WarmupRun(
            boot, processes, self._config, after_flush=bool(earlier), fatal=fatal, read_gate=self._gate
        )

        def engine_stopped() -> bool:
            now = self.facts
            return bool(processes.last_crash) or now.boot != began.boot or now.members < began.members

        def interrupted() -> bool:
            return bool(self.draining) or processes.asleep or processes.interruptions != interruptions

        task = asyncio.create_task(_failure_of(run))
        try:
            while not (task.done() or engine_stopped() or interrupted()):
                tick = asyncio.create_task(self._tick())
                await asyncio.wait([task, tick], return_when=asyncio.FIRST_COMPLETED)
                tick.cancel()
            failure = task.result() if task.done() else ""
        finally:
            task.cancel()
            await asyncio.wait([task])
        if failure:
            await asyncio.sleep(HINDSIGHT_SECONDS)
        await processes.refresh()
        self.warmup = None
        if self.draining:
            return
        if engine_stopped():
            failure = messages.engine_stopped(run.progress.step.name, processes.last_crash)
            fatal = [*fatal, run.progress.step.name]
        elif interrupted() or task.cancelled():
            return
        self.record = self._record_of(run, began, failure, earlier)
        self.record.fatal_steps = sorted(set(fatal))
        if not earlier:
            self.lookout = MemoryTracker()
        self.take_baselines()
        self._last_try = time.monotonic()
        if not failure:
            self._retry_pause = RETRY_SECONDS

    def _record_of(self, run: WarmupRun, facts: Facts, failure: str, earlier: Record | None) -> Record:
        workers, report = self.members.workers, run.progress.report
        if earlier and earlier.report:
            # After a flush only the last steps ran again. The others' results still hold.
            again = {step.name: step for step in report.steps}
            steps = [again.get(step.name, step) for step in earlier.report.steps]
            report = report.model_copy(update={"steps": steps})
        # Under `Block`, any other failure keeps the pod unready by itself.
        serves, held = not failure or self._config.on_failure == "Serve", run.speed.failure
        if serves and not earlier and Step.SPEED not in self._config.skip:
            held = run.speed.holding_failure(failure)
        serves, marks = serves and not held, self.record.compiles
        compiles = {w.id: marks.get(w.id, w.compiles) for w in workers if serves or w.id in marks}
        return Record(
            boot=facts.boot or "",
            members=facts.members,
            flushes=facts.flushes,
            failure=held or failure,
            held_by=run.speed.gate if held else None,
            speed=earlier.speed if earlier else run.speed.report,
            had_no_work=run.had_no_work or bool(earlier and earlier.had_no_work),
            engine=run.engine.summary() if run.engine else None,
            report=report,
            ended_at=time.time(),
            first_baselines=earlier.first_baselines if earlier else {},
            compiles=compiles,
        )


async def _failure_of(run: WarmupRun) -> str:
    try:
        await run.run()
    except WarmupError as error:
        return str(error)
    except Exception as error:
        log.exception("The warm-up failed in a way that glowplug does not expect.")
        step = run.progress.step.name
        return f"Warm-up failed in step `{step}` with {type(error).__name__}. See the agent's log."
    return ""
