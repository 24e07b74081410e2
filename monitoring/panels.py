"""How each kind of panel looks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import bargauge, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders.common import (
    ReduceDataOptions,
    StackingConfig,
    VizLegendOptions,
    VizTextDisplayOptions,
    VizTooltipOptions,
)
from grafana_foundation_sdk.builders.dashboard import FieldColor, ThresholdsConfig
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model

DATA_SOURCE = common.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = TypeVar("Panel", stat.Panel, timeseries.Panel, bargauge.Panel, statetimeline.Panel)
# Width and height, on a grid that is 24 wide.
Size = tuple[int, int]


@dataclass(frozen=True)
class Query:
    legend: str
    expr: str
    colour: str = ""
    dashed: bool = False


def _fixed(colour: str) -> FieldColor:
    return FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def coloured(colour: str) -> model.DynamicConfigValue:
    return model.DynamicConfigValue("color", _fixed(colour).build())


def _panel(
    panel: Panel, title: str, description: str, unit: str, size: Size, queries: Sequence[Query]
) -> Panel:
    panel.title(title).description(description).unit(unit).span(size[0]).height(size[1])
    for letter, query in zip(ascii_uppercase, queries, strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query.expr).legend_format(query.legend)
        panel.with_target(
            target.instant() if isinstance(panel, stat.Panel | bargauge.Panel) else target.range()
        )
        looks = []
        if query.colour:
            looks.append(coloured(query.colour))
        if query.dashed:
            looks.append(model.DynamicConfigValue("custom.lineStyle", common.LineStyle("dash", [10, 10])))
        if looks:
            panel.override_by_query(letter, looks)
    return panel.datasource(DATA_SOURCE)


def _named(values: Mapping[int, tuple[str, str]]) -> list[model.ValueMapping]:
    return [model.ValueMap({str(value): model.ValueMappingResult(*look) for value, look in values.items()})]


def _latest() -> ReduceDataOptions:
    return ReduceDataOptions().calcs(["lastNotNull"])


def figure(
    title: str,
    description: str,
    unit: str,
    width: int,
    query: Query,
    colours: Mapping[float | None, str],
    *,
    absent: str = "No data",
    names: Mapping[int, tuple[str, str]] | None = None,
) -> stat.Panel:
    """A stat panel. Each of `colours` applies from its value up, and None's to a missing value too."""
    steps = [model.Threshold(value, colour) for value, colour in colours.items()]
    return (
        _panel(stat.Panel(), title, description, unit, (width, 4), [query])
        .reduce_options(_latest())
        .thresholds(ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .mappings(_named(names) if names else [])
        .graph_mode(common.BigValueGraphMode.NONE)
        .color_mode(common.BigValueColorMode.VALUE)
        .text_mode(common.BigValueTextMode.VALUE_AND_NAME if query.legend else common.BigValueTextMode.VALUE)
        .no_value(absent)
    )


def _legend() -> VizLegendOptions:
    return VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)


def graph(
    title: str, description: str, unit: str, size: Size, *queries: Query, from_zero: bool = True
) -> timeseries.Panel:
    panel = (
        _panel(timeseries.Panel(), title, description, unit, size, queries)
        .color_scheme(FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(_legend().placement(common.LegendPlacement.BOTTOM))
        .tooltip(VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI).sort(common.SortOrder.DESCENDING))
        .show_points(common.VisibilityMode.NEVER)
    )
    return panel.axis_soft_min(0) if from_zero else panel


def stack(title: str, description: str, unit: str, size: Size, *queries: Query) -> timeseries.Panel:
    # The small parts are too thin to see, so the legend gives their figures.
    table = _legend().display_mode(common.LegendDisplayMode.TABLE).calcs(["lastNotNull"])
    return (
        graph(title, description, unit, size, *queries)
        .stacking(StackingConfig().mode(common.StackingMode.NORMAL))
        .fill_opacity(70)
        .line_width(0)
        .legend(table.placement(common.LegendPlacement.RIGHT))
    )


def bars(title: str, description: str, unit: str, size: Size, *queries: Query) -> bargauge.Panel:
    return (
        _panel(bargauge.Panel(), title, description, unit, size, queries)
        .reduce_options(_latest())
        .orientation(common.VizOrientation.HORIZONTAL)
        .display_mode(common.BarGaugeDisplayMode.BASIC)
        .name_placement(common.BarGaugeNamePlacement.LEFT)
        .text(VizTextDisplayOptions().title_size(12).value_size(14))
        .color_scheme(_fixed("blue"))
        .min(0)
    )


def states(
    title: str, description: str, size: Size, query: Query, names: Mapping[int, tuple[str, str]]
) -> statetimeline.Panel:
    return (
        _panel(statetimeline.Panel(), title, description, "none", size, [query])
        .mappings(_named(names))
        # Under the default, which is thresholds, the panel would merge states and ignore their names.
        .color_scheme(_fixed("text"))
        .merge_values(True)
        .show_value(common.VisibilityMode.AUTO)
        .legend(_legend().placement(common.LegendPlacement.BOTTOM))
    )
