"""The queries of the alerts about a whole VLLMDeployment, which read the operator's series.

Only the leader exports those, with its own `pod` and `instance`. So a clause that looks back in time is
joined on the resource alone.
"""

from glowplug_operator.api.status import REQUESTED
from monitoring.labels import POD, RESOURCE

DESIRED, READY = "glowplug_operator_desired_replicas", "glowplug_operator_ready_replicas"
STALLED, ROLLED_BACK = "glowplug_operator_stalled", "glowplug_operator_rolled_back"
ROLLBACKS, LEADER = "glowplug_operator_rollbacks_total", "glowplug_operator_leader"
MISSING = f"{DESIRED} - {READY}"

_ON = f"on ({RESOURCE})"
_ASLEEP = 'glowplug_phase{phase="Asleep"}'
# A pod warms up again after a wake. One that has since failed, restarted or gone is not waking.
_ASLEEP_OR_WAKING = (
    f'max_over_time({_ASLEEP}[5m]) and on ({POD}) glowplug_phase{{phase=~"Asleep|Warming"}} == 1'
)
# A pod that crashes in its warm-up, or tries it again, is not stalled all the time.
_LATELY_STALLED = f"max_over_time({STALLED}[1m]) == 1"
# How long an alert outlasts the operator's series. `GlowplugOperatorDown` has fired by then.
_GAP = "10m"
# How long `GlowplugCapacityLost` waits for the pods once the stall has ended.
_RECOVERY = "10m"


def _indented(*lines: str) -> list[str]:
    return [f"  {line}" for line in lines]


def _active(name: str) -> str:
    """Matches while the alert is pending or firing."""
    return f'ALERTS{{alertname="Glowplug{name}"}}'


def _firing(*names: str) -> str:
    return f'ALERTS{{alertname=~"Glowplug({"|".join(names)})", alertstate="firing"}}'


def _unless_all_missing_are(pods: str) -> str:
    """Somebody has put those pods to sleep, and knows that they do not serve."""
    return f"unless {_ON} sum by ({RESOURCE}) ({pods}) >= max by ({RESOURCE}) ({MISSING})"


def _query(name: str, *condition: str, yields_to: tuple[str, ...] = ()) -> str:
    """Builds an alert that keeps its state, pending or firing, while no operator exports the resource."""
    lines = [
        *condition,
        f"or last_over_time({DESIRED}[{_GAP}]) - last_over_time({READY}[{_GAP}])",
        f"  and {_ON} {_active(name)}",
        f"  unless {_ON} {DESIRED}",
        # If the replica that exported it has led for a whole minute, the resource has been deleted.
        f"  unless on (instance) ({LEADER} == 1 and sum_over_time({LEADER}[1m:5s]) >= 12)",
    ]
    others = [f"unless {_ON} {_firing(*yields_to)}"] if yields_to else []
    return "\n".join([f"max by ({RESOURCE}) (", *_indented(*lines), ")", *others])


def _rollback_within(window: str, cause: str) -> list[str]:
    """Matches a rollback in the window. `increase` would miss the first, since the counter starts at 1."""
    count = f"{ROLLBACKS}{{{cause}}}"
    highest, before = f"max_over_time({count}[{window}])", f"last_over_time({count}[5m] offset {window})"
    return [
        f"{highest} > {before}",
        # An earlier scrape lacked the series. So it is new in the operator, and not only to Prometheus.
        f"or count_over_time({count}[{window}])",
        f"  < on (instance) group_left max by (instance) (count_over_time({LEADER}[{window}]))",
        f"  unless {before}",
    ]


NOT_SERVING = _query(
    "NotServing",
    f"{READY} == 0 and {DESIRED} > 0",
    f"  and {_ON} (",
    # A start from zero replicas is no outage.
    f"    max_over_time({READY}[5m]) > 0 unless {_ON} min_over_time({DESIRED}[5m]) == 0",
    f"    or {_active('NotServing')}",
    "  )",
    f"  {_unless_all_missing_are(_ASLEEP_OR_WAKING)}",
)

CAPACITY_LOST = _query(
    "CapacityLost",
    f"{MISSING} > 0",
    f"  and {_ON} (",
    f"    {_LATELY_STALLED}",
    f"    or max_over_time({STALLED}[{_RECOVERY}]) == 1 and {_ON} {_firing('CapacityLost')}",
    "  )",
    f"  {_unless_all_missing_are(_ASLEEP)}",
    yields_to=("NotServing",),
)

IS_STALLED = _query(
    "Stalled",
    _LATELY_STALLED,
    # A pod that serves in spite of its failed warm-up is not what stalls the resource.
    f"  unless {_ON} ({_firing('WarmupFailed')} and on ({POD}) glowplug_ready == 0)",
    yields_to=("NotServing", "CapacityLost"),
)

SHORT_OF_PODS = _query("ShortOfPods", f"{MISSING} > 0", yields_to=("NotServing", "CapacityLost", "Stalled"))

WAS_ROLLED_BACK = _query(
    "RolledBack",
    # The counter also shows a rollback that a fix has already ended.
    *_rollback_within("15m", f'cause!="{REQUESTED}"'),
    f"or {ROLLED_BACK} == 1 and {_ON} {_firing('RolledBack')}",
    # Whoever asked for it needs no reminder yet.
    f"or {ROLLED_BACK} == 1 unless {_ON} (",
    *_indented(*_rollback_within("1h", f'cause="{REQUESTED}"')),
    ")",
)
