"""How the agent drains and stops an engine, and when it calls one hung."""

import asyncio
import os

import pytest
from aiohttp import web

from glowplug_agent.lifecycle import agent, drain, hang_detector


async def hook(pod):
    """Does what vLLM's preStop hook does first."""
    file = pod.folder / "stopping"
    file.touch()
    return lambda: not file.exists()


def busy(pod, count=1):
    pod.engine.server["open"] = count
    pod.engine.report()


async def test_hook_is_held_until_the_last_request_has_ended_and_then_vllm_is_told_to_stop(pod):
    await pod.warm()
    busy(pod)
    released = await hook(pod)
    await pod.until(lambda: pod.engine.commands.count("drain") > 20)
    assert (pod.agent.phase, released(), "stop" in pod.engine.commands) == ("Draining", False, False)
    busy(pod, 0)
    await pod.until(lambda: "stop" in pod.engine.commands)
    assert released()


async def test_drain_ends_at_its_deadline(pod, caplog):
    await pod.warm(lifecycle={"drainSeconds": 1})
    busy(pod)
    await pod.until(await hook(pod))
    assert "Raise `lifecycle.drainSeconds`" in caplog.text


async def test_sleeping_engine_and_one_that_is_not_up_are_not_waited_for(pod, monkeypatch):
    monkeypatch.setattr(drain, "PAUSE_SECONDS", 0.1)
    await pod.start_agent()
    await pod.until(await hook(pod))
    await pod.new_engine().start()
    await pod.reaches("Warm")
    busy(pod)
    pod.engine.set_asleep(True)
    await pod.until(await hook(pod))


async def test_short_pause_does_not_end_a_drain(pod):
    await pod.warm()
    busy(pod)
    pod.engine.set_asleep(True, flush=False)
    released = await hook(pod)
    await pod.until(lambda: pod.engine.commands.count("drain") > 20)
    assert not released()


async def test_file_of_a_hook_that_has_ended_stops_nothing(pod):
    await pod.warm()
    await hook(pod)
    os.utime(pod.folder / "stopping", (0, 0))
    await pod.until(lambda: not (pod.folder / "stopping").exists())
    assert (pod.agent.ready, pod.agent.journal.leave) == (True, None)


async def test_engine_that_gives_up_a_worker_and_lives_is_warmed_again(pod, monkeypatch):
    monkeypatch.setattr(agent, "SHRUNK_SECONDS", 0.2)
    pod.new_engine(ranks=2)
    await pod.warm()
    pod.engine.disconnect(pod.engine.workers[1])
    await pod.reaches("Starting")
    assert len((await pod.reaches("Warm")).workers) == 1


class Hang:
    """Holds every request, and counts them."""

    def __init__(self, pod):
        self.over, self.held = asyncio.Event(), 0
        pod.engine.on_request = self

    async def __call__(self, *_):
        self.held += 1
        await self.over.wait()


@pytest.fixture
def never_silent(monkeypatch):
    """The stand-in reports only when it is asked."""
    monkeypatch.setattr(hang_detector, "SILENT_SECONDS", 1e9)


async def test_hung_engine_leaves_the_service_and_is_restarted_although_its_user_gave_up(pod, never_silent):
    await pod.warm(lifecycle={"hangSeconds": 1})
    hang = Hang(pod)
    busy(pod)
    await pod.until(lambda: hang.held)
    busy(pod, 0)
    status = await pod.until(lambda: "stop" in pod.engine.commands)
    assert (status.ready, status.hangs, (pod.folder / "restart").exists()) == (False, 1, True)
    assert "lifecycle.hangSeconds" in status.message


async def test_hang_is_noticed_behind_a_full_queue_and_ends_a_drain(pod, never_silent):
    await pod.warm(lifecycle={"hangSeconds": 1})

    async def full(*_):
        return web.json_response({}, status=503)

    pod.engine.on_request = full
    busy(pod)
    assert (await pod.until(await hook(pod))).hangs == 1


async def test_hang_in_the_warm_up_after_a_wake_is_noticed(pod, never_silent, monkeypatch):
    monkeypatch.setattr(agent, "RETRY_SECONDS", 1)
    await pod.warm(lifecycle={"hangSeconds": 2}, timeout_seconds=3)
    Hang(pod)
    pod.engine.set_asleep(True)
    pod.engine.set_asleep(False)
    await pod.until(lambda: "stop" in pod.engine.commands)


async def test_stuck_api_server_is_a_hang_although_the_engine_steps(pod):
    await pod.warm()
    pod.engine.server["stuck_seconds"] = 301
    pod.engine.workers[0]["steps"] += 1
    pod.engine.report()
    await pod.until(lambda: "stop" in pod.engine.commands)


async def test_silent_process_is_a_hang_only_if_a_request_gets_no_answer(pod, monkeypatch):
    await pod.warm(lifecycle={"hangSeconds": 2})
    monkeypatch.setattr(hang_detector, "SILENT_SECONDS", 0)
    sent = len(pod.engine.requests)

    async def refuse(*_):
        return web.json_response({}, status=400)

    pod.engine.on_request = refuse
    status = await pod.until(lambda: len(pod.engine.requests) > sent + 9)
    assert status.hangs == 0
    Hang(pod)
    await pod.until(lambda: pod.agent.journal.hangs)


async def test_engine_that_goes_on_comes_back_without_a_restart(pod, never_silent):
    boot = (await pod.warm(lifecycle={"hangSeconds": 4})).boot
    hang = Hang(pod)
    busy(pod)
    await pod.reaches("Draining")
    hang.over.set()
    status = await pod.reaches("Warm")
    assert (status.boot, status.hangs) == (boot, 0)


@pytest.mark.parametrize("state", ["idle", "stepping", "asleep", "off"])
async def test_what_is_no_hang(pod, never_silent, state):
    await pod.warm(lifecycle={"hangSeconds": int(state != "off")})
    hang = Hang(pod)
    if state == "asleep":
        pod.engine.set_asleep(True, flush=False)
    busy(pod, int(state != "idle"))
    for _ in range(150):
        pod.engine.workers[0]["steps"] += state == "stepping"
        pod.engine.report()
        await asyncio.sleep(0.01)
    assert (pod.agent.journal.hangs, pod.agent.hold) == (0, "")
    assert state == "stepping" or not hang.held
