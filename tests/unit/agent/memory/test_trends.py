import random

import pytest

from glowplug_agent.api.status import Host, Sample
from glowplug_agent.memory.trends import Floor, WorkerTrends
from tests.unit.operator.fleet import BASELINE, MIB, risen


def live(mib, **more):
    return Sample(host_rss_bytes=1, allocator=risen(allocated_bytes=int(mib * MIB), **more))


def watched(sample_at, seconds, every=1):
    watch = WorkerTrends(sample_at(0), sample_at(0))
    for tick in range(int(seconds / every) + 1):
        watch.add(sample_at(tick * every), 5000 + tick * every)
    return watch


@pytest.mark.parametrize("every", [0.1, 1, 3])
def test_leak_is_measured_through_the_steps_that_samples_land_in(every):
    rng = random.Random(0)

    def sample_at(second):
        return live(2 * second + (rng.uniform(0, 5000) if second and rng.random() < 0.5 else 0))

    growth = watched(sample_at, 1830, every).trend().live
    assert growth.risen_bytes == pytest.approx(3600 * MIB, rel=0.02)
    assert growth.recent_bytes == pytest.approx(1200 * MIB, rel=0.1)
    assert growth.lasting_bytes == growth.steady_bytes == pytest.approx(3600 * MIB, rel=0.15)
    assert growth.bytes_per_second == pytest.approx(2 * MIB, rel=0.1)


@pytest.mark.parametrize(
    ("curve", "risen_mib"),
    [
        (lambda second: 4000 * (second > 800), 4000),
        (lambda second: 10 * min(second, 400), 4000),
        (lambda second: 10 * second * (second < 895), 0),
        (lambda second: 3000 * (second == 0), 0),
    ],
    ids=["one jump", "levelled off", "given back", "baseline in a step"],
)
def test_what_is_no_steady_rise(curve, risen_mib):
    growth = watched(lambda second: live(curve(second)), 900).trend().live
    assert (growth.steady_bytes, growth.bytes_per_second, growth.risen_bytes) == (0, 0, risen_mib * MIB)


def test_short_rise_is_steady_and_not_lasting():
    growth = watched(lambda second: live(10 * max(0, second - 700)), 900).trend().live
    assert growth.steady_bytes > 1400 * MIB
    assert growth.lasting_bytes == 0


def test_leak_that_pauses_each_night_is_found_in_a_history_that_stays_small():
    floor, hour = Floor(0), 3600
    for second in range(0, 30 * 24 * hour, 120):
        day, time = divmod(second, 24 * hour)
        floor.add((day * 12 * hour + min(time, 12 * hour)) * 100, second)
    growth = floor.growth(second)
    assert growth.recent_bytes == 0
    assert growth.lasting_bytes == pytest.approx(growth.risen_bytes, rel=0.25)
    assert len(floor) < 500


def test_new_baseline_hides_no_leak():
    watch = watched(live, 900)
    before = watch.trend()
    watch.rebase(live(900))
    assert watch.trend().live == before.live
    assert (before.needed_bytes, watch.trend().needed_bytes) == (871 * MIB, 0)


def test_restarted_agent_knows_the_rise_since_the_first_baseline_and_claims_no_pace():
    watch = WorkerTrends(live(0), live(2000))
    watch.add(live(3000), 0)
    growth = watch.trend().live
    assert (growth.risen_bytes, growth.steady_bytes) == (3000 * MIB, 0)


def test_what_tensors_needed_outlasts_a_reset_of_the_peak_and_a_baseline_in_a_step():
    watch = watched(lambda second: live(0, allocated_peak_bytes=(second == 5) * 700 * MIB), 60)
    assert watch.trend().needed_bytes == 700 * MIB
    watch.rebase(live(900, allocated_peak_bytes=-2000 * MIB))
    watch.add(live(0), 5061)
    assert watch.trend().needed_bytes == 0
    for second in range(62, 100):
        watch.add(live(400), 5000 + second)
    assert watch.trend().needed_bytes == 400 * MIB


def test_outside_torch_is_the_workers_own_and_absent_if_the_driver_does_not_tell():
    def sample_at(second, tells=True):
        sample = live(0, reserved_bytes=5 * second * MIB, device_used_bytes=50 * second * MIB)
        sample.allocator.process_used_bytes = BASELINE.reserved_bytes + 7 * second * MIB if tells else None
        return sample

    assert watched(sample_at, 130).trend().outside.risen_bytes == 202 * MIB
    assert watched(lambda second: sample_at(second, False), 130).trend().outside is None
    assert watched(lambda second: sample_at(second, second < 90), 130).trend().outside is None


@pytest.mark.parametrize(("limit", "seconds"), [(4000 * MIB, pytest.approx(600, rel=0.1)), (None, None)])
def test_time_until_the_hosts_limit(limit, seconds):
    def sample_at(second):
        return Sample(host_rss_bytes=1, host=Host(used_bytes=(1000 + 2 * second) * MIB, limit_bytes=limit))

    trend = watched(sample_at, 900).trend()
    assert trend.host_seconds_to_limit == seconds
    assert (trend.live, trend.needed_bytes) == (None, None)


def test_sleep_is_not_counted_as_time_in_which_nothing_grew():
    watch = watched(live, 700)
    watch.add(live(701), 99999)
    assert watch.trend().seconds == 710
    assert watch.trend().live.lasting_bytes > 512 * MIB
