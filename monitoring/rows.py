"""What the dashboard shows, from the top down."""

from collections.abc import Iterator

from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models.common import VisibilityMode
from grafana_foundation_sdk.models.dashboard import Panel

from glowplug_agent.api.status import Phase
from glowplug_agent.engine.startup import STAGES
from glowplug_agent.server.metrics import START_STAGES
from monitoring.labels import AGENT_JOB, OPERATOR_JOB, POD, WORKER
from monitoring.panels import Query, bars, coloured, figure, graph, stack, states

Panels = Iterator[Builder[Panel]]

RESOURCES = 'namespace=~"$namespace", deployment=~"$deployment"'
PODS = f'{RESOURCES}, pod=~"$pod"'
RANK = "{{pod}} {{engine}}/{{rank}}"
MIB = 1 << 20
PARTS = {
    "weights": ("Weights", "blue"),
    "kv_cache": ("KV cache", "purple"),
    "graphs": ("Graphs", "yellow"),
    "other_tensors": ("Other live tensors", "orange"),
    "cached": ("Cached free blocks", "green"),
    "outside_torch": ("Outside torch", "red"),
    "free": ("Free", "#808080"),
}
PHASE_COLOURS = {
    Phase.STARTING: "blue",
    Phase.WARMING: "yellow",
    Phase.WARM: "green",
    Phase.ASLEEP: "purple",
    Phase.DRAINING: "orange",
    Phase.FAILED: "red",
}
# In turn, so that one stage stands out from the next.
STAGE_COLOURS = ("#3274d9", "#8ab8ff")


def of(metric: str, *matchers: str) -> str:
    """The metric's series in the chosen pods."""
    return f"{metric}{{{', '.join([*matchers, PODS])}}}"


AGENTS = of("up", AGENT_JOB)
GROUP_WORKERS = of("glowplug_group_worker")
# It looks back, so that a worker whose agent has stopped answering is still known as one.
NO_GROUP_WORKERS = f"unless on ({POD}) last_over_time({GROUP_WORKERS}[1d])"
VERDICTS = (
    f"sum by (verdict) (max by (namespace, deployment, verdict) (glowplug_operator_verdicts{{{RESOURCES}}}))"
)


def summary() -> Panels:
    settled = of("glowplug_phase", 'phase=~"Warm|Observing"')
    yield figure(
        "Warm pods",
        "Pods that are warm and take requests. A group counts as one, by its leader.",
        "none",
        3,
        Query("", f"sum({of('glowplug_warm')} {NO_GROUP_WORKERS})"),
        {None: "red", 1: "green"},
    )
    yield figure(
        "Not warm",
        "Pods that are starting, asleep, draining or failed, or whose agent does not answer.",
        "none",
        3,
        Query("", f"count({AGENTS} {NO_GROUP_WORKERS}) - (sum({settled} {NO_GROUP_WORKERS}) or vector(0))"),
        {None: "text", 0: "green", 1: "orange"},
    )
    yield figure(
        "Verdicts",
        "Pods with each drift verdict, in the chosen deployments. Unknown means that data is missing.",
        "none",
        4,
        Query(
            "{{verdict}}",
            f'{VERDICTS} > 0 or label_replace(sum({VERDICTS}) == 0, "verdict", "Drifting", "", "")',
        ),
        {None: "text", 0: "green", 1: "red"},
    ).override_by_name("Unknown", [coloured("orange")])
    # The empty alternatives match alerts that lack the label, such as the operator's.
    firing = (
        'ALERTS{alertname=~"Glowplug.+", alertstate="firing", '
        'namespace=~"$namespace|", deployment=~"$deployment|", pod=~"$pod|"}'
    )
    yield figure(
        "Alerts",
        "glowplug's alerts that are firing.",
        "none",
        5,
        Query(
            "{{alert}}",
            f'count by (alert) (label_replace({firing}, "alert", "$1", "alertname", "Glowplug(.+)"))',
        ),
        {None: "text", 1: "red"},
        absent="None",
    )
    yield figure(
        "GPU headroom",
        "How much more torch may reserve before it must flush its cache, on the fullest GPU.",
        "bytes",
        3,
        Query("", f"min({of('glowplug_allocator_limit_bytes')} - glowplug_allocator_reserved_bytes)"),
        {None: "text", 0: "orange", 64 * MIB: "green"},
    )
    yield figure(
        "Host headroom",
        "The unused share of the memory limit, in the container that is closest to its limit.",
        "percentunit",
        3,
        Query("", f"min(1 - {of('glowplug_host_used_bytes')} / glowplug_host_limit_bytes)"),
        {None: "text", 0: "red", 0.1: "green"},
    ).decimals(0)
    yield figure(
        "Operator",
        "Whether a replica of the operator is the leader. Pods serve without it.",
        "none",
        3,
        Query("", f"max(glowplug_operator_leader{{{OPERATOR_JOB}}}) or vector(0)"),
        {None: "text"},
        names={0: ("Down", "red"), 1: ("Up", "green")},
    )


def _quantiles(histogram: str) -> list[Query]:
    buckets = (
        f"sum by (le) (sum_over_time({of(f'pod:glowplug_{histogram}_seconds_bucket:rate1m')}[$__interval]))"
    )
    return [Query(f"P{rank}", f"histogram_quantile({rank / 100}, {buckets})") for rank in (99, 50)]


def _rise(memory: str) -> str:
    return of("glowplug_floor_rise_bytes", f'memory="{memory}"')


def memory_and_latency() -> Panels:
    yield graph(
        "Reserved GPU memory against its baseline",
        "Memory that torch holds on each GPU. A warm pod stays at its dashed baseline.",
        "bytes",
        (12, 8),
        Query(RANK, f"max by ({WORKER}) ({of('glowplug_allocator_reserved_bytes')})"),
        Query(
            f"{RANK} baseline",
            f"max by ({WORKER}) ({of('glowplug_allocator_baseline_reserved_bytes')})",
            "text",
            dashed=True,
        ),
        from_zero=False,
    )
    yield graph(
        "Time to first token",
        "From vLLM's own histogram, without the warm-up's requests.",
        "s",
        (6, 8),
        *_quantiles("time_to_first_token"),
    ).interval("30s")
    yield graph(
        "Inter-token latency",
        "From vLLM's own histogram, without the warm-up's requests.",
        "s",
        (6, 8),
        *_quantiles("inter_token_latency"),
    ).interval("30s")
    yield stack(
        "Where the GPU memory is",
        "The mean of the chosen pods' GPUs. Choose one pod to see its own.",
        "bytes",
        (12, 8),
        *(
            Query(name, f"avg({of('glowplug_device_memory_bytes', f'part={part!r}')})", colour)
            for part, (name, colour) in PARTS.items()
        ),
    )
    yield graph(
        "Requests finished",
        "Users' requests, without the warm-up's.",
        "reqps",
        (6, 8),
        Query("{{deployment}}", f"sum by (namespace, deployment) ({of('pod:glowplug_requests:rate1m')})"),
    )
    yield graph(
        "Requests in flight",
        "Users' requests in the batch and in the queue.",
        "short",
        (6, 8),
        Query("Running", f"sum({of('pod:glowplug_requests_running:sum')})", "green"),
        Query("Waiting", f"sum({of('pod:glowplug_requests_waiting:sum')})", "orange"),
    )
    yield graph(
        "GPU memory gained since Ready",
        "Growth of the lowest value in the last 30 s. A line that keeps climbing is a leak.",
        "bytes",
        (12, 7),
        Query(f"{RANK} live tensors", f"max by ({WORKER}) ({_rise('live')})"),
        Query(f"{RANK} outside torch", f"max by ({WORKER}) ({_rise('outside')})", dashed=True),
    ).axis_soft_max(512 * MIB)
    baseline = of("glowplug_allocator_baseline_reserved_bytes")
    ready = (
        f"and on ({POD}) min_over_time({of('glowplug_ready')}[$__rate_interval]) == 1 "
        # A group's worker is Ready throughout, and has a baseline only while its leader is.
        f"unless on ({POD}) ({GROUP_WORKERS} unless on ({POD}) "
        f"({baseline} and {baseline} offset $__rate_interval))"
    )
    events = {
        "device_allocs": "Allocations",
        "device_frees": "Frees",
        "retries": "Retries",
        "ooms": "Out of memory",
    }
    yield graph(
        "Allocator events",
        "Calls to the GPU's driver in Ready pods. A warm pod makes none.",
        "cpm",
        (6, 7),
        *(
            Query(
                name, f"60 * sum(rate({of(f'glowplug_allocator_{counter}_total')}[$__rate_interval]) {ready})"
            )
            for counter, name in events.items()
        ),
    ).axis_soft_max(1)
    built_late = of("glowplug_recent_late_compiles", 'origin="built"')
    yield (
        graph(
            "Late compiles",
            "Kernels compiled since the pods became Ready. The dashed ones were built, which stalls longest.",
            "short",
            (6, 7),
            Query("{{deployment}}", f"sum by (namespace, deployment) ({of('glowplug_late_compiles_total')})"),
            Query("{{deployment}} built", f"sum by (namespace, deployment) ({built_late})", dashed=True),
        )
        .axis_soft_max(1)
        .decimals(0)
    )


def _phases() -> Builder[Panel]:
    phases = dict(enumerate(Phase, 1))
    # The stages have the higher codes, so `max` shows them in place of Starting where an agent sends them.
    stages = dict(enumerate(START_STAGES, len(phases) + 1))
    coded = [f"{code} * {of('glowplug_phase', f'phase={each.value!r}')}" for code, each in phases.items()]
    coded += [f"{code} * {of('glowplug_startup_stage', f'stage={each!r}')}" for code, each in stages.items()]
    names = {code: (each.value, PHASE_COLOURS.get(each, "#808080")) for code, each in phases.items()}
    names |= {code: (f"Starting: {each}", STAGE_COLOURS[code % 2]) for code, each in stages.items()}
    coded.append(f"{len(names) + 1} * {GROUP_WORKERS}")
    names[len(names) + 1] = ("Worker of a group", "#b0b0b0")
    return states(
        "Phase",
        "Each pod's phase over time, and the stage of a pod that is starting.",
        (12, 8),
        Query("{{pod}}", f"max by ({POD}) ({' or '.join(coded)})"),
        names,
    )


def start_up() -> Panels:
    steps = of("glowplug_warmup_step_duration_seconds")
    yield _phases()
    yield bars(
        "Start-up, in order",
        "The time of each stage, in the pod that was slowest at it.",
        "s",
        (6, 8),
        *(
            Query(stage, f"max({of('glowplug_startup_stage_duration_seconds', f'stage={stage!r}')})")
            for stage in STAGES
        ),
        # The sum of the steps: after a wake, the latest warm-up's duration covers only a few of them.
        Query("warm-up", f"max(sum by ({POD}) ({steps}))", "yellow"),
    )
    yield bars(
        "Slowest warm-up steps",
        "The time of each step, in the pod that was slowest at it.",
        "s",
        (6, 8),
        Query("{{step}}", f"sort_desc(topk(6, max by (step) ({steps})))", "yellow"),
    )


def caches() -> Panels:
    # One label, since `reason` is absent on a hit.
    origins = f'label_join({of("glowplug_cache_info")}, "origin", " ", "source", "reason")'
    yield bars(
        "Where the caches came from",
        "Pods by the source of their compile caches, and by why that was not a sibling.",
        "none",
        (6, 8),
        Query("{{origin}}", f"count by (origin) ({origins})"),
        Query("Offer incomplete", f"sum({of('glowplug_cache_offer_failed')})", "orange"),
    ).decimals(0)
    yield bars(
        "Time saved by caches",
        "The mean saving against a first start, beside the longest transfer and the longest wait for one.",
        "s",
        (6, 8),
        Query("Saved", f"avg({of('glowplug_cache_saved_seconds')})", "green"),
        Query("Transfer", f"max({of('glowplug_cache_fetch_duration_seconds')})"),
        Query("vLLM waited", f"max({of('glowplug_cache_wait_duration_seconds')})", "orange"),
    )
    yield bars(
        "Cache size",
        "The most that one pod started with, and the most that one offers.",
        "bytes",
        (6, 8),
        Query("At the start", f"max({of('glowplug_cache_size_bytes')})"),
        Query("Offered", f"max(sum by ({POD}) ({of('glowplug_cache_offered_bytes')}))", "green"),
    )
    built, loaded = (of("glowplug_kernels_total", f"origin={origin!r}") for origin in ("built", "loaded"))
    yield bars(
        "Kernels built and loaded",
        "Triton kernels in the chosen pods. A pod that has its sibling's caches builds none.",
        "none",
        (6, 8),
        Query("Built", f"sum({built})", "orange"),
        Query("Built ahead", f"sum({of('glowplug_kernels_built_ahead_total')})", "yellow"),
        Query("Loaded", f"sum({loaded})", "green"),
    ).decimals(0)


def host() -> Panels:
    yield graph(
        "Host memory against its limit",
        "Each vLLM container, without the page cache. The limit is dashed.",
        "bytes",
        (12, 7),
        Query("{{pod}}", f"max by ({POD}) ({of('glowplug_host_used_bytes')})"),
        Query("{{pod}} limit", f"max by ({POD}) ({of('glowplug_host_limit_bytes')})", "red", dashed=True),
    )
    yield graph(
        "Host memory gained since Ready",
        "Growth of the lowest value in the last 30 s. A cache levels off, and a leak does not.",
        "bytes",
        (12, 7),
        Query("{{pod}}", f"max by ({POD}) ({_rise('host')})"),
    ).axis_soft_max(512 * MIB)


def _operator_rate(metric: str, *matchers: str) -> str:
    return f"rate(glowplug_operator_{metric}{{{', '.join([OPERATOR_JOB, *matchers])}}}[$__rate_interval])"


def operator() -> Panels:
    yield (
        graph(
            "Verdicts over time",
            "Pods with each drift verdict, in the chosen deployments.",
            "short",
            (8, 7),
            Query("{{verdict}}", f"{VERDICTS} > 0"),
        )
        .show_points(VisibilityMode.ALWAYS)
        .no_value("None")
        .decimals(0)
    )
    yield (
        graph(
            "Repairs so far",
            "Repairs in the chosen deployments since the operator started.",
            "short",
            (8, 7),
            Query(
                "{{action}} {{result}}",
                f"sum by (action, result) (glowplug_operator_repairs_total{{{RESOURCES}}})",
            ),
        )
        .decimals(0)
        .no_value("None")
    )
    yield graph(
        "Reads of agents",
        "The operator's scrapes of the agents. It cannot detect drift in a pod that it cannot read.",
        "ops",
        (8, 7),
        *(
            Query(result, f"sum({_operator_rate('scrapes_total', f'result={result!r}')})", colour)
            for result, colour in {"ok": "green", "unreachable": "orange", "malformed": "red"}.items()
        ),
    )
    yield graph(
        "Reconciles",
        "Reconciles each second, and how many of them failed.",
        "ops",
        (8, 7),
        Query("All", f"sum({_operator_rate('reconciles_total')})", "green"),
        Query("Failed", f"sum({_operator_rate('reconcile_errors_total')})", "red"),
    )
    buckets = f"sum by (le) ({_operator_rate('reconcile_duration_seconds_bucket')})"
    yield graph(
        "Reconcile time",
        "How long one reconcile takes.",
        "s",
        (8, 7),
        *(Query(f"P{rank}", f"histogram_quantile({rank / 100}, {buckets})") for rank in (99, 50)),
    )
    yield (
        graph(
            "Queue depth",
            "Resources that are waiting to be reconciled after a change.",
            "short",
            (8, 7),
            Query("Waiting", f"sum(glowplug_operator_queue_depth{{{OPERATOR_JOB}}})"),
        )
        .axis_soft_max(1)
        .decimals(0)
    )
