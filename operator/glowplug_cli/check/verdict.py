"""Judges first requests against later ones. No I/O, and no clock."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from pydantic import Field

from glowplug_agent.api.status import Model

# A warm first request may take twice as long as later ones. The extra time is kept within these bounds.
LEAST_MARGIN_MS = 250
MOST_MARGIN_MS = 2000
# Noise excuses a delay up to this, and no further: a compile can take about as long.
MOST_EXCUSED_MS = 1000
# Cold is this many times the longest delay that any later request met.
ABOVE_NOISE = 3
# A delay under this could be one stall from another user's long prompt, so the noise needs a closer look.
BEYOND_DOUBT_MS = 5000


class Verdict(StrEnum):
    """The result for one path, or for the whole check."""

    WARM = "warm"
    COLD = "cold"
    UNKNOWN = "unknown"
    SKIPPED = "skipped"


EXIT_CODES = {Verdict.WARM: 0, Verdict.COLD: 1, Verdict.UNKNOWN: 2}


@dataclass
class Timing:
    """How long each request of one path took, the first included."""

    name: str
    route: str
    milliseconds: list[float] = field(default_factory=list)
    # Why the path was not taken, or why it broke off.
    skipped: str = ""
    failed: str = ""

    @property
    def later(self) -> list[float]:
        return self.milliseconds[1:]

    @property
    def broke_off(self) -> bool:
        return not self.skipped and bool(self.failed or not self.later)


class PathReport(Model):
    name: str
    route: str
    verdict: Verdict
    first_ms: float | None = None
    # The median, and every sample.
    later_ms: float | None = None
    later_samples_ms: list[float] = Field(default_factory=list)
    detail: str = ""


class Report(Model):
    """What `--json` prints. Within one `version`, fields are only added."""

    version: int = 1
    url: str
    model: str | None = None
    verdict: Verdict
    message: str
    noise_ms: float = 0
    paths: list[PathReport] = Field(default_factory=list)


def duration(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:.1f} s"


def noise_of(timings: Sequence[Timing]) -> float:
    """The longest that a later request took beyond the fastest of its path. Load only ever adds time."""
    return max((max(each.later) - min(each.later) for each in timings if each.later), default=0)


def _delay(timing: Timing) -> float:
    return timing.milliseconds[0] - min(timing.later)


def _margin(timing: Timing) -> float:
    return min(max(min(timing.later), LEAST_MARGIN_MS), MOST_MARGIN_MS)


def is_close(timings: Sequence[Timing]) -> bool:
    """Whether a verdict depends on how noisy the server is."""
    return any(_margin(each) < _delay(each) < BEYOND_DOUBT_MS for each in timings if each.later)


def _of_path(timing: Timing, noise: float) -> PathReport:
    row = PathReport(name=timing.name, route=timing.route, verdict=Verdict.UNKNOWN, detail=timing.failed)
    if timing.skipped:
        row.verdict, row.detail = Verdict.SKIPPED, timing.skipped
    if timing.milliseconds:
        row.first_ms = round(timing.milliseconds[0], 1)
    if timing.later:
        row.later_ms = round(statistics.median(timing.later), 1)
        row.later_samples_ms = [round(each, 1) for each in timing.later]
    if timing.failed or not timing.later:
        return row
    delay, margin = _delay(timing), _margin(timing)
    if delay <= margin:
        row.verdict = Verdict.WARM
    elif delay <= min(margin + noise, MOST_EXCUSED_MS) and noise > margin / 2:
        row.verdict, row.detail = Verdict.WARM, "Within the noise"
    elif delay > ABOVE_NOISE * noise:
        row.verdict = Verdict.COLD
    else:
        row.detail = "Too near the noise"
    return row


def _names(rows: Sequence[PathReport]) -> str:
    return ", ".join(row.name for row in rows)


def _conclusion(
    rows: Sequence[PathReport], timings: Sequence[Timing], noise: float, problem: str
) -> tuple[Verdict, str]:
    cold, unknown, warm = (
        [row for row in rows if row.verdict is verdict]
        for verdict in (Verdict.COLD, Verdict.UNKNOWN, Verdict.WARM)
    )
    if cold:
        waited = duration(sum((row.first_ms or 0) - (row.later_ms or 0) for row in cold))
        message = f"Cold: {_names(cold)}. First requests took {waited} longer than later ones."
        return Verdict.COLD, f"{message} The check stopped early: {problem}" if problem else message
    if problem:
        return Verdict.UNKNOWN, problem
    if failed := [row for row, each in zip(rows, timings, strict=True) if each.broke_off]:
        return Verdict.UNKNOWN, f"Requests failed for {_names(failed)}. See the server's log."
    if unknown:
        return Verdict.UNKNOWN, (
            f"The first request was slow for {_names(unknown)}, but later ones met delays of up to "
            f"{duration(noise)} too. Check one replica, when it has less load."
        )
    if not warm:
        return Verdict.UNKNOWN, "The server took none of the requests. Is it vLLM, and is --model right?"
    return Verdict.WARM, f"Warm: no first request was clearly slower than later ones, on {len(warm)} paths."


def judge(url: str, model: str | None, timings: Sequence[Timing], problem: str = "") -> Report:
    """Makes the report. `problem` is why the check stopped early, if it did."""
    noise = noise_of(timings)
    rows = [_of_path(timing, noise) for timing in timings]
    verdict, message = _conclusion(rows, timings, noise, problem)
    return Report(
        url=url, model=model, verdict=verdict, message=message, noise_ms=round(noise, 1), paths=rows
    )
