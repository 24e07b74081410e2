"""Pods that are measured and not warmed, and the history of their memory."""

import json

from glowplug_agent.memory.trends import SLOTS, History


async def test_observed_engine_gets_no_request_and_no_command_and_takes_no_order(pod):
    await pod.start_agent(observe_only=True)
    await pod.new_engine().start()
    await pod.until(lambda: pod.agent.record.baselines)
    (pod.folder / "order").write_text(
        json.dumps({"id": "1", "boot": pod.agent.facts.boot, "action": "Restart"})
    )
    status = await pod.until(lambda: pod.agent.journal.receipt)
    assert (status.phase, status.ready, status.order.state) == ("Observing", True, "Failed")
    assert (pod.engine.requests, pod.engine.commands) == ([], [])
    assert status.workers[0].baseline == status.workers[0].sample
    assert "glowplug_warm 0.0" in (await pod.get("/metrics"))[1]


async def test_pod_with_no_api_server_is_ready_and_takes_its_baseline_at_its_first_step(pod):
    await pod.start_agent()
    [worker] = pod.new_engine().workers
    worker["headless"] = True
    await pod.engine.start(only=[worker])
    status = await pod.reaches("Observing")
    assert (status.ready, status.workers[0].baseline) == (True, None)
    worker["steps"] = 1
    pod.engine.report()
    await pod.until(lambda: pod.agent.record.baselines)


async def test_history_is_sent_only_when_it_is_asked_for(pod):
    await pod.warm()
    await pod.agent.members.refresh()
    plain, full = [json.loads((await pod.get(path))[1]) for path in ("/status", "/status?history=1")]
    assert plain["workers"][0]["history"] == []
    assert full["workers"][0]["history"][0]["reservedBytes"] == 1000 << 20


def test_history_keeps_the_peak_of_each_slot_for_half_an_hour():
    history = History()
    for second in range(3600):
        history.add(second if second % 10 == 3 else 0, second)
    points = history.points(3600)
    assert len(points) == SLOTS
    assert [(point.age_seconds, point.reserved_bytes) for point in points[-2:]] == [(20, 3583), (10, 3593)]
