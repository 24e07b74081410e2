"""Prints the overview in a terminal. It is readable without colour."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from glowplug_agent.api.status import Status as Report
from glowplug_agent.api.status import StepReport, Worker
from glowplug_cli.status import figures, serving, start
from glowplug_cli.status.figures import Course, Part, size
from glowplug_cli.status.model import Overview, PodView, Workload, own_ranks

_STYLES = {"good": "green", "warn": "yellow", "bad": "bold red", "quiet": "none"}
_MARKS = {
    "weights": ("W", "blue"),
    "kv_cache": ("K", "cyan"),
    "graphs": ("G", "magenta"),
    "other_tensors": ("T", "green"),
    "cached": ("C", "yellow"),
    "outside_torch": ("O", "red"),
    "free": (".", "dim"),
}
_LEVELS, _ASCII_LEVELS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
LABEL_WIDTH = 10
INDENT = 4
MAX_PLOT_WIDTH = 60

Row = tuple[str, RenderableType]


def _word(word: str) -> Text:
    return Text(word, _STYLES[figures.tone(word)])


def _mark(value: int, course: Course, levels: str) -> tuple[str, str]:
    """Returns a sparkline's character and colour: yellow above the baseline, and blue below it."""
    low, high = course.range
    step = (high - low) / len(levels)
    rise = (value - (course.baseline or value)) / step
    level = min(max(0, int((value - low) / step)), len(levels) - 1)
    return levels[level], "yellow" if rise > 0.5 else "blue" if rise < -0.5 else "green"


def sparkline(course: Course, width: int, levels: str = _LEVELS) -> Text:
    """Draws reserved memory over time. Each column shows the maximum of the points that it covers."""
    values = [point.reserved_bytes for point in course.points]
    count = min(width, len(values))
    shares = (values[at * len(values) // count : (at + 1) * len(values) // count] for at in range(count))
    return Text.assemble(*(_mark(max(share), course, levels) for share in shares))


def _symbol(part: Part, block: str | None) -> tuple[str, str]:
    letter, style = _MARKS[part.key]
    return letter if part.key == "free" else block or letter, style


def _bar(parts: Sequence[Part], width: int, block: str | None) -> Text:
    bar, edge = Text(), 0.0
    for part in parts:
        edge += part.share * width
        symbol, style = _symbol(part, block)
        bar.append(symbol * (round(edge) - len(bar)), style)
    return bar


def _legend(parts: Sequence[Part], width: int, block: str | None) -> Table:
    entries = [Text.assemble(_symbol(p, block), f" {p.label:13} {size(p.bytes):>9}") for p in parts]
    grid, across = Table.grid(padding=(0, 3)), max(1, min(4, (width + 3) // 28))
    for at in range(0, len(entries), across):
        grid.add_row(*entries[at : at + across])
    return grid


def _steps(steps: Sequence[StepReport]) -> Table:
    name, time = Column(no_wrap=True, max_width=20), Column(justify="right", no_wrap=True)
    grid = Table.grid(name, Column(no_wrap=True), time, Column(overflow="fold"), padding=(0, 2))
    for step in steps:
        took = figures.seconds(step.seconds) if step.seconds >= 0.05 else ""
        compiles = figures.counted(step.compiles, "compile") if step.compiles else ""
        grid.add_row(step.name, _word(step.outcome), took, step.detail or compiles)
    return grid


class _Screen:
    def __init__(self, console: Console, now: datetime, wide: bool) -> None:
        self._console, self._now, self._wide = console, now, wide
        self._width = max(20, console.width - INDENT - LABEL_WIDTH - 1)
        self._ascii = console.options.ascii_only
        # With no colour, letters tell the parts of the bar apart.
        self._block = "█" if console.color_system and not self._ascii else None

    def _worker(self, worker: Worker, name: str) -> Iterator[Row]:
        yield "Memory", f"{name}: {figures.memory_summary(worker)}"
        if worker.memory:
            yield "", _bar(figures.parts(worker.memory), min(self._width, MAX_PLOT_WIDTH), self._block)
            yield "", _legend(figures.parts(worker.memory), self._width, self._block)
        if course := figures.course(worker):
            yield "Reserved", course.summary
            if worker.history:
                levels = _ASCII_LEVELS if self._ascii else _LEVELS
                key = Text.assemble((f"  last {figures.seconds(course.seconds)}", "dim"))
                if course.baseline:
                    key.append(", baseline ", "dim").append(*_mark(course.baseline, course, levels))
                width = min(max(10, self._width - len(key)), MAX_PLOT_WIDTH)
                yield "", sparkline(course, width, levels) + key

    def _measured(self, report: Report) -> Iterator[Row]:
        yield from (("Warning", Text(problem, "yellow")) for problem in figures.problems(report))
        for line in (*serving.lines(report), *start.lines(report)):
            yield line.label, Text(line.text, "yellow" if line.is_warning else "")
        if report.warmup:
            yield "Warm-up", figures.warmup_summary(report.warmup)
            if steps := report.warmup.steps if self._wide else figures.notable_steps(report.warmup):
                yield "", _steps(steps)
        for at, worker in enumerate(own_ranks(report)):
            if self._wide or not at:
                yield from self._worker(worker, figures.worker_name(worker, report))
            else:
                yield "Others" if at == 1 else "", figures.worker_summary(worker, report)
        if host := figures.host_summary(report):
            yield "Host", host

    def _rows(self, pod: PodView) -> Iterator[Row]:
        if pod.message and pod.phase != "Warm":
            yield "State", pod.message
        if pod.drift:
            verdict = (pod.drift.reason, _STYLES[figures.drift_tone(pod.drift)])
            why = figures.drift_message(pod)
            yield "Drift", Text.assemble(verdict, why and f". {why}")
        if command := figures.drift_command(pod):
            yield "Remedy", Text(command, "cyan")
        if pod.last_repair:
            style = "red" if pod.last_repair.state == "Failed" else ""
            yield "Repair", Text(figures.repair_facts(pod.last_repair, self._now), style)
        yield from (("Suggestion", Text(each.message, "cyan")) for each in pod.suggestions)
        if pod.agent:
            yield from self._measured(pod.agent)

    def _print(self, rows: Sequence[Row], indent: int) -> None:
        width = max([LABEL_WIDTH, *(len(label) for label, _ in rows)])
        grid = Table.grid(
            Column(style="dim", min_width=width, no_wrap=True), Column(overflow="fold"), padding=(0, 1)
        )
        for row in rows:
            grid.add_row(*row)
        if rows:
            self._console.print(Padding.indent(grid, indent))

    def workload(self, workload: Workload) -> None:
        title = Text(f"{workload.namespace}/{workload.name}", "bold")
        self._console.print(Text.assemble(title, "  ", ", ".join(figures.workload_facts(workload))))
        rows: list[Row] = [
            (figures.condition_name(each), f"{each.reason}. {each.message}")
            for each in figures.troubles(workload)
        ]
        if rollback := figures.rollback_facts(workload, self._now):
            rows.append(("Rollback", rollback))
        rows += [("Request", Text(figures.request_facts(each), "yellow")) for each in workload.requests]
        self._print(rows + [("Warning", Text(each.message, "yellow")) for each in workload.warnings], 2)
        for pod in workload.pods:
            facts = (", ".join(figures.pod_facts(pod, self._now)), "dim")
            self._console.print()
            self._console.print(
                Padding.indent(Text.assemble((pod.name, "bold"), "  ", _word(pod.phase), "  ", facts), 2)
            )
            self._print(list(self._rows(pod)), INDENT)


def show(overview: Overview, console: Console, *, wide: bool = False) -> None:
    screen = _Screen(console, overview.time, wide)
    for at, workload in enumerate(overview.workloads):
        if at:
            console.print()
        screen.workload(workload)
    if not overview.workloads:
        console.print(figures.nothing_found(overview))
    for note in overview.notes:
        console.print(f"\nNote: {note}", style="yellow")
