"""Warm belongs to one boot of the engine."""

import asyncio

import pytest

from glowplug_agent.api import names
from glowplug_agent.lifecycle.agent import Facts, phase_of
from glowplug_agent.lifecycle.state import Record

WARMED = Record(boot="a", members=3)
FAILED = Record(boot="a", members=3, failure="It broke.")


@pytest.mark.parametrize(
    ("facts", "record", "phase"),
    [
        (Facts(None), Record(), "Starting"),
        (Facts("a", 3), Record(), "Warming"),
        (Facts("a", 3), WARMED, "Warm"),
        (Facts("b", 3), WARMED, "Warming"),
        (Facts(None), WARMED, "Starting"),
        (Facts("a", 2), WARMED, "Starting"),
        (Facts("a", 3, flushes=1), WARMED, "Warming"),
        (Facts("a", 3, flushes=1, asleep=True), WARMED, "Asleep"),
        (Facts("a", 3, draining=True), WARMED, "Draining"),
        (Facts("a", 3), FAILED, "Failed"),
        (Facts(None), FAILED, "Failed"),
        (Facts("b", 3), FAILED, "Warming"),
    ],
)
def test_phase(facts, record, phase):
    assert phase_of(facts, record) == phase


async def test_pod_is_not_ready_until_the_last_request_is_answered(pod):
    await pod.start_agent()
    assert (await pod.get("/readyz"))[0] == 503
    seen = []

    async def look(*_):
        seen.append((await pod.get("/readyz"))[0])

    pod.new_engine().on_request = look
    await pod.engine.start()
    await pod.reaches("Warm")
    assert set(seen) == {503}
    assert (await pod.get("/readyz"))[0] == 200


async def test_restarted_engine_is_warmed_again(pod):
    first = await pod.warm()
    await pod.engine.stop()
    assert not (await pod.reaches("Starting")).ready
    await pod.new_engine().start()
    second = await pod.reaches("Warm")
    assert second.boot != first.boot
    assert [step.requests for step in second.warmup.steps] == [step.requests for step in first.warmup.steps]
    assert len(pod.engine.requests) == sum(step.requests for step in second.warmup.steps)


async def test_restarted_agent_sends_nothing_and_keeps_the_baseline(pod):
    pod.new_engine(ranks=2)
    before = await pod.warm()
    await pod.stop_agent()
    pod.engine.requests.clear()
    pod.engine.workers[1]["sample"]["allocator"]["reserved_bytes"] *= 2
    await pod.start_agent()
    after = await pod.reaches("Warm")
    assert pod.engine.requests == []
    assert after.warmup == before.warmup
    assert after.workers[1].baseline == before.workers[1].baseline != after.workers[1].sample


async def test_damaged_record_only_costs_a_warm_up(pod):
    (pod.folder / names.STATE_FILE).write_text('{"boot": ')
    assert (await pod.warm()).ready


async def test_sleeping_engine_is_unready_and_gets_no_request_until_it_wakes(pod, monkeypatch):
    monkeypatch.setattr("glowplug_agent.warmup.explore.SHORT_SEED", 0)
    first = await pod.warm()
    pod.engine.requests.clear()
    pod.engine.set_asleep(True)
    asleep = await pod.reaches("Asleep")
    assert (asleep.ready, asleep.workers[0].baseline, pod.engine.requests) == (False, None, [])
    pod.engine.set_asleep(False)
    awake = await pod.reaches("Warm")
    assert pod.engine.workers[0]["arenas"] == 2
    assert [step.name for step in awake.warmup.steps] == [step.name for step in first.warmup.steps]
    assert "An earlier warm-up explored" in awake.warmup.steps[-2].detail
    assert len(pod.engine.requests) < sum(step.requests for step in first.warmup.steps) / 4


async def test_sleep_and_wake_while_the_agent_is_away_are_not_missed(pod):
    await pod.warm()
    await pod.stop_agent()
    pod.engine.set_asleep(True)
    pod.engine.set_asleep(False)
    await pod.start_agent()
    await pod.reaches("Warm")
    assert pod.engine.workers[0]["arenas"] == 2


async def test_pause_that_flushes_nothing_needs_no_new_warm_up(pod):
    await pod.warm()
    pod.engine.requests.clear()
    pod.engine.set_asleep(True, flush=False)
    await pod.reaches("Asleep")
    pod.engine.set_asleep(False, flush=False)
    await pod.reaches("Warm")
    assert pod.engine.requests == []


async def test_sleep_in_the_middle_of_a_warm_up_is_no_failure(pod):
    async def fall_asleep(*_):
        pod.engine.on_request = None
        pod.engine.set_asleep(True)
        await asyncio.Event().wait()

    pod.new_engine().on_request = fall_asleep
    await pod.warm("Asleep")
    pod.engine.set_asleep(False)
    assert (await pod.reaches("Warm")).warnings == []


async def test_engine_with_no_plugin_is_warmed_by_requests_and_says_so(pod):
    await pod.start_agent(key="k1")
    await pod.new_engine(api_key="k1").start(plugin=False)
    status = await pod.reaches("Warm")
    assert not status.engine.plugin
    assert "by requests alone" in status.warnings[0]
    assert {step.name: step.outcome for step in status.warmup.steps}["full-batch"] == "Passed"

    await pod.stop_agent()
    pod.engine.requests.clear()
    await pod.start_agent(key="k1")
    await pod.reaches("Warm")
    assert pod.engine.requests == []

    await pod.engine.stop()
    await pod.reaches("Starting")
    await pod.new_engine(api_key="k1").start(plugin=False)
    assert (await pod.reaches("Warm")).boot != status.boot


async def test_report_that_the_plugin_could_not_make_leaves_the_pod_ready(pod):
    await pod.warm()
    worker = pod.engine.workers[0]
    del worker["sample"]
    worker["errors"] = ["worker report: KeyError"]
    pod.engine.report()
    status = await pod.until(lambda: pod.agent.members.errors)
    assert (status.ready, status.plugin_errors) == (True, ["worker report: KeyError"])
