"""Rewarm and Restart, as the operator asks for them."""

import json

import pytest

from glowplug_agent.server.status import status_of

MIB = 1 << 20


def order(pod, action, number="1", boot=None):
    text = json.dumps({"id": number, "boot": boot or pod.agent.facts.boot, "action": action})
    (pod.folder / "order").write_text(text)


async def receipt(pod, number="1"):
    def ended():
        found = pod.agent.journal.receipt
        return found and found.id == number and found.state != "Running"

    return (await pod.until(ended)).order


def counters(pod):
    return pod.engine.workers[0]["sample"]["allocator"]


async def test_rewarm_takes_a_new_baseline_keeps_the_first_and_never_leaves_the_service(pod):
    before = await pod.warm()
    counters(pod)["device_frees"] = 7
    readiness = []

    async def look(*_):
        readiness.append(pod.agent.ready)

    pod.engine.on_request = look
    order(pod, "Rewarm")
    assert (await receipt(pod)).message == "Allocated an arena of 110 MiB for a peak of 100 MiB."
    after = status_of(pod.agent)
    assert readiness == [True]
    assert after.workers[0].baseline.allocator.device_frees == 7
    assert after.workers[0].first_baseline == before.workers[0].baseline
    assert (after.boot, after.warmed_at) == (before.boot, before.warmed_at)


async def test_order_is_carried_out_once_although_the_agent_restarts(pod):
    await pod.warm()
    order(pod, "Rewarm")
    await receipt(pod)
    arenas = pod.engine.workers[0]["arenas"]
    await pod.stop_agent()
    await pod.start_agent()
    assert (await pod.reaches("Warm")).order.state == "Succeeded"
    order(pod, "Rewarm", "2")
    await receipt(pod, "2")
    assert pod.engine.workers[0]["arenas"] == arenas + 1
    assert status_of(pod.agent).orders_ended == {"Rewarm/Succeeded": 2}


async def test_pinned_arena_is_tried_again_and_then_fails_with_the_old_baseline(pod):
    before = await pod.warm()
    pod.engine.arena = pod.engine.arena | {"pinned": True, "size_bytes": 10 * MIB}
    counters(pod)["device_frees"] = 7
    order(pod, "Rewarm")
    ended = await receipt(pod)
    assert (ended.state, "A live tensor splits the arena" in ended.message) == ("Failed", True)
    assert pod.engine.workers[0]["arenas"] > 3
    assert status_of(pod.agent).workers[0].baseline == before.workers[0].baseline


async def test_rewarm_sends_nothing_to_a_sleeping_engine(pod):
    await pod.warm()
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    sent = len(pod.engine.requests)
    order(pod, "Rewarm")
    assert "asleep" in (await receipt(pod)).message
    assert len(pod.engine.requests) == sent


@pytest.mark.parametrize("action", ["Rewarm", "Restart"])
async def test_order_for_another_boot_does_nothing(pod, action):
    await pod.warm()
    pod.engine.commands.clear()
    order(pod, action, boot="earlier")
    assert (await receipt(pod)).state == "Failed"
    assert (pod.agent.ready, pod.engine.commands) == (True, [])


@pytest.mark.parametrize("text", ["", "{", '{"id": "1", "boot": "b", "action": "Explode"}', "x" * 100_000])
async def test_what_is_no_order_is_ignored(pod, text):
    (pod.folder / "order").write_text(text)
    status = await pod.warm()
    assert (status.order, status.ready) == (None, True)


async def test_restart_drains_across_an_agents_restart_and_succeeds_when_the_next_boot_is_ready(pod):
    await pod.warm()
    old, flag = pod.engine, pod.folder / "restart"
    old.server["open"] = 1
    old.report()
    order(pod, "Restart")
    await pod.until(lambda: old.commands.count("drain") > 20)
    assert (await pod.get("/readyz"))[0] == 503

    await pod.stop_agent()
    old.commands.clear()
    await pod.start_agent()
    await pod.until(lambda: old.commands.count("drain") > 20)
    assert (pod.agent.phase, flag.exists(), "stop" in old.commands) == ("Draining", False, False)

    old.server["open"] = 0
    await pod.until(lambda: "stop" in old.commands)
    assert flag.exists()
    await old.stop()
    await pod.new_engine().start()
    assert (await receipt(pod)).state == "Succeeded"
    await pod.until(lambda: not flag.exists())
    assert (pod.agent.ready, "stop" in pod.engine.commands) == (True, False)
