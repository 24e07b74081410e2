"""The queue and the KV cache at /status?load=1."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from glowplug_agent.api.status import Load
from glowplug_agent.engine import load
from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import Address


def core(engine=0, running=3, usage=0.5, blocks=1000, tokens=5333):
    """One core's lines. A request takes 96 of its 1000 blocks, for 512 tokens, as in a hybrid model."""
    labels = f'{{engine="{engine}",model_name="a}} b"}}'
    config = f'block_size="16",engine="{engine}",kv_cache_max_concurrency="{1000 / 96}"'
    return (
        "# TYPE vllm:num_requests_running gauge\n"
        f"vllm:num_requests_running{labels} {running}\n"
        f"vllm:num_requests_waiting{labels} 2.0\n"
        f'vllm:num_requests_waiting_by_reason{{engine="{engine}",reason="deferred"}} 7.0\n'
        f"vllm:kv_cache_usage_perc{labels} {usage}\n"
        f'vllm:cache_config_info{{{config},kv_cache_size_tokens="{tokens}",num_gpu_blocks="{blocks}"}} 1.0\n'
    )


@pytest.mark.parametrize(
    ("pages", "figures"),
    [
        pytest.param([core()], (3, 2, 5333, 0.5), id="one core"),
        pytest.param([core(blocks=2000) + core(1, 1, 0, 2000)], (4, 4, 10666, 0.25), id="two cores"),
        pytest.param([core(blocks=1990) + core(1, blocks=1990)], (6, 4, None, 0.5), id="of unequal sizes"),
        pytest.param([core(), core(1, tokens=5000)], (6, 4, 10333, 0.5), id="a server for each"),
        pytest.param([core(), core()], (3, 2, 5333, 0.5), id="a core on two pages"),
        pytest.param([core(tokens=None)], (3, 2, None, 0.5), id="no KV cache"),
        pytest.param([core().replace("kv_cache_size_", "")], (3, 2, None, 0.5), id="older vLLM"),
        pytest.param([core(0, "+Inf", "NaN", tokens=10**30)], (None, 2, None, None), id="impossible"),
        pytest.param([core(running="many")], (None, 2, 5333, 0.5), id="not a number"),
        pytest.param(["process_start_time_seconds 1\n"], None, id="--disable-log-stats"),
    ],
)
def test_the_figures_are_over_all_cores_or_absent(pages, figures):
    assert load.load_of(pages) == (figures and Load(**dict(zip(Load.model_fields, figures, strict=True))))


@pytest.fixture
async def engine():
    """Two API servers, under /0 and /1. An answer is a page, a status code, or None if it hangs."""

    async def answer(request):
        engine.asked += 1
        if (page := engine.answers[int(request.path[1])]) is None:
            await asyncio.Event().wait()
        return web.Response(status=page) if isinstance(page, int) else web.Response(text=page)

    async with RawTestServer(answer) as server:
        urls = tuple(str(server.make_url(f"/{at}")) for at in range(2))
        engine = SimpleNamespace(asked=0, answers=[core(), core(1)], address=Address(urls[0], core_urls=urls))
        engine.boot = Boot("first", engine.address)
        engine.reader = load.LoadReader(SimpleNamespace(current=lambda: engine.boot))
        yield engine


@pytest.mark.parametrize(
    ("second", "running"), [(core(1), 6), (500, None), (None, None)], ids=["up", "500", "hung"]
)
async def test_many_callers_cost_each_server_one_request_whatever_it_answers(
    engine, monkeypatch, second, running
):
    monkeypatch.setattr(load, "KEPT_SECONDS", 3600)
    monkeypatch.setattr(load, "ANSWER_SECONDS", 60 if second else 0.5)
    engine.answers[1] = second
    found = await asyncio.gather(*(engine.reader.read() for _ in range(20)))
    assert {each and each.running for each in found} == {running}
    assert engine.asked == 2 if second else engine.asked <= 2


async def test_figures_are_kept_neither_for_long_nor_across_boots(engine, monkeypatch):
    monkeypatch.setattr(load, "KEPT_SECONDS", 3600)
    monkeypatch.setattr(load, "ANSWER_SECONDS", 60)
    await engine.reader.read()
    for engine.boot in (None, Boot("headless", Address(""))):
        assert await engine.reader.read() is None
    engine.boot, engine.answers[0] = Boot("second", engine.address), core(running=7)
    assert (await engine.reader.read()).running == 10
    monkeypatch.setattr(load, "KEPT_SECONDS", 0)
    engine.answers[0] = core(running=0)
    assert (await engine.reader.read()).running == 3


async def test_status_has_the_load_only_on_request(pod, monkeypatch):
    async def load_at(path):
        code, body = await pod.get(path)
        assert code == 200
        return json.loads(body)["load"]

    monkeypatch.setattr(load, "ANSWER_SECONDS", 60)
    usual = pod.new_engine()._answer

    async def answer(request):
        return web.Response(text=core()) if request.path == "/metrics" else await usual(request)

    pod.engine._answer = answer
    await pod.start_agent(observe_only=True)
    assert await load_at("/status?load=1") is None
    await pod.engine.start()
    await pod.reaches("Observing")
    assert await load_at("/status") is None
    assert await load_at("/status?load=1") == {
        "running": 3,
        "waiting": 2,
        "kvCacheTokens": 5333,
        "kvCacheUsage": 0.5,
    }
