"""The Grafana dashboard: its variables, its annotations and its rows."""

import json

from grafana_foundation_sdk.builders.dashboard import (
    AnnotationQuery,
    Dashboard,
    DatasourceVariable,
    QueryVariable,
    Row,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from monitoring import capacity_row, rows
from monitoring.labels import AGENT_JOB, OPERATOR_JOB, POD
from monitoring.panels import DATA_SOURCE
from monitoring.rows import RESOURCES, of

ROWS = {
    "Capacity and releases": capacity_row.panels,
    "GPU memory and latency": rows.memory_and_latency,
    "Start-up": rows.start_up,
    "Compile caches": rows.caches,
    "Host memory": rows.host,
    "Operator": rows.operator,
}


def _variable(label: str, *within: str) -> QueryVariable:
    # From `up`, so that a pod whose agent does not answer can be chosen too.
    matchers = ", ".join([AGENT_JOB, *(f'{outer}=~"${outer}"' for outer in within)])
    return (
        QueryVariable(label)
        .label(label.capitalize())
        .datasource(DATA_SOURCE)
        .query(f"label_values(up{{{matchers}}}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def _annotation(name: str, colour: str, title: str, expr: str) -> AnnotationQuery:
    query = AnnotationQuery().name(name).datasource(DATA_SOURCE).enable(True).icon_color(colour)
    return query.expr(expr).step("15s").title_format(title).tag_keys("namespace,deployment")


def _previous(counter: str) -> str:
    """The counter one interval ago. It looks back further, so that a failed scrape hides no change."""
    return f"last_over_time({counter}[5m] offset $__interval)"


def _flushes() -> AnnotationQuery:
    """Marks the moment of each flush. A band up to the repair would let one pod colour every panel."""
    frees = of("glowplug_allocator_device_frees_total")
    expr = f"{frees} > {_previous(frees)} > glowplug_allocator_baseline_device_frees"
    return _annotation("Flushes", "red", "Flush in {{pod}}", f"max by ({POD}) ({expr})")


def _repairs() -> AnnotationQuery:
    count = of("glowplug_repairs_total")
    return _annotation(
        "Repairs", "blue", "{{action}} of {{pod}}: {{result}}", f"{count} > {_previous(count)}"
    )


def _replacements() -> AnnotationQuery:
    """Marks each Replace, from the operator's counter. That starts at 1, so a new series counts too."""
    count = f'glowplug_operator_repairs_total{{action="Replace", {RESOURCES}}}'
    is_new = f"({count} > 0 unless {_previous(count)})"
    was_scraped = _previous(f"up{{{OPERATOR_JOB}}}")
    expr = f"{count} > {_previous(count)} or {is_new} and on (instance) {was_scraped}"
    return _annotation("Replacements", "purple", "Replace in {{deployment}}: {{result}}", expr)


def build() -> model.Dashboard:
    board = (
        Dashboard("glowplug")
        .uid("glowplug")
        .description("Whether vLLM's pods are warm, where their GPU memory is, and whether it drifts.")
        .tags(["glowplug", "vllm"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(_variable("namespace"))
        .with_variable(_variable("deployment", "namespace"))
        .with_variable(_variable("pod", "namespace", "deployment"))
        .annotations([_flushes(), _repairs(), _replacements()])
    )
    for panel in rows.summary():
        board.with_panel(panel)
    for title, panels in ROWS.items():
        board.with_row(Row(title))
        for panel in panels():
            board.with_panel(panel)
    built = board.build()
    for number, each in enumerate(built.panels or [], 1):
        each.id_val = number
    return built


def as_json() -> str:
    return json.dumps(build(), cls=JSONEncoder, indent=2) + "\n"
