"""The floors, beside caches whose size vLLM tells. Sizes are in MiB."""

import pytest

from glowplug_agent.api.status import Accounted, Host, Sample
from tests.unit.agent.memory.test_trends import live, watched
from tests.unit.operator.fleet import MIB


@pytest.mark.parametrize("leak", [0, 1])
def test_only_the_leak_beside_a_filling_gpu_cache_is_a_rise(leak):
    def sample_at(second):
        cached = Accounted(device_bytes=3 * second * MIB)
        return live((3 + leak) * second).model_copy(update={"accounted": cached})

    trend = watched(sample_at, 930).trend()
    assert trend.live.lasting_bytes == pytest.approx(900 * leak * MIB, rel=0.15)
    # The cache is still in use, and explains a rise in reserved memory.
    whole = trend.live.floor_bytes - sample_at(0).allocator.allocated_bytes
    assert whole == trend.needed_bytes == pytest.approx(900 * (3 + leak) * MIB, rel=0.01)


@pytest.mark.parametrize(
    ("capacity", "leak", "rate", "seconds"),
    [(8000, 0, 0, None), (6000, 1, 1, 2070), (9500, 0, 4, 1320)],
    ids=["the cache fits", "a leak takes what the full cache leaves", "the cache does not fit"],
)
def test_host_cache_counts_only_if_it_would_pass_the_limit(capacity, leak, rate, seconds):
    def sample_at(second):
        host = Host(used_bytes=(1000 + (4 + leak) * second) * MIB, limit_bytes=10000 * MIB)
        cached = Accounted(host_bytes=4 * second * MIB, host_capacity_bytes=capacity * MIB)
        return Sample(host_rss_bytes=1, host=host, accounted=cached)

    trend = watched(sample_at, 930).trend()
    assert trend.host.bytes_per_second == pytest.approx(rate * MIB, rel=0.1)
    assert trend.host_seconds_to_limit == (seconds and pytest.approx(seconds, rel=0.1))


@pytest.mark.parametrize(("tokens", "accounted"), [(None, 900), (1000, 900), (100, 400)])
async def test_encoder_outputs_beyond_the_schedulers_bound_are_not_excused(pod, tokens, accounted):
    engine = pod.new_engine()
    engine.core["encoder_cache_tokens"] = tokens
    engine.workers[0] |= {"accounted": {"device_bytes": 900}, "bytes_per_encoder_token": 4}
    assert (await pod.warm()).workers[0].sample.accounted.device_bytes == accounted
