"""Two real agents, with one stand-in engine whose second rank reports to the worker's agent."""

import asyncio
import json

import aiohttp
import pytest

from glowplug_agent.api import names
from glowplug_agent.api.status import Order
from glowplug_agent.group import leader, nodes, protocol, relay
from glowplug_agent.lifecycle import group, hang_detector
from glowplug_agent.server.status import status_of


class Pair:
    def __init__(self, pod):
        (pod.folder / "worker").mkdir()
        self.leader, self.worker = pod, type(pod)(pod.folder / "worker")
        agents = f"127.0.0.1:{pod.port},127.0.0.1:{self.worker.port}"
        for node, each in enumerate((self.leader, self.worker)):
            each.group = nodes.find(agents, node, names.PORT, {})
        self.engine = pod.new_engine(ranks=2)
        self.engine.settings["ranks"] = 1
        self.remote = self.engine.workers[1]
        self.remote["headless"] = True
        self.engine.sockets[self.remote["id"]] = self.worker.folder / names.SOCKET_FILE
        self.is_frozen, self.engine.on_request = False, self._wait_while_frozen

    async def _wait_while_frozen(self, *_):
        while self.is_frozen:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def warm(self, **options):
        await self.worker.start_agent()
        status = await self.leader.warm(**options)
        await self.worker.until(
            lambda: self.worker.agent.is_in_service and self.worker.agent.record.baselines
        )
        return status

    def restarts(self):
        return "stop" in self.engine.commands


@pytest.fixture
async def pair(pod, monkeypatch):
    for module in (leader, relay):
        monkeypatch.setattr(module, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(group, "ENDED_SECONDS", 0.3)
    monkeypatch.setattr(hang_detector, "LOST_ASK_SECONDS", 0.05)
    made = Pair(pod)
    yield made
    made.is_frozen = False
    await made.engine.stop()
    await made.worker.stop_agent()


async def test_a_rank_on_another_node_gets_its_arena_and_baseline_with_no_warning(pair):
    status = await pair.warm()
    assert status.warnings == []
    assert [(w.rank, w.node, bool(w.arena), bool(w.baseline)) for w in status.workers] == [
        (0, 0, True, True),
        (1, 1, True, True),
    ]
    own = status_of(pair.worker.agent)
    assert (own.phase, own.ready, own.leader) == ("Observing", True, "127.0.0.1")
    assert [worker.baseline for worker in own.workers] == [status.workers[1].baseline]


async def test_each_pod_exports_only_its_own_ranks(pair):
    await pair.warm()
    for pod, own, other in ((pair.leader, 0, 1), (pair.worker, 1, 0)):
        _, page = await pod.get("/metrics")
        assert f'glowplug_allocator_baseline_reserved_bytes{{engine="0",rank="{own}"}}' in page
        assert f'rank="{other}"' not in page
        assert ("glowplug_group_worker 1" in page) is (pod is pair.worker)


async def test_a_remote_data_parallel_engine_is_sent_its_own_requests(pair):
    pair.engine.settings |= {"world_size": 1, "all_engines": 2}
    pair.remote |= {"engine": 1, "rank": 0}
    status = await pair.warm()
    assert [(w.engine, w.node, bool(w.arena)) for w in status.workers] == [(0, 0, True), (1, 1, True)]
    assert {"0", "1"} <= pair.engine.cores_asked


async def test_a_leader_is_not_ready_on_its_workers_reports_alone(pair):
    await pair.worker.start_agent()
    await pair.leader.start_agent()
    await pair.engine.start(only=[pair.remote])
    status = await pair.leader.until(lambda: pair.leader.agent.members.workers)
    assert (status.phase, status.ready) == ("Starting", False)


async def test_ranks_that_outlive_the_last_group_are_forgotten(pair):
    await pair.worker.start_agent()
    await pair.leader.start_agent()
    await pair.engine.start(only=[pair.remote])
    await pair.leader.until(lambda: pair.leader.agent.members.workers)
    await pair.worker.stop_agent()
    assert (await pair.leader.until(lambda: not pair.leader.agent.members.workers)).workers == []


async def test_a_lost_data_parallel_node_is_restarted_after_hang_seconds(pair):
    pair.engine.settings |= {"world_size": 1, "all_engines": 2}
    pair.remote |= {"engine": 1, "rank": 0}
    await pair.warm(lifecycle={"hangSeconds": 1})

    async def step_locally():
        while True:
            pair.engine.workers[0]["steps"] += 1
            pair.engine.report()
            await asyncio.sleep(0.01)

    pair.is_frozen, stepping = True, asyncio.create_task(step_locally())
    await pair.worker.stop_agent()
    assert (await pair.leader.until(pair.restarts)).hangs == 1
    stepping.cancel()


async def test_the_leader_waits_for_a_missing_agent_then_fails_and_goes_on_when_it_joins(pair, monkeypatch):
    status = await pair.leader.warm("Warming")
    assert status.message == "Waiting for the agent on 127.0.0.1 to join the group."
    monkeypatch.setattr(leader, "JOIN_SECONDS", 0)
    status = await pair.leader.reaches("Failed")
    assert "Only 1 of 2 ranks report. Every node of the group needs the agent" in status.message
    assert not status.ready
    assert not pair.engine.requests
    await pair.worker.start_agent()
    assert len((await pair.leader.reaches("Warm")).workers) == 2


async def test_a_warm_up_that_loses_a_node_begins_again(pair):
    async def stop_the_workers_agent(*_):
        pair.engine.on_request = None
        await pair.worker.stop_agent()

    pair.engine.on_request = stop_the_workers_agent
    await pair.worker.start_agent()
    await pair.leader.start_agent()
    await pair.engine.start()
    await pair.leader.until(lambda: pair.engine.requests and "to join the group" in pair.leader.agent.message)
    await pair.worker.start_agent()
    status = await pair.leader.reaches("Warm")
    assert all(worker.arena for worker in status.workers)


async def test_only_the_agent_at_a_nodes_address_may_join(pair):
    await pair.warm()
    _, proof = await pair.worker.get(names.PROOF_PATH)
    url = f"http://127.0.0.1:{pair.leader.port}{names.GROUP_PATH}"
    async with aiohttp.ClientSession() as session:
        for node, token in (("1", "guess"), ("1", proof), ("1", ""), ("0", ""), ("2", ""), ("x", "")):
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await session.ws_connect(f"{url}?node={node}", headers={protocol.TOKEN_HEADER: token})
    assert pair.leader.agent.members.lost_nodes == set()


def test_a_worker_cannot_report_an_api_server():
    server = {"role": "server", "id": "a", "answered": 0, "errors": []}
    with pytest.raises(ValueError, match="does not match any of the expected tags"):
        protocol.News.model_validate_json(json.dumps({"reports": [server]}))


async def test_a_node_with_its_own_api_server_does_not_join(pair):
    await pair.leader.start_agent()
    pair.engine, pair.leader.engine = pair.worker.new_engine(), None
    status = await pair.worker.warm()
    assert (status.leader, pair.worker.agent.relay.standing) == (None, None)


async def test_a_dead_rank_makes_the_leader_unready_and_then_restarts_it(pair):
    await pair.warm()
    pair.engine.disconnect(pair.remote)
    await pair.leader.until(lambda: not pair.leader.agent.ready)
    status = await pair.leader.until(pair.restarts)
    assert "A vLLM process on 127.0.0.1 has stopped" in status.message


async def test_a_dead_agent_on_a_worker_leaves_the_group_serving(pair):
    before = await pair.warm()
    await pair.worker.stop_agent()
    asked = len(pair.engine.requests)
    status = await pair.leader.until(lambda: len(pair.engine.requests) > asked + 5)
    assert (status.ready, pair.restarts()) == (True, False)
    await pair.worker.start_agent()
    status = await pair.leader.until(lambda: not pair.leader.agent.members.lost_nodes)
    assert (status.ready, status.warmed_at, len(status.workers)) == (True, before.warmed_at, 2)


async def test_a_lost_node_takes_the_leader_out_long_before_hang_seconds(pair):
    await pair.warm(lifecycle={"hangSeconds": 86400})
    pair.is_frozen = True
    await pair.worker.stop_agent()
    await pair.leader.reaches("Draining")
    pair.is_frozen = False
    await pair.leader.reaches("Warm")
    assert not pair.restarts()


@pytest.mark.parametrize(("seconds", "has_left"), [(4.9, False), (5.1, True)])
async def test_a_stalled_group_leaves_after_an_eighth_of_hang_seconds(pair, seconds, has_left):
    await pair.warm(lifecycle={"hangSeconds": 0})
    agent, clock = pair.leader.agent, [1000.0]
    detector, boot = hang_detector.HangDetector(agent.members, 40), agent.boots.current()
    probe = hang_detector.Request("/v1/completions", {"max_tokens": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hang_detector, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
        for clock[0] in (1000, 1002.5, 1000 + seconds):
            share = detector.share(boot, probe, suspect=True)
    detector.forget()
    assert (share >= hang_detector.LEAVE_AT, share < 1) == (has_left, True)


async def test_a_stopping_worker_stays_until_its_leader_has_drained(pair):
    await pair.warm()
    pair.engine.server["open"] = 1
    pair.engine.report()
    hook = pair.worker.folder / names.STOPPING_FILE
    hook.touch()
    status = await pair.leader.reaches("Draining")
    assert "127.0.0.1 is stopping" in status.message
    await pair.leader.until(lambda: pair.engine.commands.count("drain") > 30)
    assert hook.exists()
    assert not pair.restarts()
    pair.engine.server["open"] = 0
    await pair.leader.until(lambda: pair.restarts() and not hook.exists())


async def test_a_rewarm_reaches_the_other_node_and_renews_its_baseline(pair):
    status = await pair.warm()
    pair.remote["sample"]["allocator"]["device_frees"] += 8
    (pair.leader.folder / "order").write_text(
        Order(id="1", boot=status.boot, action="Rewarm").model_dump_json()
    )
    await pair.leader.until(lambda: pair.leader.agent.journal.ended == {"Rewarm/Succeeded": 1})
    assert pair.remote["arenas"] == 2
    baselines = lambda: pair.worker.agent.record.baselines  # noqa: E731
    await pair.worker.until(lambda: baselines()[pair.remote["id"]].allocator.device_frees == 8)
