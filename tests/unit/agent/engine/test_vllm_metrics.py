"""What the agent reads from vLLM's /metrics when the plugin cannot tell it."""

import hashlib
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from glowplug_agent.engine import discovery
from glowplug_agent.engine.vllm_metrics import read_metrics
from glowplug_agent.lifecycle import drain

IDLE = '# TYPE vllm:num_requests_running gauge\nvllm:num_requests_running{model_name="a} b"} 0.0\n'


def serving(page):
    return SimpleNamespace(get=AsyncMock(return_value=page))


@pytest.mark.parametrize(
    ("page", "busy"),
    [
        pytest.param(IDLE, False, id="idle"),
        pytest.param(IDLE + 'vllm:num_requests_running{engine="1"} 2.0', True, id="another engine runs"),
        pytest.param(IDLE + "vllm:num_requests_waiting 1", True, id="waiting"),
        pytest.param(IDLE + "vllm:num_requests_waiting_by_reason 1", False, id="a longer name"),
        pytest.param('other{a="\n# TYPE vllm:num_requests_running x\n' + IDLE, False, id="other bad lines"),
        pytest.param(IDLE + "vllm:num_requests_waiting many", True, id="not a number"),
        pytest.param("<html>", True, id="no gauge"),
    ],
)
async def test_drain_goes_on_unless_the_gauges_say_idle(page, busy):
    agent = SimpleNamespace(members=SimpleNamespace(servers=[], rust_servers=[]))
    assert await drain._activity(agent, serving(page)) == (busy, 0)


@pytest.mark.parametrize(
    ("page", "busy"), [("vllm:num_requests_running 3", True), (IDLE, False), ("", False)]
)
async def test_rust_front_end_is_busy_while_an_engine_of_another_pod_is(page, busy):
    idle = {"servers": [], "rust_servers": [1], "cores": [SimpleNamespace(open=0)], "workers": []}
    agent = SimpleNamespace(members=SimpleNamespace(**idle, tell=print))
    assert await drain._activity(agent, serving(page)) == (busy, 0)


@pytest.mark.parametrize("text", ["1.76669323045e+09", "1.7e+09", "not-a-number"])
def test_boot_id_is_the_digest_of_the_start_time_as_written(text):
    found = discovery._boot_id(f"process_start_time_seconds {text}\n")
    assert found == hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("page", ["# TYPE vllm:spec_decode_drafts_total counter", 'vllm:spec_decode_x{a="'])
def test_metric_with_no_readable_sample_is_still_present(page):
    assert read_metrics(page, "vllm:spec_decode")
    assert not read_metrics(IDLE, "vllm:spec_decode")
