"""The overview as one HTML page, which has no script and fetches nothing."""

import math
import re
from dataclasses import dataclass

import jinja2

from glowplug_cli.status import figures, serving, start
from glowplug_cli.status.figures import Course
from glowplug_cli.status.model import Overview, own_ranks
from glowplug_plugin import __version__

TICKS = 4
_TIME_STEPS = (10, 30, 60, 120, 300, 600)


@dataclass(frozen=True)
class Plot:
    """A chart of reserved memory. Positions are percentages, from the left and from the top."""

    line: str
    baseline: float | None
    limit: float | None
    sizes: list[tuple[float, str]]
    times: list[tuple[float, str]]


def plot(course: Course) -> Plot:
    low, high = course.range
    # A limit far above would flatten the line.
    limit = course.limit if course.limit and low <= course.limit <= high + 3 * (high - low) else None
    high = max(high, limit or 0)
    step = 1 << math.ceil(math.log2((high - low) / TICKS))
    first, last = math.floor(low / step), math.floor(high / step) + 1
    span = max(course.seconds, 60)
    tick_seconds = next((each for each in _TIME_STEPS if span / each <= TICKS), span / TICKS)

    def x(age: float) -> float:
        return round(100 - 100 * age / span, 2)

    def y(size: float) -> float:
        return round(100 * (last - size / step) / (last - first), 2)

    # Each point is the maximum until the next one, so the line is drawn in steps.
    line = "".join(
        f"{'H' if at else 'M'}{x(point.age_seconds)}{'V' if at else ' '}{y(point.reserved_bytes)}"
        for at, point in enumerate(course.points)
    )
    ages = (tick_seconds * at for at in range(1, int(span / tick_seconds) + 1))
    return Plot(
        line=line,
        baseline=None if course.baseline is None else y(course.baseline),
        limit=y(limit) if limit else None,
        sizes=[(y(at * step), f"{round(at * step / 2**30, 3):g} GiB") for at in range(first, last + 1)],
        times=[
            (100, "now"),
            *((x(age), f"-{age / 60:g} min" if tick_seconds >= 60 else f"-{age:g} s") for age in ages),
        ],
    )


def _with_code(text: str) -> list[tuple[bool, str]]:
    """Splits a message into pieces, and marks those to show as code: flags, and text in backticks."""
    pieces = re.split(r"(`[^`]{1,400}`|(?<= )--[a-z][-a-z]+)", text)
    return [(bool(at % 2), piece.strip("`") if at % 2 else piece) for at, piece in enumerate(pieces)]


def render(overview: Overview) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("glowplug_cli.status", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["with_code"] = _with_code
    return templates.get_template("page.html").render(
        overview=overview,
        f=figures,
        own_ranks=own_ranks,
        plot=plot,
        serving=serving,
        start_lines=start.lines,
        version=__version__,
    )
