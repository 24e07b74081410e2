"""The warm-up's use of kernel records: loading them, and shortening the sweeps that they cover.

A worker notes which kernels a finished sweep needed. If a later start has loaded them all, that sweep sends
only its spot checks. Should one of those compile anything, the whole sweep runs after all.
"""

import asyncio
import contextlib
import hashlib
from dataclasses import replace

from glowplug_agent.api.config import AgentConfig, Step, Warmup
from glowplug_agent.api.status import StepReport
from glowplug_agent.engine import startup
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup.actions import Ladder, PlannedStep
from glowplug_agent.warmup.progress import Progress
from glowplug_agent.warmup.sender import Sender, Sent

# The share of the warm-up's time-out that loading may take. It is long only if kernels have to be built.
LOAD_SHARE = 1 / 4
# How long the agent waits for a worker's disk.
DISK_SECONDS = 5
# A smaller tensor comes from torch's small pool, and never from the arena.
LASTING_BYTES = 1 << 20


def sweeps_to_build_ahead(config: AgentConfig) -> list[str] | None:
    skip = config.warmup.skip
    if config.observe_only or Step.RECORDED_KERNELS in skip:
        return None
    return [step for step in (Step.SAMPLER_KERNELS, Step.LOGPROB_TOKEN_IDS) if step not in skip]


def _has_ladder(step: PlannedStep) -> bool:
    return any(isinstance(action, Ladder) for action in step.actions)


class Records:
    """The records of all workers, during one warm-up. `ranks` counts those on other nodes too."""

    def __init__(self, processes: EngineProcesses, progress: Progress, config: Warmup, ranks: int) -> None:
        self._processes, self._progress, self._config, self._ranks = processes, progress, config, ranks

    def start_loading(self) -> None:
        """Has the workers read their records while the first steps keep only the API server busy."""
        if Step.RECORDED_KERNELS not in self._config.skip:
            self._processes.tell("load", seconds=self._config.timeout_seconds * LOAD_SHARE)

    async def load(self, sender: Sender, probe: Request | None) -> None:
        """The step `recorded-kernels`. `probe` makes the workers step, which puts the kernels on the GPU."""
        seconds = self._config.timeout_seconds * LOAD_SHARE
        await self._have_workers("load", seconds, seconds + DISK_SECONDS)
        await self._processes.command("place")
        if probe and any(worker.kernels and worker.kernels.recorded for worker in self._processes.workers):
            # Not counted: it is no part of the work that makes a pod warm.
            await sender.run(PlannedStep(Step.RECORDED_KERNELS, [probe]), StepReport(name=""))
            await self._processes.refresh()
        counts = [worker.kernels for worker in self._processes.workers if worker.kernels]
        loaded = min((each.recorded for each in counts), default=0)
        dropped = max((each.dropped for each in counts), default=0)
        note = f" {dropped} records were damaged, out of date or too slow to load." if dropped else ""
        if loaded:
            self._progress.step.detail = f"Loaded {loaded} kernels that earlier starts recorded.{note}"
        else:
            self._progress.skip(note.strip() or "No earlier start has recorded a Triton kernel here.")

    async def sweep(self, step: PlannedStep, sender: Sender) -> tuple[Sent, str]:
        """Sends a sweep, or its spot checks if they are enough. Returns the result, and a note."""
        processes, report = self._processes, self._progress.step
        if step.spot_checks is not None and self.cover(step):
            if not step.spot_checks:
                return Sent(), "Its kernels were loaded from records."
            before = sum(worker.compiles for worker in await processes.refresh())
            sent = await sender.run(replace(step, actions=step.spot_checks), report)
            if sum(worker.compiles for worker in await processes.refresh()) == before:
                return sent, "Its kernels were loaded from records, so it sent only spot checks."
        sent = await sender.run(step, report)
        if not (sent.warnings or sent.refusals):
            self.note(step)
        return sent, sent.note or step.note

    async def measure_peak(self, step: PlannedStep, sender: Sender) -> tuple[Sent, str]:
        """Sends a step whose purpose is to size the arena, or its spot checks if that size is recorded."""
        report = self._progress.step
        if self.cover(step):
            sent = await sender.run(replace(step, actions=step.spot_checks or ()), report)
            return sent, "An earlier start recorded its peak, so only `verify` sends it at full size."
        before = await self._live_bytes()
        sent = await sender.run(step, report)
        # A buffer that it leaves behind must be made before the arena in every start, or it would split that.
        if not (sent.warnings or sent.refusals) and await self._live_bytes() - before < LASTING_BYTES:
            self.note(step)
        return sent, step.note

    async def _live_bytes(self) -> int:
        samples = (worker.sample.allocator for worker in await self._processes.refresh())
        return sum(sample.allocated_bytes for sample in samples if sample)

    def cover(self, step: PlannedStep) -> bool:
        """Whether every rank has loaded all the kernels that `step` needed in an earlier start."""
        name = self._name_of(step)
        # What the model's layers need of a compiler that cannot be seen is in no record.
        if _has_ladder(step) and any(worker.unseen_compilers for worker in self._processes.workers):
            return False
        # A rank that does not report loads no records.
        return 0 < self._ranks <= sum(name in worker.records.covered for worker in self._processes.workers)

    def note(self, step: PlannedStep) -> None:
        """Has the workers note, for later starts, the kernels and the arena that `step` needed."""
        self._processes.tell("swept", name=self._name_of(step))

    async def finish(self) -> None:
        """Has the workers write what is left, and the time that this start took if it was the first."""
        if seconds := startup.seconds_to_warm(self._processes, self._progress.report.seconds):
            await self._have_workers("warmed", seconds, DISK_SECONDS)

    def _name_of(self, step: PlannedStep) -> str:
        """Names a sweep by all that it sends, and by the steps before it, whose kernels it may use too."""
        # With more time, a ladder may get further.
        time = [self._config.timeout_seconds] if _has_ladder(step) else []
        plan = repr([step.actions, sorted(self._config.skip), *time])
        return f"{step.name}-{hashlib.sha256(plan.encode()).hexdigest()[:16]}"

    async def _have_workers(self, do: str, seconds: float, patience: float) -> None:
        """Sends a command, and waits until the workers' disk work is done."""
        processes, count = self._processes, len(self._processes.workers)
        await processes.command(do, seconds=seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                # A worker that dies is not done: the warm-up is then cancelled, and names this step.
                while sum(not worker.records.loading for worker in processes.workers) < count:
                    await processes.changed()
