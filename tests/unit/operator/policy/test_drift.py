import pytest

from glowplug_agent.api.status import Growth, Host, Phase, Receipt, Sample, Trend, Worker
from glowplug_operator.api.conditions import condition
from glowplug_operator.api.types import DriftSpec
from glowplug_operator.policy import drift
from tests.unit.operator.fleet import BASELINE, MIB, at, pod, report, risen, worker

FLUSHED = report(workers=[worker(risen(device_frees=3))])


def growing(kind="live", seconds=3600, now=BASELINE, rank=0, **mib):
    growth = Growth(**{f"{name}_bytes": size * MIB for name, size in mib.items()}, bytes_per_second=2 * MIB)
    return worker(now, rank, trend=Trend(seconds=seconds, needed_bytes=0, **{kind: growth}))


def on_host(steady=0, recent=0, left=None, limit=10000 * MIB, allocator=BASELINE):
    """2,000 MiB are left below the limit."""
    growth = Growth(
        floor_bytes=8000 * MIB, steady_bytes=steady * MIB, recent_bytes=recent * MIB, bytes_per_second=2 * MIB
    )
    sample = Sample(
        host_rss_bytes=1, host=Host(used_bytes=8100 * MIB, limit_bytes=limit), allocator=allocator
    )
    return worker(
        allocator, sample=sample, trend=Trend(seconds=3600, host=growth, host_seconds_to_limit=left)
    )


def at_once(*workers, **fields):
    reports = {"a": report(workers=list(workers), **fields)}
    return drift.assess([pod()], reports, {}, None, DriftSpec(for_seconds=0), at(0))[0]


LEAK = growing(lasting=600, steady=600, risen=700, recent=600)


@pytest.mark.parametrize(
    ("rise", "reason"),
    [
        ({}, "Steady"),
        ({"allocated_bytes": 2500 * MIB}, "Steady"),
        ({"retries": 1, "device_frees": 9}, "Thrashing"),
        ({"device_frees": 1, "reserved_bytes": -3000 * MIB}, "Flushed"),
        ({"large_segments": 8, "reserved_bytes": 513 * MIB}, "Fragmenting"),
        ({"large_segments": 8, "reserved_bytes": 512 * MIB}, "Steady"),
        ({"large_segments": 8, "reserved_bytes": 100 * MIB, "allocated_peak_bytes": -2000 * MIB}, "Steady"),
        ({"large_segments": 7, "reserved_bytes": 4000 * MIB}, "NewPeak"),
        ({"large_segments": 20, "reserved_bytes": 4000 * MIB, "allocated_peak_bytes": 3600 * MIB}, "NewPeak"),
        ({"device_used_bytes": 30000 * MIB}, "Steady"),
    ],
)
def test_verdict_of_an_agent_with_no_trend(rise, reason):
    claim = at_once(worker(risen(**rise)))
    assert (claim.status, claim.reason) == ("False" if reason in ("Steady", "NewPeak") else "True", reason)


SAW_TOOTH = risen(large_segments=20, reserved_bytes=4000 * MIB)


@pytest.mark.parametrize(
    ("rank", "reason"),
    [
        (growing(lasting=513, steady=513), "Leaking"),
        (growing(lasting=512, steady=2048, risen=9000, recent=9000), "Steady"),
        (growing(steady=2049), "Leaking"),
        (growing("outside", lasting=513), "OutsideTorch"),
        (growing(lasting=513, now=risen(retries=3)), "Leaking"),
        (worker(SAW_TOOTH, trend=Trend(needed_bytes=3600 * MIB)), "NewPeak"),
        (worker(SAW_TOOTH, trend=Trend(needed_bytes=3400 * MIB)), "Fragmenting"),
        (on_host(steady=2001, left=3599), "HostGrowth"),
        (on_host(steady=2000, left=60), "Steady"),
        (on_host(steady=2001, left=3600), "Steady"),
        (on_host(steady=7000, limit=None), "Steady"),
        (on_host(steady=2001, left=600, allocator=None), "HostGrowth"),
        (on_host(allocator=None), "Steady"),
    ],
)
def test_verdict_from_a_trend(rank, reason):
    assert at_once(rank).reason == reason


def test_message_has_the_place_the_figures_and_the_remedy():
    assert at_once(worker(), growing(rank=1, lasting=600, risen=1700)).message.startswith(
        "Pod a, engine 0, rank 1: memory in live tensors has risen by 1,700 MiB since the warm-up, "
        "and grows by 120 MiB a minute. Restart the pod"
    )
    assert at_once(on_host(steady=3000, left=960)).message.startswith(
        "Pod a, container vllm: host memory is at 8,100 MiB of its limit of 10,000 MiB and grows by 120 MiB "
        "a minute, which leaves 16 minutes: until about 2026-01-01 00:16 UTC. Restart the pod"
    )


def claims(timeline, shown=None):
    """Runs one pod's reports or its one worker's, by second, through a policy of 60 s."""
    memory, found = {}, []
    for second, each in timeline.items():
        reports = {"a": report(workers=[each]) if isinstance(each, Worker) else each} if each else {}
        claim, memory = drift.assess([pod()], reports, memory, shown, DriftSpec(), at(second))
        found.append(claim)
    return found


@pytest.mark.parametrize(
    ("timeline", "reasons"),
    [
        ({0: FLUSHED, 59: FLUSHED, 60: FLUSHED}, "Steady Steady Flushed"),
        ({0: FLUSHED, 30: report(), 60: FLUSHED}, "Steady Steady Steady"),
        ({0: FLUSHED, 60: FLUSHED, 70: report()}, "Steady Flushed Steady"),
        ({0: FLUSHED, 60: FLUSHED, 70: None, 80: FLUSHED}, "Steady Flushed NoData Flushed"),
        ({0: FLUSHED, 60: FLUSHED.model_copy(update={"boot": "second"})}, "Steady Steady"),
        ({0: FLUSHED, 60: report(workers=[worker(risen(retries=1))])}, "Steady Thrashing"),
        (
            {0: FLUSHED, 30: report(Phase.ASLEEP, workers=FLUSHED.workers), 60: FLUSHED},
            "Steady NoWarmPod Steady",
        ),
    ],
    ids=["holds", "broken run", "clears", "lost scrapes", "restart", "worsens", "sleep"],
)
def test_verdict_is_reported_once_it_has_held(timeline, reasons):
    assert [claim.reason for claim in claims(timeline)] == reasons.split()


def wasting(mib):
    return worker(risen(large_segments=8, reserved_bytes=mib * MIB))


@pytest.mark.parametrize(
    ("fault", "weaker", "gone"),
    [
        (wasting(513), wasting(257), wasting(256)),
        (LEAK, growing(lasting=257), growing(lasting=256, risen=700)),
        (LEAK, growing(recent=257), growing(recent=256, risen=700)),
        (LEAK, growing(seconds=5, risen=700), growing(seconds=5, risen=256)),
        (on_host(steady=2001, left=3000), on_host(steady=1001, left=7000), on_host(steady=1000, left=60)),
        (on_host(steady=2001, left=3000), on_host(recent=1001), on_host(recent=1000)),
    ],
    ids=["waste", "slower leak", "lull", "agent restart", "slower host", "host lull"],
)
def test_what_would_not_raise_a_verdict_keeps_it_until_its_cause_is_gone(fault, weaker, gone):
    timeline = {0: fault, 10: weaker, 60: fault, 120: fault, 130: weaker, 140: gone, 150: weaker, 999: weaker}
    statuses = [claim.status for claim in claims(timeline)]
    assert statuses == ["False"] * 3 + ["True"] * 2 + ["False"] * 3


def rewarmed(rank, **since):
    """`rank` with its sample as a new baseline, and what has happened since."""
    now = rank.sample.allocator
    now = now.model_copy(update={name: getattr(now, name) + rise for name, rise in since.items()})
    return rank.model_copy(
        update={"baseline": rank.sample, "sample": Sample(host_rss_bytes=1, allocator=now)}
    )


THRASHED = worker(risen(retries=2, device_frees=9, large_segments=30, reserved_bytes=2000 * MIB))
BOTH = THRASHED.model_copy(update={"trend": LEAK.trend})
REWARMING = {"order": Receipt(id="1", boot="first", action="Rewarm", state="Running")}


@pytest.mark.parametrize(
    ("timeline", "reasons"),
    [
        ({0: THRASHED, 60: THRASHED, 61: rewarmed(THRASHED)}, "Steady Thrashing Steady"),
        ({0: THRASHED, 60: THRASHED, 61: rewarmed(THRASHED, retries=1)}, "Steady Thrashing Steady"),
        ({0: BOTH, 60: BOTH, 61: rewarmed(BOTH)}, "Steady Leaking Leaking"),
        (
            {0: THRASHED, 30: BOTH, 60: BOTH, 70: rewarmed(BOTH), 90: LEAK},
            "Steady Steady Thrashing Steady Leaking",
        ),
        ({0: THRASHED, 60: THRASHED, 70: BOTH, 80: THRASHED}, "Steady Thrashing Thrashing Thrashing"),
        (dict.fromkeys((0, 60), FLUSHED.model_copy(update=REWARMING)), "Steady Steady"),
        (
            {0: wasting(600), 60: wasting(600), 61: FLUSHED.model_copy(update=REWARMING)},
            "Steady Fragmenting Fragmenting",
        ),
        ({0: LEAK, 60: growing(rank=1, lasting=600)}, "Steady Steady"),
    ],
    ids=["mended", "again", "leak stays", "leak's time", "brief rise", "own flush", "no news", "other rank"],
)
def test_each_cause_has_its_own_time_and_a_new_baseline_ends_only_those_of_the_cache(timeline, reasons):
    assert [claim.reason for claim in claims(timeline)] == reasons.split()


@pytest.mark.parametrize(
    ("workers", "reason"),
    [
        ([], "NoData"),
        ([worker(risen(retries=5), age_seconds=11)], "NoData"),
        ([worker(risen(retries=5), baseline=None)], "NoData"),
        ([worker(sample=None)], "NoData"),
        ([worker(sample=Sample(host_rss_bytes=1))], "NoData"),
        ([worker(None)], "NoAllocator"),
        ([on_host(limit=None, allocator=None)], "NoAllocator"),
        ([LEAK, worker(risen(retries=-1), rank=1)], "BadData"),
        ([worker(risen(retries=1, reserved_bytes=-9000 * MIB))], "BadData"),
        ([worker(risen(retries=1, reserved_bytes=10**400))], "BadData"),
        ([worker(risen(retries=1), age_seconds=float("nan"))], "BadData"),
        ([on_host(steady=3000, left=float("inf"))], "BadData"),
        ([growing(lasting=600, risen=-1)], "BadData"),
    ],
)
def test_pod_that_cannot_be_judged_gets_no_verdict(workers, reason):
    claim = claims({0: report(workers=workers), 99: report(workers=workers)})[-1]
    assert (claim.status, claim.reason) == ("Unknown", reason)


def test_message_does_not_follow_the_samples():
    later = report(workers=[worker(risen(device_frees=9, reserved_bytes=MIB))])
    _, first, second = claims({0: FLUSHED, 60: FLUSHED, 70: later})
    assert "segments freed: 3" in first.message
    assert second == first


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (FLUSHED, FLUSHED, "Flushed"),
        (LEAK, growing(recent=300), "Leaking"),
        (on_host(steady=3000, left=900), on_host(steady=3000, left=800), "HostGrowth"),
        (on_host(steady=3000, left=900), on_host(recent=1500, left=1e18), "HostGrowth"),
        (FLUSHED, LEAK, "Steady"),
        (FLUSHED, report(), "Steady"),
    ],
)
def test_restarted_operator_keeps_the_verdict_that_it_reported_and_no_other(before, after, reason):
    shown = condition("Drifting", claims({0: before, 60: before})[-1], None, 1, at(60))
    [claim] = claims({70: after}, shown)
    assert claim.reason == reason
    assert claim.message


def test_worst_rank_of_the_fleet_is_named_and_a_silent_pod_does_not_hide_it():
    ranks = [worker(risen(device_frees=1)), worker(risen(retries=4), rank=1)]
    pods, reports = [pod("a"), pod("b"), pod("silent")], {"a": FLUSHED, "b": report(workers=ranks)}
    claim, _ = drift.assess(pods, reports, {}, None, DriftSpec(for_seconds=0), at(0))
    assert (claim.status, claim.reason) == ("True", "Thrashing")
    assert claim.message.startswith("Pod b, engine 0, rank 1: ")
    assert claim.message.endswith("2 pods are drifting.")
