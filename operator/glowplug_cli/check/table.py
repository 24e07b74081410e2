"""The check's progress bar and its table."""

import contextlib
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from glowplug_cli.check.measure import Progress
from glowplug_cli.check.verdict import PathReport, Report, Verdict, duration

_STYLES = {Verdict.WARM: "green", Verdict.COLD: "bold red", Verdict.UNKNOWN: "yellow", Verdict.SKIPPED: "dim"}
_AFTERWORD = {
    Verdict.COLD: "This check has now warmed those paths, so a second one will call them warm. To warm every "
    "start, see `glowplug inject --help` or `glowplug run --help`.",
    Verdict.WARM: "Earlier requests and checks warm what they touch: only the first check after a start "
    "shows what the first users get.",
    Verdict.UNKNOWN: "This check has warmed what it touched, so only a fresh server can settle it.",
}


@contextlib.contextmanager
def progress_bar(console: Console) -> Iterator[Progress]:
    """Shows a bar, on a terminal only. It is redrawn seldom, since that slows the request being timed."""
    name = bars.TextColumn("{task.description:16}", markup=False)
    columns = (name, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_interactive
    ) as bar:
        task = bar.add_task("connecting", total=None)
        yield lambda name, done, total: bar.update(task, description=name, completed=done, total=total)


def _cells(row: PathReport) -> list[Text | str]:
    times = ["" if each is None else duration(each) for each in (row.first_ms, row.later_ms)]
    detail = Text(row.detail.removeprefix(row.route).lstrip(": "))
    if row.verdict is Verdict.SKIPPED:
        detail = Text(detail.plain, "dim", no_wrap=True, overflow="ellipsis")
    return [row.name, *times, Text(row.verdict, _STYLES[row.verdict]), detail]


def show(report: Report, console: Console) -> None:
    table = Table(
        Column("PATH", no_wrap=True, min_width=max(len(row.name) for row in report.paths)),
        Column("FIRST", justify="right", no_wrap=True, min_width=7),
        Column("LATER", justify="right", no_wrap=True, min_width=7),
        Column("VERDICT", no_wrap=True, min_width=7),
        Column(ratio=1),
        box=None,
        pad_edge=False,
    )
    for row in report.paths:
        table.add_row(*_cells(row))
    console.print(f"{report.model} at {report.url}", style="bold", end="\n\n", soft_wrap=True)
    console.print(table)
    console.print()
    prefix = "Cannot tell. " if report.verdict is Verdict.UNKNOWN else ""
    console.print(prefix + report.message, style=_STYLES[report.verdict], soft_wrap=not console.is_terminal)
    if any(row.first_ms for row in report.paths):
        console.print(_AFTERWORD[report.verdict], style="dim", soft_wrap=not console.is_terminal)
