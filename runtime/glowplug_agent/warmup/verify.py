"""The warm-up's last two steps, `arena` and `verify`.

`arena` has each worker allocate its arena. `verify` sends new traffic until that finds nothing cold, and then
repeats the warm-up's requests. The engine is warm if those passes take no memory from the device and compile
no kernel.
"""

import asyncio
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from glowplug_agent.api.config import Step
from glowplug_agent.api.status import Outcome
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.engine.plugin_reports import WorkerReport
from glowplug_agent.warmup import arena, explore, messages, outcome
from glowplug_agent.warmup.actions import PlannedStep
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.messages import counted, size
from glowplug_agent.warmup.progress import Progress
from glowplug_agent.warmup.records import Records
from glowplug_agent.warmup.sender import Sender
from glowplug_plugin.compiler_hooks import COMPILER_OF, UNHOOKED

VERIFY_PASSES = 4
EXPLORING_PASSES = 12
# One find shows that the plan has gaps, and a single pass may miss the next.
CLEAN_PASSES_AFTER_A_FIND = 3
# Less growth than this comes from another stream or from torch's small pool, where no arena helps.
REGROW_BYTES = 64 << 20


class Change:
    """What one worker allocated and compiled between two of its reports."""

    def __init__(self, before: WorkerReport, after: WorkerReport) -> None:
        old, new = before.sample.allocator, after.sample.allocator
        self.label = after.label
        self.measured = bool(old and new)
        self.compiles = after.compiles - before.compiles
        self.kernels = {c.name.partition("(")[0] for c in after.recent_compiles if c.number > before.compiles}
        self.allocations = new.device_allocs - old.device_allocs if old and new else 0
        self.growth = max(0, new.reserved_bytes - old.reserved_bytes) if old and new else 0

    @property
    def is_cold(self) -> bool:
        return bool(self.allocations or self.compiles)


@dataclass(frozen=True)
class Exploring:
    """What `verify` needs to send new traffic. `was_done` if this boot has explored before."""

    engine: Engine
    # The steps that the user skipped, or that failed.
    left_out: Collection[str]
    records: Records
    seconds: float
    was_done: bool = False

    def planned(self, seed: int) -> PlannedStep:
        return PlannedStep(Step.VERIFY, explore.traffic(self.engine, seed, self.left_out), tolerant=True)


@dataclass
class Findings:
    """What the passes of new traffic found."""

    passes: int = 0
    # Since the last find.
    clean_passes: int = 0
    cold: list[Change] = field(default_factory=list)
    # Requests that vLLM did not take, or did not answer.
    failed: int = 0
    # Whether that was most of a pass, and then the warning that it calls for, if any.
    was_refused: bool = False
    obstacle: str = ""
    # Whether the short pass was enough, since an earlier warm-up sent the whole ones.
    was_short: bool = False

    @property
    def are_complete(self) -> bool:
        return self.clean_passes >= (CLEAN_PASSES_AFTER_A_FIND if self.cold else 1)

    def describe(self) -> str:
        failed = f" vLLM refused or failed {self.failed} of its requests." if self.failed else ""
        if self.was_refused:
            return failed.strip()
        if self.was_short:
            return f"An earlier warm-up explored, and a sample of new traffic found nothing.{failed}"
        if not self.cold:
            extent = "One pass of new traffic" if self.passes else "New traffic ran out of time, and"
            return f"{extent} found nothing.{failed}"
        kernels = sorted({name for change in self.cold for name in change.kernels})
        named = f" ({', '.join(kernels[:3])}{', ...' * (len(kernels) > 3)})" if kernels else ""
        found = []
        if compiles := sum(change.compiles for change in self.cold):
            found.append(counted(compiles, "cold kernel") + named)
        if allocations := sum(change.allocations for change in self.cold):
            found.append(counted(allocations, "device allocation"))
        end = f"and then nothing in {counted(self.clean_passes, 'pass', 'passes')}"
        if not self.clean_passes:
            end = f"and was still finding some on {self.cold[-1].label} when it had to stop"
        return f"New traffic found {' and '.join(found)}, {end}.{failed}"


class Proof:
    """Allocates the arena and verifies the warm-up. `nudge` is the request that makes an idle worker step."""

    def __init__(
        self, members: EngineProcesses, sender: Sender, progress: Progress, nudge: Request | None
    ) -> None:
        self._processes, self._sender, self._progress, self._probe = members, sender, progress, nudge

    async def arena(self) -> None:
        if self._processes.gpus:
            await self._allocate(0)
        else:
            self._progress.skip("There is no CUDA allocator on this device.")

    async def _allocate(self, extra: int) -> None:
        if self._probe is None:
            return self._progress.warn("No request makes the engine take a step, so there is no arena.")
        probe = PlannedStep(Step.ARENA, [self._probe], required=True)
        step = partial(self._sender.run, probe, self._progress.step)
        if problem := await arena.allocate(self._processes, step, extra=extra):
            return self._progress.warn(problem, Step.ARENA)
        self._progress[Step.ARENA].detail = arena.describe(self._processes)
        return None

    async def _changes_since(self, before: Sequence[WorkerReport]) -> list[Change]:
        known = {worker.id: worker for worker in before}
        return [Change(known[w.id], w) for w in await self._processes.refresh() if w.id in known]

    async def _grow_arena(self, changes: Sequence[Change]) -> None:
        growth = max((change.growth for change in changes), default=0)
        if self._progress[Step.ARENA].outcome is Outcome.PASSED and growth >= REGROW_BYTES:
            await self._allocate(growth)

    async def verify(self, steps: Sequence[PlannedStep], exploring: Exploring | None = None) -> None:
        """Explores, and then repeats `steps` until a pass changes nothing. Otherwise warns."""
        progress = self._progress
        findings = await self._explore(exploring) if exploring else None
        result, problems = await self._repeat(steps)
        if not (progress.step.requests or problems):
            return progress.skip("There is no request to repeat.")
        said = findings.describe() if findings else ""
        if findings and findings.cold and not findings.clean_passes:
            problems.append(f"{said} {messages.STILL_FINDING}")
        if findings and findings.obstacle:
            problems.append(f"Most of the new traffic failed, so it proves little. {findings.obstacle}")
        if errors := self._processes.errors:
            problems.append(f"The plugin failed in part, so verification is incomplete ({errors[0]}).")
        if unseen := {name for worker in self._processes.workers for name in worker.unseen_compilers}:
            result += f" {messages.unseen(sorted(unseen))}"
            # The others offer no hook in any version, and their builds do leave files.
            if unseen - {COMPILER_OF[cache] for cache in UNHOOKED}:
                problems.append(f"{messages.unseen(sorted(unseen))} {messages.UNKNOWN_COMPILER}")
        if problems:
            return progress.warn(" ".join(problems))
        return progress.conclude(f"{said} {result}".strip())

    async def _explore(self, exploring: Exploring) -> Findings | None:
        """Sends passes of new traffic. If a warm-up did so before, it starts with a short one."""
        records, findings = exploring.records, Findings()
        short = exploring.planned(explore.SHORT_SEED)
        if not (short.actions or exploring.planned(1).actions):
            return None
        async with self._sender.watching():
            deadline = asyncio.get_running_loop().time() + exploring.seconds
            if exploring.was_done or records.cover(short):
                await self._exploring_pass(short, findings, deadline)
                if findings.are_complete:
                    findings.was_short = True
                    return findings
                findings.was_refused, findings.obstacle = False, ""
            for seed in range(1, EXPLORING_PASSES + 1):
                step = exploring.planned(seed)
                if not await self._exploring_pass(step, findings, deadline) or findings.are_complete:
                    break
        if findings.are_complete:
            records.note(short)
        return findings

    async def _exploring_pass(self, step: PlannedStep, findings: Findings, deadline: float) -> bool:
        """Returns whether the pass counts: it ended in time, and vLLM answered most of it."""
        before, counts = await self._processes.refresh(), False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                sent = await self._sender.run(step, self._progress.step)
            findings.failed += sent.failed
            counts = sent.failed <= len(step.actions) // 2
            if not counts:
                result, detail = outcome.decide(
                    step.name, tokens=0, refusals=sent.refusals, warnings=sent.warnings
                )
                findings.was_refused, findings.obstacle = True, detail * (result is Outcome.WARNING)
        changes = await self._changes_since(before)
        findings.passes += counts
        findings.clean_passes += counts
        if cold := [change for change in changes if change.is_cold]:
            findings.cold += cold
            findings.clean_passes = 0
            await self._grow_arena(changes)
        return counts

    async def _repeat(self, steps: Sequence[PlannedStep]) -> tuple[str, list[str]]:
        """Repeats `steps`, growing the arena in between. Returns what that showed, and any problems."""
        progress = self._progress
        for number in range(1, VERIFY_PASSES + 1):
            before = await self._processes.refresh()
            known = {step.name for step in progress.report.steps if step.outcome is Outcome.WARNING}
            shortfalls = []
            for step in steps:
                sent = await self._sender.run(step, progress.step)
                result, detail = outcome.decide(
                    step.name, tokens=progress.step.tokens, refusals=sent.refusals, warnings=sent.warnings
                )
                shortfalls += [detail] if result is Outcome.WARNING and step.name not in known else []
            changes = await self._changes_since(before)
            unsettled = next((change for change in changes if change.is_cold), None)
            if unsettled is None:
                allocated = "allocated and " if any(change.measured for change in changes) else ""
                return f"Pass {number} of the warm-up's requests {allocated}compiled nothing.", shortfalls[
                    -1:
                ]
            if number < VERIFY_PASSES:
                await self._grow_arena(changes)
        assert unsettled
        return "", [
            f"Pass {number} still made {unsettled.allocations} device allocations ({size(unsettled.growth)}) "
            f"and {unsettled.compiles} compiles on {unsettled.label}. Requests from outside can cause that. "
            f"If there were none: {messages.MEMORY_REMEDY}"
        ]
