"""A version that is slower than the serving one never becomes Ready, and no other pod is held back."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from glowplug_agent.api import names
from glowplug_agent.api.config import Step
from glowplug_agent.lifecycle import agent
from glowplug_agent.lifecycle.state import Journal, Record
from glowplug_agent.warmup import run, sender, speed
from tests.rigs.pretend_reports import DEVICE

SIZES = {"prefill": 510, "decode": 16, "batch": 8}
SERVING = {"device": DEVICE, "timings": [{"name": n, "size": s, "seconds": 1} for n, s in SIZES.items()]}
QUICK = [*{*Step} - {Step.COMPLETIONS, Step.LONG_PROMPT, Step.FULL_BATCH, Step.SPEED}]
BOTH = pytest.mark.parametrize("on_failure", ["Block", "Serve"])


class Release:
    """A pod whose engine takes `seconds` for a request, by the clock that times the probe."""

    def __init__(self, pod):
        self.pod, self.now, self.seconds, self.fault = pod, 0, 1, None
        # The times of the probe's next requests, ahead of `seconds`.
        self.noise = []
        pod.siblings_file = pod.folder / "siblings.json"

    def gate(self, limit=30, **fields):
        gate = {"speeds": [SERVING], "maxSlowdownPercent": limit} | fields
        self.pod.siblings_file.write_text(json.dumps({"share": False, "gate": gate}))

    def new_engine(self):
        self.pod.new_engine().on_request = self._answer
        return self.pod.engine

    async def _answer(self, _, body):
        step = self.pod.agent.warmup.progress.step.name if self.pod.agent.warmup else ""
        self.now += self.noise.pop(0) if self.noise and step == "speed" else self.seconds
        return await self.fault(step, body) if self.fault else None

    async def start(self, expected, **warmup):
        self.new_engine()
        return await self.pod.warm(expected, **{"skip": QUICK} | warmup)

    async def next_verdict(self):
        pod, last = self.pod, self.pod.agent.record.ended_at
        return await pod.until(lambda: pod.agent.record.ended_at not in (None, last))


@pytest.fixture
def release(pod, monkeypatch):
    release = Release(pod)
    clock = SimpleNamespace(monotonic=sender.time.monotonic, perf_counter=lambda: release.now)
    monkeypatch.setattr(sender, "time", clock)
    monkeypatch.setattr(speed, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(run, "DYING_SECONDS", 0.1)
    monkeypatch.setattr(agent, "HINDSIGHT_SECONDS", 0.01)
    return release


def last_step(status):
    return status.warmup.steps[-1]


def in_step(name, answer):
    async def fault(step, _):
        return await answer() if step == name else None

    return fault


async def error():
    return web.json_response({"error": {"message": "Broken"}}, status=500)


async def hang():
    await asyncio.Event().wait()


async def test_pod_with_no_gate_reports_its_fastest_runs(pod, release):
    release.noise = [9, 9, 9, 2, 3, 4, *[9] * 9]
    status = await release.start("Warm")
    assert (status.speed.device, status.speed.comparison) == (DEVICE, "")
    assert [(t.name, t.seconds) for t in status.speed.timings][1:] == [("decode", 3), ("batch", 4)]
    assert (last_step(status).outcome, "not gated" in last_step(status).detail) == ("Passed", True)
    assert 'glowplug_speed_probe_duration_seconds{part="prefill"} 2.0' in (await pod.get("/metrics"))[1]
    salts = [body["cache_salt"] for _, body in pod.engine.requests]
    assert len(set(salts)) == len(salts)


async def test_verify_sends_the_probes_requests_first_so_that_the_probe_allocates_nothing(pod, release):
    async def allocate_once(_, body):
        if body.get("max_tokens") == SIZES["decode"] and len(body["prompt"]) == 2:
            pod.engine.workers[0]["sample"]["allocator"]["device_allocs"] = 1

    release.fault = allocate_once
    status = await release.start("Warm", skip=[*{*QUICK} - {Step.VERIFY}])
    assert "allocation" not in last_step(status).detail
    await pod.engine.stop()
    await pod.stop_agent()
    status = await release.start("Warm")
    assert "It made 1 device allocation" in last_step(status).detail


async def test_without_a_limit_the_comparison_is_only_shown(release):
    release.gate(None)
    release.seconds = 15
    status = await release.start("Warm")
    assert status.speed.slowdowns == dict.fromkeys(SIZES, 1400)
    assert "decode 1400% slower" in status.speed.comparison


async def test_passing_noise_does_not_condemn_a_version(release):
    release.gate()
    release.noise = [3] * 30
    status = await release.start("Warm")
    assert (status.speed.slowdowns, release.noise) == (dict.fromkeys(SIZES, 0), [])
    assert "measured again" in last_step(status).detail


@BOTH
async def test_slow_version_is_never_ready_across_retries_and_restarts(pod, release, on_failure):
    release.gate()
    release.seconds = 2
    status = await release.start("Failed", on_failure=on_failure)
    assert (status.ready, status.speed.too_slow, last_step(status).outcome) == (False, True, "Failed")
    assert "decode took 2.00 s against 1.00 s" in status.message
    await pod.stop_agent()
    await pod.start_agent(skip=QUICK, on_failure=on_failure)
    await pod.until(lambda: len(pod.agent.members) == 3)
    await asyncio.sleep(0.1)
    again = await pod.reaches("Failed")
    assert (again.ready, again.speed, again.warmed_at) == (False, status.speed, status.warmed_at)
    pod.agent._retry_pause = 0.05
    assert (await release.next_verdict()).speed.too_slow
    assert not pod.agent.journal.was_ready


@pytest.mark.parametrize("edit", [{"limit": 150}, {"limit": None}, {"passed": [DEVICE]}, None])
async def test_slow_pod_tries_again_at_once_when_its_gate_changes(pod, release, edit):
    release.gate()
    release.seconds = 2
    await release.start("Failed", on_failure="Serve")
    pod.agent._retry_pause = 3600
    release.gate(**edit) if edit else pod.siblings_file.write_text("{}")
    status = await release.next_verdict()
    assert (status.phase, status.ready, status.speed.too_slow) == ("Warm", True, False)


async def test_pod_that_has_been_ready_is_never_gated_again(pod, release):
    release.gate()
    first = await release.start("Warm")
    release.seconds = 5
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.set_asleep(False)
    awake = await release.next_verdict()
    assert (awake.ready, awake.speed, last_step(awake)) == (True, first.speed, last_step(first))
    await pod.engine.stop()
    await pod.stop_agent()
    status = await release.start("Warm")
    assert (status.speed.slowdowns["decode"], status.speed.too_slow) == (400, False)


@pytest.mark.parametrize("answer", [error, hang])
async def test_trouble_in_the_probe_is_only_a_warning_without_a_gate(release, monkeypatch, answer):
    monkeypatch.setattr(speed, "PATIENCE_SECONDS", 0.2)
    release.fault = in_step("speed", answer)
    status = await release.start("Warm")
    assert (status.speed.timings, "could not time prefill" in status.warnings[0]) == ([], True)


@BOTH
async def test_error_in_the_probe_keeps_a_gated_pod_unready(release, on_failure):
    release.gate()
    release.fault = in_step("speed", error)
    status = await release.start("Failed", on_failure=on_failure)
    assert (status.ready, status.speed.too_slow) == (False, False)
    assert "Broken" in status.message
    assert "could not be compared" in status.message


async def test_time_out_in_the_probe_keeps_a_gated_pod_unready(release, monkeypatch):
    monkeypatch.setattr(speed, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(sender.Sender, "seconds_left", lambda _: 0)
    release.gate()
    release.fault = in_step("speed", hang)
    status = await release.start("Failed", on_failure="Serve")
    assert (status.ready, "ran out of time" in status.message) == (False, True)


@pytest.mark.parametrize(("seconds", "ready"), [(1, True), (2, False)])
async def test_pod_that_would_serve_after_another_failure_is_still_gated(release, seconds, ready):
    release.gate()
    release.seconds, release.fault = seconds, in_step("long-prompt", error)
    status = await release.start("Failed", on_failure="Serve")
    assert (status.ready, status.speed.too_slow) == (ready, not ready)


async def test_warm_up_that_breaks_off_before_the_probe_keeps_a_gated_pod_unready(pod, release):
    release.gate()
    release.new_engine().closed = {"/v1/models": 500}
    status = await pod.warm("Failed", on_failure="Serve")
    assert (status.ready, "could not be compared" in status.message) == (False, True)


async def test_ungated_pod_goes_without_a_probe_that_killed_vllm(pod, release):
    async def die():
        pod.engine.workers[0]["crash"] = "RuntimeError: boom"
        pod.engine.report()
        await hang()

    release.fault = in_step("speed", die)
    await release.start("Failed")
    await pod.engine.stop()
    await release.new_engine().start()
    status = await pod.reaches("Warm")
    assert "vLLM stopped in it" in status.warnings[0]


async def test_probe_that_killed_vllm_inside_verify_is_next_sent_in_its_own_step(pod, release):
    async def kill(_, body):
        if body.get("max_tokens") == 16 and len(body["prompt"]) == 2:
            pod.engine.workers[0]["crash"] = "RuntimeError: boom"
            pod.engine.report()
            await hang()

    release.fault = kill
    messages = [(await release.start("Failed", skip=[*{*QUICK} - {Step.VERIFY}])).message]
    for _ in range(2):
        await pod.engine.stop()
        await release.new_engine().start()
        status = await release.next_verdict()
        messages.append(status.message)
    assert ("`verify`" in messages[0], "`speed`" in messages[1], status.phase) == (True, True, "Warm")


async def test_skipped_probe_lets_a_gated_pod_through_and_says_so(release):
    release.gate()
    release.seconds = 2
    status = await release.start("Warm", skip=[*QUICK, "speed"])
    assert status.speed.comparison.startswith("Not compared")
    assert "warmup.skip" in status.speed.comparison


async def test_engine_without_the_plugin_is_timed_and_not_compared(pod, release):
    release.gate()
    await pod.start_agent(skip=QUICK)
    await release.new_engine().start(plugin=False)
    status = await pod.reaches("Warm")
    assert (status.speed.device, len(status.speed.timings)) == ("", 3)
    assert status.speed.comparison.startswith("Not compared")


def test_state_of_an_agent_without_the_probe_still_loads(tmp_path):
    (tmp_path / names.STATE_FILE).write_text('{"boot": "b", "members": 3, "failure": ""}')
    (tmp_path / names.JOURNAL_FILE).write_text('{"hangs": 2}')
    record, journal = Record.load(tmp_path / names.STATE_FILE), Journal.load(tmp_path / names.JOURNAL_FILE)
    assert (record.boot, record.speed, record.held_by, journal.hangs) == ("b", None, None, 2)
