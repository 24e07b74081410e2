"""The warm-up's last step, `speed`: it times the speed probe, and holds back a version that is too slow.

Noise only ever adds time, so a part's figure is its fastest run, and measuring again can only lower it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Sequence

from glowplug_agent.api.config import Step
from glowplug_agent.api.speed import Gate, Speed, SpeedReport, Timing
from glowplug_agent.api.status import Outcome
from glowplug_agent.api.text import sanitise
from glowplug_agent.engine.http import RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup import gate, messages, speed_plan
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.needs import NotApplicableError
from glowplug_agent.warmup.progress import Progress
from glowplug_agent.warmup.sender import Sender
from glowplug_agent.warmup.speed_plan import Part
from glowplug_agent.warmup.verify import Change

# The parts run once, and then again for each of these, unless that many seconds have gone by.
MORE_RUNS_WITHIN = (10.0, 5.0, 1.0, 1.0)
# Parts that are too slow get further rounds, each after a pause, so that passing noise has time to end.
ROUNDS, PAUSE_SECONDS, ROUND_RUNS_WITHIN = 8, 1.0, (0.25, 0.25)
# After this long, no more than the fewest rounds are begun.
ROUNDS_SECONDS, FEWEST_ROUNDS = 45.0, 2
# A pod has its GPU to itself, but shares a CPU with neighbours that may be busy for minutes.
CPU_ROUNDS_SECONDS = 180.0
# The most time that a pod gives a probe that decides nothing, and the least for one that does.
PATIENCE_SECONDS = 30.0
MAX_DEVICE_BYTES = 128

NO_GATE = "The pod was told of no version to compare with, so it is not gated."
_UNMEASURED = f"The pod stays unready, since {gate.FIELD} is set and its speed could not be compared."


def has_another_round(rounds: int, seconds: float, *, cpu: bool) -> bool:
    """Whether parts that are still in doubt are measured again, after `rounds` that took `seconds`."""
    if rounds < FEWEST_ROUNDS:
        return True
    return seconds < CPU_ROUNDS_SECONDS if cpu else rounds < ROUNDS and seconds < ROUNDS_SECONDS


class SpeedProbe:
    """The step for one warm-up. `read_gate` returns what the pod's annotation says now."""

    def __init__(
        self, processes: EngineProcesses, progress: Progress, read_gate: Callable[[], Gate | None]
    ) -> None:
        self._processes, self._progress, self._read_gate = processes, progress, read_gate
        self._device = self._device_now()
        self._parts: list[Part] = []
        self._fastest: dict[str, float] = {}
        self._errors: dict[str, RequestError] = {}
        self.report: SpeedReport | None = None
        # The gate that the pod was last judged by.
        self.gate: Gate | None = None
        self.failure = ""

    def _device_now(self) -> str:
        models = sorted({worker.device_name for worker in self._processes.workers} - {""})
        return sanitise(" + ".join(models), max_bytes=MAX_DEVICE_BYTES)

    @property
    def decides(self) -> bool:
        """Whether the pod must meet a limit."""
        self._device, self.gate = self._device_now() or self._device, self._read_gate()
        return gate.binds(self.gate, self._device)

    @property
    def lost_connection(self) -> bool:
        return any(error.status is None for error in self._errors.values())

    def holding_failure(self, failure: str) -> str:
        """Why the gate keeps the pod unready, if it does, after a warm-up that ended with `failure`."""
        if self.report is None and self.decides:
            # The warm-up broke off before the probe had a result.
            return f"{failure} {_UNMEASURED}".strip()
        return self.failure

    def skip(self, reason: str) -> None:
        """Lets the pod through with no figures."""
        comparison = f"Not compared, since the speed probe did not run. {reason}" if self._read_gate() else ""
        self.report = SpeedReport(device=self._device, comparison=comparison)
        self._progress.skip(reason)

    async def run(self, engine: Engine, sender: Sender, left_out: Collection[str]) -> None:
        try:
            self._parts = speed_plan.parts(engine, left_out)
        except NotApplicableError as reason:
            return self.skip(str(reason))
        started, left = time.monotonic(), sender.seconds_left()
        brief, deadline = (started + choose(left, PATIENCE_SECONDS) for choose in (min, max))
        if left <= 0 and not self.decides:
            return self.skip("The warm-up had no time left for it.")
        before = {worker.id: worker for worker in self._processes.workers}
        await self._measure(sender, self._parts, MORE_RUNS_WITHIN, deadline if self.decides else brief)
        rounds, since = 0, time.monotonic()
        # One sample never condemns a version, however little time the warm-up has left.
        deadline = max(deadline, since + PATIENCE_SECONDS)
        while (doubts := self._doubts()) and time.monotonic() + PAUSE_SECONDS < deadline:
            if not has_another_round(rounds, time.monotonic() - since, cpu=engine.cpu):
                break
            rounds += 1
            await asyncio.sleep(PAUSE_SECONDS)
            await self._measure(sender, doubts, ROUND_RUNS_WITHIN, deadline)
        changes = [Change(before[w.id], w) for w in await self._processes.refresh() if w.id in before]
        return self._conclude(rounds, sum(change.allocations for change in changes))

    async def _measure(
        self, sender: Sender, parts: Sequence[Part], more_within: Sequence[float], deadline: float
    ) -> None:
        """Runs the parts in turn, so that one burst of noise does not spoil every run of one of them."""
        started, working = time.monotonic(), list(parts)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - started):
                for seconds in (*more_within, 0):
                    working = [part for part in working if await self._time(sender, part)]
                    if time.monotonic() - started >= seconds:
                        break

    async def _time(self, sender: Sender, part: Part) -> bool:
        try:
            seconds = await sender.timed(part.make(), self._progress.step)
        except RequestError as error:
            self._errors[part.name] = error
            return False
        self._errors.pop(part.name, None)
        self._fastest[part.name] = min(seconds, self._fastest.get(part.name, seconds))
        return True

    def _judge(self) -> gate.Judgement:
        self.gate = self._read_gate()
        timings = [
            Timing(name=part.name, size=part.size, seconds=round(self._fastest[part.name], 5))
            for part in self._parts
            if part.name in self._fastest
        ]
        planned = [(part.name, part.size) for part in self._parts]
        return gate.judge(Speed(device=self._device, timings=timings), planned, self.gate)

    def _doubts(self) -> list[Part]:
        judgement = self._judge()
        return [part for part in self._parts if part.name in (*judgement.slow, *judgement.untimed)]

    def _conclude(self, rounds: int, allocations: int) -> None:
        judgement, step = self._judge(), self._progress.step
        self.report = report = judgement.report
        again = f"It measured again in {messages.counted(rounds, 'round')}." if rounds else ""
        # `verify` has rehearsed the probe, so it allocates only if that step was skipped or did not settle.
        took = f"It made {messages.counted(allocations, 'device allocation')}." if allocations else ""
        said = (gate.summary(report), report.comparison if self.gate else NO_GATE, again, took)
        note = " ".join(filter(None, said))
        untimed = [part.name for part in self._parts if part.name not in self._fastest]
        if judgement.slow or judgement.untimed:
            self.failure = judgement.refusal or f"{self._trouble(judgement.untimed)} {_UNMEASURED}"
            step.outcome, step.detail = Outcome.FAILED, note
        elif broken := [name for name in untimed if not self._is_refused(name)]:
            self._progress.warn(f"{self._trouble(broken)} {note}")
        else:
            self._progress.conclude(note, [self._errors[name] for name in untimed])

    def _is_refused(self, name: str) -> bool:
        error = self._errors.get(name)
        return bool(error and (error.is_refusal or error.is_denial))

    def _trouble(self, names: Sequence[str]) -> str:
        error = self._errors.get(names[0])
        remedy = f"See vLLM's log, or add `{Step.SPEED}` to `warmup.skip`."
        return f"The speed probe could not time {names[0]}: {error or 'it ran out of time'}. {remedy}"
