"""The shipped rules under `promtool test rules`, fed with what the agent's own exporter makes of a status."""

import re

import pytest

from glowplug_agent.api.status import Phase
from glowplug_agent.server.metrics import exposition
from monitoring.alerts import ALERTS
from tests.rigs import grafana
from tests.rigs.cluster.prometheus import promtool
from tests.rigs.paths import REPO
from tests.unit.monitoring.resource_stories import STORIES
from tests.unit.monitoring.series import RULES, SCRAPES_A_MINUTE, run_rules, samples_of, selector
from tests.unit.monitoring.statuses import GIB, MIB, cold, group_worker, warm

POD = {"namespace": "ml", "deployment": "llama", "pod": "llama-1"}
EXHAUSTED = 'glowplug_operator_repairs_exhausted{namespace="ml", deployment="llama"}'
WITHOUT_AGENT = 'glowplug_operator_pods_without_agent{namespace="ml", deployment="llama"}'
VLLM_UP = 'up{job="glowplug-vllm", namespace="ml", deployment="llama", pod="llama-1"}'


def scraped(status, pod=POD["pod"]):
    """A status of None is an agent that does not answer."""
    target = POD | {"job": "glowplug-agent", "pod": pod}
    samples = samples_of(exposition(status), target) if status else {}
    return samples | {selector("up", **target): int(status is not None)}


def check(tmp_path, intervals, expr, expected):
    """An interval is its minutes, the agent's status, and perhaps other series, such as the operator's.

    `expected` is the labels and value of each series of `expr` at the last scrape.
    """
    scrapes = []
    for minutes, status, *others in intervals:
        scrapes += [scraped(status) | dict(*others)] * round(minutes * SCRAPES_A_MINUTE)
    run_rules(tmp_path, scrapes, [(len(scrapes), expr, expected)])


def replica(pod="one", namespace="ops", *, leads):
    target = {"job": "glowplug-operator", "namespace": namespace, "pod": pod}
    return {selector("up", **target): 1, selector("glowplug_operator_leader", **target): leads}


def observing(status):
    return status.model_copy(update={"phase": Phase.OBSERVING})


def allocator(**counts):
    return {f"sample__allocator__{name}": value for name, value in counts.items()}


def fragmented(segments=8, grown=513 * MIB, needed=0):
    counts = allocator(large_segments=200 + segments, reserved_bytes=20 * GIB + grown)
    return warm(**counts, trend__needed_bytes=needed)


def growing(memory, **rises):
    return warm(**{f"trend__{memory}__{kind}_bytes": size for kind, size in rises.items()})


def host_growing(seconds, steady):
    return warm(trend__host_seconds_to_limit=seconds, trend__host__steady_bytes=steady)


def growth_cases(memory):
    leak = growing(memory, lasting=513 * MIB)
    return {
        "fires": [(2, leak)],
        "fires in a group's worker": [(2, group_worker(leak))],
        "fires early if it is fast": [(2, growing(memory, steady=2049 * MIB))],
        "fires on through a lull": [(2, leak), (3, growing(memory, recent=300 * MIB))],
        "not for a cache that is filling": [(9, growing(memory, steady=2 * GIB, lasting=512 * MIB))],
        "not for one jump": [(9, growing(memory, risen=4 * GIB, recent=4 * GIB))],
        "not after a restart": [(2, leak), (0.25, cold("Starting"))],
        "not once it has levelled off": [(2, leak), (0.25, growing(memory, risen=GIB, recent=256 * MIB))],
    }


FLUSHED = warm(**allocator(device_frees=41))
THRASHING = warm(**allocator(device_frees=45, retries=2))
REWARMED = warm(**allocator(device_frees=45, retries=2), baseline=THRASHING.workers[1].sample)
FAILED = warm(phase=Phase.FAILED, ready=False)

CASES = {
    "NeverWarm": {
        "fires": [(20, cold("Starting")), (11, cold("Warming"))],
        "not for a group's worker": [(31, group_worker(cold("Starting")))],
        "not for a slow start": [(29, cold("Starting"))],
        "not for a long sleep": [(1, warm()), (31, cold("Asleep"))],
    },
    "WarmupFailed": {
        "fires": [(3, FAILED)],
        "fires on while the agent tries again": [(1, FAILED), (2, cold("Warming"))],
        "not if the next try works": [(1, FAILED), (0.5, cold("Warming")), (3, warm())],
        "not for a later restart": [(3, FAILED), (1, warm()), (3, cold("Starting"))],
    },
    "Thrashing": {
        "fires": [(2, THRASHING)],
        "fires in a group's worker": [(2, group_worker(THRASHING))],
        "fires on until it is repaired": [(1, warm()), (30, THRASHING)],
        "not if only observed": [(2, observing(THRASHING))],
        "not for the retries of the start": [(9, warm())],
        "not after a rewarm": [(2, THRASHING), (0.25, REWARMED)],
    },
    "Flushed": {
        "fires": [(2, FLUSHED)],
        "fires in a group's worker": [(2, group_worker(FLUSHED))],
        "not while a group warms up": [(3, group_worker(warm(**allocator(device_frees=99), baseline=None)))],
        "not for a rewarm's own flush": [(1, warm()), (0.5, FLUSHED), (2, REWARMED)],
        "not after a rewarm": [(2, FLUSHED), (0.25, REWARMED)],
        "not if only observed": [(2, observing(FLUSHED))],
        "not while asleep": [(1, warm()), (3, warm(**allocator(device_frees=99), baseline=None))],
    },
    "Fragmenting": {
        "fires": [(2, fragmented())],
        "fires in a group's worker": [(2, group_worker(fragmented()))],
        "not if only observed": [(2, observing(fragmented()))],
        "not in a few segments": [(9, fragmented(segments=7, grown=2 * GIB))],
        "not within maxGrowth": [(9, fragmented(grown=512 * MIB))],
        "not for a new peak": [(9, fragmented(grown=2 * GIB, needed=1600 * MIB))],
    },
    "Leaking": growth_cases("live"),
    "OutsideTorch": growth_cases("outside"),
    "HostGrowth": {
        "fires": [(2, host_growing(3500, 7 * GIB))],
        "fires on when it slows a little": [(2, host_growing(3500, 7 * GIB)), (2, host_growing(4000, GIB))],
        "not if the limit is hours away": [(9, host_growing(3700, 7 * GIB))],
        "not for a short rise": [(9, host_growing(600, 6 * GIB))],
        "not after a restart": [(2, host_growing(600, 7 * GIB)), (0.25, warm())],
    },
    "HostMemoryNearLimit": {
        "fires": [(6, warm(sample__host__used_bytes=9300 * MIB))],
        "not at nine tenths": [(9, warm(sample__host__used_bytes=9 * GIB))],
        "not for a spike": [(4, warm(sample__host__used_bytes=9300 * MIB))],
    },
    "LateCompiles": {
        "fires": [(1, warm()), (1, warm(late_compile_count=1))],
        "fires in a group's worker": [(1, group_worker(warm(late_compile_count=n))) for n in (0, 1)],
        "not if only observed": [(1, observing(warm())), (1, observing(warm(late_compile_count=1)))],
        "not for ever": [(1, warm()), (16, warm(late_compile_count=1))],
        "not after a restart": [(1, warm()), (1, warm(late_compile_count=1)), (1, warm())],
    },
    "EngineHung": {
        "fires": [(1, warm()), (1, warm(hangs=1))],
        "not for ever": [(1, warm()), (16, warm(hangs=1))],
    },
    "TelemetryMissing": {
        "fires": [(6, None)],
        "fires with no plugin": [(6, warm(workers=[]))],
        "fires for one silent worker": [(6, warm(age_seconds=11))],
        "fires if the allocator cannot be read": [(6, warm(sample__allocator=None, plugin_errors=["x"]))],
        "not for a group's worker": [(9, group_worker(warm()))],
        "not on a cpu": [(6, warm(sample__allocator=None))],
        "not for an error that costs no metric": [(6, warm(plugin_errors=["x"]))],
        "fires for vllm": [(6, warm(), {VLLM_UP: 0})],
        "not for an agent's restart": [(4, None), (2, warm())],
        "not before there are workers": [(9, cold("Starting"))],
    },
    "RepairsExhausted": {
        "fires": [(2, warm(), {EXHAUSTED: 1})],
        "not while repairs go on": [(9, warm(), {EXHAUSTED: 0})],
    },
    "PodWithoutAgent": {
        "fires": [(6, warm(), {WITHOUT_AGENT: 1})],
        "not once the pod is made again": [(4, warm(), {WITHOUT_AGENT: 1}), (2, warm(), {WITHOUT_AGENT: 0})],
    },
    "OperatorDown": {
        "fires": [(1, warm(), replica(leads=1)), (6, warm())],
        "fires if nobody leads": [(6, warm(), replica(leads=0))],
        "fires for one release of two": [(6, warm(), replica(leads=0) | replica("two", "lab", leads=1))],
        "not for a standby": [(6, warm(), replica(leads=0) | replica("two", leads=1))],
        "not for a takeover": [(4, warm(), replica(leads=0)), (2, warm(), replica("two", leads=1))],
    },
}


@pytest.mark.parametrize(("alert", "case"), [(alert, case) for alert in CASES for case in CASES[alert]])
def test_an_alert_fires_for_its_fault_alone(tmp_path, alert, case):
    # Most cases have no operator, which shows that they need none.
    others = "" if alert == "OperatorDown" else ', alertname!="GlowplugOperatorDown"'
    expr = f'count by (alertname) (ALERTS{{alertstate="firing"{others}}})'
    expected = {f'{{alertname="Glowplug{alert}"}}': 1} if case.startswith("fires") else {}
    check(tmp_path, CASES[alert][case], expr, expected)


def test_each_alert_has_a_case_that_fires_a_near_miss_and_a_runbook_entry():
    names = [alert.name for alert in ALERTS]
    assert [f"Glowplug{name}" for name in CASES | STORIES] == names
    for cases in (CASES | STORIES).values():
        assert {case.split()[0] for case in cases} == {"fires", "not"}
    entries = re.findall(
        r"^## (\w+)\n\n(\w+), (?:after (\w+)|at once)", (REPO / "docs/guides/runbook.md").read_text(), re.M
    )
    assert entries == [
        (alert.name, alert.severity.capitalize(), alert.wait.removeprefix("0s")) for alert in ALERTS
    ]


def test_promtool_accepts_the_rules():
    assert "SUCCESS" in promtool("check", "rules", "--lint=all", "--lint-fatal", RULES)


def vllm(finished, running=0):
    target = POD | {"job": "glowplug-vllm"}
    return {
        selector("vllm:request_success_total", **target): finished,
        selector("vllm:num_requests_running", **target): running,
    }


def users(minutes, first, status):
    """One request a second."""
    return [(0.25, status, vllm(first + 15 * scrape)) for scrape in range(round(minutes * SCRAPES_A_MINUTE))]


AGAIN = warm(warmed_at=2000)
# A warm-up is 5000 requests.
TRAFFIC = {
    "a first start": [(2, cold("Warming")), *users(1.5, 5000, warm())],
    "a quick restart": [*users(2, 9000, warm()), (0.25, cold("Starting")), *users(2, 5000, AGAIN)],
    "a wake": [*users(2, 0, warm()), (0.25, cold("Asleep")), *users(2, 5120, AGAIN)],
    "a wake between two scrapes": [*users(2, 0, warm()), *users(2, 5120, AGAIN)],
    "a wake that vllm shows first": [
        *users(2, 0, warm()),
        (0.25, cold("Warming"), vllm(3000, running=1024)),
        *users(2, 5120, AGAIN),
    ],
    "no agent": users(2, 0, None),
}


@pytest.mark.parametrize("case", TRAFFIC)
def test_users_rates_never_hold_warm_up_requests(tmp_path, case):
    figures = {
        "highest": "max_over_time(pod:glowplug_requests:rate1m[1h])",
        "latest": "pod:glowplug_requests:rate1m",
        "running": "max_over_time(pod:glowplug_requests_running:sum[1h])",
    }
    expr = " or ".join(
        f'label_replace(round(sum({q})), "is", "{name}", "", "")' for name, q in figures.items()
    )
    check(tmp_path, TRAFFIC[case], expr, {'{is="highest"}': 1, '{is="latest"}': 1, '{is="running"}': 0})


def replaced(count):
    target = {"job": "glowplug-operator", "instance": "one"}
    labels = {"namespace": "ml", "deployment": "llama", "action": "Replace", "result": "Succeeded"}
    counter = {selector("glowplug_operator_repairs_total", **labels, **target): count} if count else {}
    return {selector("up", **target): 1} | counter


REWARMED_ONCE = warm(orders_ended={"Rewarm/Succeeded": 1})
MARKS = {
    "a flush, and not its rewarm": ("Flushes", [(1, warm()), (2, FLUSHED), (1, REWARMED)], 1),
    "a first rewarm": ("Repairs", [(1, warm()), (2, REWARMED_ONCE)], 1),
    "a rewarm while a scrape fails": ("Repairs", [(1, warm()), (0.5, None), (2, REWARMED_ONCE)], 1),
    "two replacements": ("Replacements", [(1, None, replaced(count)) for count in (0, 1, 2)], 2),
    "one before the first scrape": ("Replacements", [(1, None), (2, None, replaced(1))], 0),
}


@pytest.mark.parametrize("case", MARKS)
def test_the_dashboard_marks_each_flush_and_repair_once(tmp_path, case):
    name, intervals, count = MARKS[case]
    marks = grafana.fill(dict(grafana.queries())[name]["expr"], __interval="15s")
    check(tmp_path, intervals, f"sum(count_over_time(({marks})[1h:15s])) or vector(0)", {"{}": count})


def panel(title):
    expr = next(target["expr"] for name, target in grafana.queries() if name == title)
    return grafana.fill(expr, __rate_interval="1m")


WORKER = group_worker(warm())


@pytest.mark.parametrize(
    ("leader", "worker", "counts"),
    [
        (warm(), WORKER, (1, 0)),
        (cold("Warming"), WORKER, (0, 1)),
        (warm(), None, (1, 0)),
        (None, None, (0, 1)),
    ],
)
def test_the_dashboard_counts_a_group_by_its_leader(tmp_path, leader, worker, counts):
    before, now = (
        scraped(a, "llama-0") | scraped(b, "llama-0-1") for a, b in ((warm(), WORKER), (leader, worker))
    )
    queries = [f"{panel(title)} or vector(0)" for title in ("Warm pods", "Not warm")]
    checks = [(8, query, {"{}": count}) for query, count in zip(queries, counts, strict=True)]
    run_rules(tmp_path, [before] * 4 + [now] * 4, checks)


def test_the_dashboard_shows_a_groups_worker_as_one(tmp_path):
    [phases] = (each for each in grafana.dashboard()["panels"] if each["title"] == "Phase")
    names = phases["fieldConfig"]["defaults"]["mappings"][0]["options"]
    [code] = (int(code) for code, look in names.items() if look["text"] == "Worker of a group")
    check(tmp_path, [(1, WORKER)], f"sum({panel('Phase')})", {"{}": code})


@pytest.mark.parametrize(("later", "shown"), [(0, 0), (3, 1)])
def test_a_workers_allocator_events_leave_out_its_groups_warm_up(tmp_path, later, shown):
    def allocated(count, *, is_warm):
        status = group_worker(warm(**allocator(device_allocs=count)))
        for rank in () if is_warm else status.workers:
            rank.baseline = None
        return status

    intervals = [(0.25, allocated(count, is_warm=False)) for count in range(0, 300, 50)]
    intervals += [(2, allocated(count, is_warm=True)) for count in (300, 300 + later)]
    check(
        tmp_path, intervals, f"max_over_time(({panel('Allocator events')})[1h:15s]) > bool 0", {"{}": shown}
    )
