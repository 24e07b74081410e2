"""The agent beside ranks with ports of their own, a Rust front end, and KV connectors."""

import asyncio
import json

import pytest
from aiohttp import web

from glowplug_agent.api import names
from glowplug_agent.engine import kv_stores
from glowplug_agent.engine.http import Address
from glowplug_agent.engine.plugin_reports import Connector
from glowplug_agent.lifecycle import drain, hang_detector
from tests.rigs.engine import free_port
from tests.rigs.standin import StandIn
from tests.unit.agent.lifecycle.test_draining_and_hangs import hook


class Rank(StandIn):
    """One rank of the multi-port mode. As vLLM's does, it refuses a request that is aimed at another."""

    def __init__(self, pod, index, port):
        super().__init__(pod.folder / names.SOCKET_FILE, port=port, ports=2, servers=2, engines=2)
        # The pod is the second node of four ranks.
        self.workers[0]["engine"] = 2 + index

    async def _answer(self, request):
        if request.headers.get("X-data-parallel-rank", "0") != "0":
            return web.json_response({"error": "data_parallel_rank is out of range"}, status=400)
        self.server["requests"] += request.method == "POST"
        return await super()._answer(request)


@pytest.fixture
async def ranks(pod):
    both = [Rank(pod, index, port) for index, port in enumerate(sorted({free_port(), free_port()}))]
    yield both
    for rank in both:
        await rank.stop()


async def warm(pod, ranks, **options):
    await pod.start_agent(**options)
    # The last one connects first.
    for rank in reversed(ranks):
        await rank.start()
    return await pod.reaches("Warm")


async def never(*_):
    await asyncio.Event().wait()


async def test_pod_is_ready_only_while_every_rank_is_up_and_each_gets_the_whole_warm_up(pod, ranks):
    await pod.start_agent()
    await ranks[1].start()
    await asyncio.sleep(0.7)
    assert (pod.agent.phase, ranks[1].requests) == ("Starting", [])
    await ranks[0].start()
    status = await pod.reaches("Warm")
    assert (status.warnings, status.engine.port) == ([], ranks[0].port)
    assert len(ranks[0].requests) == len(ranks[1].requests) > 20
    assert all(worker.arena for worker in status.workers)
    ranks[1].disconnect(ranks[1].server)
    assert not (await pod.reaches("Starting")).ready


async def test_failure_of_the_second_rank_fails_the_warm_up(pod, ranks):
    ranks[1].closed["/v1/completions"] = 500
    await pod.start_agent()
    for rank in ranks:
        await rank.start()
    assert not (await pod.reaches("Failed")).ready


async def test_adapter_is_loaded_in_each_rank_although_one_has_it_already(pod, ranks):
    ranks[0].adapters["a"] = "/a"
    load = {"path": "/v1/load_lora_adapter", "body": {"lora_name": "a", "lora_path": "/a"}}
    await warm(pod, ranks, requests=[load])
    assert ranks[1].adapters == {"a": "/a"}


async def test_rewarm_reaches_each_rank(pod, ranks):
    boot = (await warm(pod, ranks)).boot
    (pod.folder / "order").write_text(json.dumps({"id": "1", "action": "Rewarm", "boot": boot}))
    status = await pod.until(lambda: pod.agent.journal.ended)
    assert status.order.state == "Succeeded"
    assert [rank.workers[0]["arenas"] for rank in ranks] == [2, 2]


async def test_hang_of_the_second_rank_restarts_vllm(pod, ranks):
    await warm(pod, ranks, lifecycle={"hangSeconds": 1})
    ranks[1].on_request, ranks[1].server["open"] = never, 1
    ranks[1].report()
    assert (await pod.until(lambda: "stop" in ranks[1].commands)).hangs == 1


async def test_dead_engine_of_the_second_rank_makes_the_pod_unready(pod, ranks, monkeypatch):
    monkeypatch.setattr("glowplug_agent.engine.health.POLL_SECONDS", 0.02)
    await warm(pod, ranks)
    ranks[1].closed["/health"] = 503
    assert "/health answers 503" in (await pod.reaches("Draining")).message


def test_rust_front_end_of_a_later_node_is_given_global_ranks():
    [route] = Address("http://a", first_rank=4).routes(1)
    assert route == ("http://a", {"X-data-parallel-rank": "5"})


def rust(pod, **listener):
    """An engine whose server is reported from beside it, and is not at the agent's fallback address."""
    pod.engine_port = free_port()
    engine = pod.new_engine(api_key="hush")
    known = {name: engine.settings[name] for name in ("host", "port", "tls", "api_key")}
    engine.server = engine._process("rust", settings=known | listener)
    return engine


async def test_rust_front_end_is_warmed_once_it_answers(pod):
    await pod.start_agent()
    engine = rust(pod)
    engine.closed["/health"] = 503
    await engine.start()
    await asyncio.sleep(0.7)
    assert (pod.agent.phase, engine.requests) == ("Starting", [])
    engine.closed.clear()
    status = await pod.reaches("Warm")
    assert (status.warnings, status.engine.plugin, bool(status.workers[0].arena)) == ([], True, True)


async def test_late_agent_waits_for_the_workers_behind_a_rust_front_end(pod, monkeypatch):
    monkeypatch.setattr("glowplug_agent.engine.discovery.GRACE_SECONDS", 60)
    await pod.start_agent()
    engine = rust(pod)
    await engine.start(only=[engine.server])
    await pod.until(lambda: pod.agent.boots._answered)
    assert pod.agent.phase == "Starting"


@pytest.mark.parametrize("on_failure", ["Block", "Serve"])
async def test_rust_front_end_that_cannot_be_reached_says_so_and_follows_on_failure(pod, on_failure):
    await pod.start_agent(on_failure=on_failure)
    await rust(pod, command=["--uds=/a"], port=free_port()).start()
    status = await pod.reaches("Failed")
    assert "`--uds`" in status.message
    assert status.ready == (on_failure == "Serve")


async def test_requests_behind_a_rust_front_end_show_a_hang(pod, monkeypatch):
    monkeypatch.setattr(hang_detector, "SILENT_SECONDS", 600)
    await pod.start_agent(lifecycle={"hangSeconds": 1})
    engine = await rust(pod).start()
    await pod.reaches("Warm")
    engine.on_request, engine.core["open"] = never, 1
    engine.report()
    assert (await pod.until(lambda: "stop" in engine.commands)).hangs == 1


@pytest.mark.parametrize(("front_end", "count"), [("rust", "open"), ("rust", "held"), ("python", "held")])
async def test_drain_waits_for_what_only_the_engine_core_has(pod, front_end, count):
    await pod.start_agent()
    engine = await (rust(pod) if front_end == "rust" else pod.new_engine()).start()
    await pod.reaches("Warm")
    engine.core[count], before = 1, len(engine.commands)
    released = await hook(pod)
    await pod.until(lambda: len(engine.commands) > before + 20 or released())
    assert not released()
    engine.core[count] = 0
    await pod.until(lambda: released() and "stop" in engine.commands)


async def test_blocks_that_nobody_reads_hold_even_a_paused_engine_until_the_deadline(
    pod, caplog, monkeypatch
):
    monkeypatch.setattr(drain, "PAUSE_SECONDS", 0.1)
    await pod.warm(lifecycle={"drainSeconds": 1})
    pod.engine.core["held"] = 3
    pod.engine.set_asleep(True, flush=False)
    await pod.until(await hook(pod))
    assert "The KV blocks of 3 finished requests are still to be read after 1 s" in caplog.text


async def test_held_blocks_are_no_hang(pod, monkeypatch):
    monkeypatch.setattr(hang_detector, "SILENT_SECONDS", 600)
    await pod.start_agent(lifecycle={"hangSeconds": 1})
    engine = await rust(pod).start()
    await pod.reaches("Warm")
    engine.on_request, engine.core["held"] = never, 1
    engine.report()
    await asyncio.sleep(0.6)
    assert pod.agent.ready


@pytest.mark.parametrize("front_end", ["python", "rust"])
async def test_built_in_and_probe_requests_opt_out_of_a_kv_store_and_the_users_own_do_not(pod, front_end):
    own = {"prompt": "mine", "max_tokens": 1}
    await pod.start_agent(requests=[{"path": "/v1/completions", "body": own}], lifecycle={"hangSeconds": 1})
    engine = rust(pod) if front_end == "rust" else pod.new_engine()
    (engine.core if front_end == "rust" else engine.settings)["connectors"] = [{"name": "LMCacheConnectorV1"}]
    await engine.start()
    await pod.reaches("Warm")
    sent = len(engine.requests)
    engine.server["open"] = engine.core["open"] = 1
    engine.report()
    await pod.until(lambda: len(engine.requests) > sent)
    given = [(body.get("prompt") == "mine", body.get("kv_transfer_params")) for _, body in engine.requests]
    assert (True, None) in given
    assert all(params == (None if is_own else kv_stores.OPT_OUT) for is_own, params in given)


async def test_engine_without_a_connector_gets_no_parameters_to_warn_about(pod):
    await pod.warm()
    assert not any("kv_transfer_params" in body for _, body in pod.engine.requests)


@pytest.mark.parametrize(
    ("connectors", "opts_out"),
    [
        ("OffloadingConnector", True),
        ("MooncakeStoreConnector", True),
        ("NixlConnector LMCacheConnectorV1Dynamic", True),
        ("NixlConnector", False),
        ("MooncakeConnector", False),
        ("SomebodysConnector", False),
        ("NixlConnector+both-ways OffloadingConnector", False),
        ("MoRIIOConnector OffloadingConnector", False),
    ],
)
def test_opt_out_is_sent_only_where_it_helps_and_misleads_no_connector(connectors, opts_out):
    parts = (each.partition("+") for each in connectors.split())
    found = [Connector(name=name, bidirectional=bool(plus)) for name, plus, _ in parts]
    assert bool(kv_stores.opt_out(found)) == opts_out


def test_without_the_plugin_a_store_is_known_by_its_metrics():
    assert kv_stores.opt_out(kv_stores.connectors_in("# TYPE vllm:kv_offload_store_bytes_total counter\n"))
    assert not kv_stores.connectors_in('vllm:cache_config_info{kv_offloading_size="None"} 1\n')
    declared = "# TYPE vllm:kv_offload_config_info gauge\n"
    assert not kv_stores.connectors_in(f"{declared}# EOF\n")
    assert kv_stores.connectors_in(f"{declared}vllm:kv_offload_config_info 1\n# EOF\n")
