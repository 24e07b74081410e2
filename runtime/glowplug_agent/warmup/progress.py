"""The report of one warm-up, as it is being written."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence

from glowplug_agent.api.config import Step
from glowplug_agent.api.status import Outcome, StepReport, WarmupReport
from glowplug_agent.engine.http import RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup import outcome

log = logging.getLogger("glowplug")

ENGINE_STEP = "engine"
# These pass on what the plugin reports. Every other step can pass only through `outcome.decide`.
_MEASURING_STEPS = (ENGINE_STEP, Step.RECORDED_KERNELS, Step.ARENA)


class Progress:
    """Holds the report, and the step that is running."""

    def __init__(self, members: EngineProcesses) -> None:
        self._processes = members
        self._started = self._step_started = time.monotonic()
        self.step = StepReport(name=ENGINE_STEP)
        self.report = WarmupReport(steps=[self.step])

    def __getitem__(self, name: str) -> StepReport:
        return next(step for step in self.report.steps if step.name == name)

    @contextlib.asynccontextmanager
    async def running(self, name: str) -> AsyncIterator[None]:
        """Times the block as the step `name`, counts its compiles, and logs its outcome."""
        self.step = step = self[name]
        step.outcome, self._step_started = Outcome.RUNNING, time.monotonic()
        compiles = sum(worker.compiles for worker in self._processes.workers)
        try:
            yield
            # Most steps do not fit a given model, and asking after each would add up.
            is_idle = step.outcome is Outcome.SKIPPED and not step.requests
            workers = self._processes.workers if is_idle else await self._processes.refresh()
            step.compiles = max(0, sum(worker.compiles for worker in workers) - compiles)
        except BaseException:
            step.outcome = Outcome.FAILED
            raise
        finally:
            step.seconds = round(time.monotonic() - self._step_started, 3)
            self.report.seconds = round(time.monotonic() - self._started, 3)
        if step.outcome is Outcome.RUNNING and name in _MEASURING_STEPS:
            step.outcome = Outcome.PASSED
        elif step.outcome is Outcome.RUNNING:
            self.conclude(step.detail)
        counts = {"requests": step.requests, "tokens": step.tokens, "compiles": step.compiles}
        figures = ", ".join(f"{name} {count}" for name, count in counts.items() if count)
        summary = f"{figures}. {step.detail}".strip(". ")
        log.info("%-17s %-7s %6.2f s  %s", step.name, step.outcome, step.seconds, summary)

    def conclude(
        self, note: str, refusals: Sequence[RequestError] = (), warnings: Sequence[str] = ()
    ) -> None:
        """Gives the running step the outcome that its tokens, refusals and warnings call for."""
        step = self.step
        step.outcome, step.detail = outcome.decide(
            step.name,
            tokens=step.tokens,
            answers=step.requests,
            refusals=refusals,
            warnings=warnings,
            note=note,
        )

    def skip(self, reason: str) -> None:
        self.step.outcome, self.step.detail = Outcome.SKIPPED, reason

    def warn(self, text: str, name: str = "") -> None:
        step = self[name] if name else self.step
        earlier = step.detail if step.outcome is Outcome.WARNING else ""
        step.outcome, step.detail = Outcome.WARNING, f"{earlier} {text}".strip()


def warnings_of(report: WarmupReport | None) -> list[str]:
    steps = report.steps if report else []
    return [f"Step `{step.name}`: {step.detail}" for step in steps if step.outcome is Outcome.WARNING]
