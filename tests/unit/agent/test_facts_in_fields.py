"""Decisions rest on fields, not on wording, and what cec6b2f wrote without them is still understood.

The files in `released/` are that agent's own output, beside a stand-in engine that was short of GPU memory.
"""

import asyncio
import json
from pathlib import Path

import pytest

from glowplug_agent.api.status import Status
from glowplug_agent.lifecycle import supervisor
from glowplug_agent.lifecycle.state import Journal, Record
from glowplug_agent.warmup import messages, plan
from tests.rigs.pretend_reports import LIMITS, MIB

RELEASED = Path(__file__).with_name("released")


def short_steps(report):
    return [step.name for step in report.steps if step.short_of_memory]


@pytest.mark.parametrize(("file", "stopping"), [("stopping", True), ("restart", False)])
def test_released_journal_tells_a_stop_from_a_restart(file, stopping):
    assert Journal.load(RELEASED / f"journal-{file}.json").leave.stopping is stopping


def test_released_status_and_record_tell_what_was_short_of_memory():
    status = Status.model_validate_json((RELEASED / "status.json").read_text())
    assert status.workers[0].arena.short_of_memory
    assert short_steps(status.warmup) == ["full-batch"]
    assert short_steps(Record.load(RELEASED / "state.json").report) == ["full-batch"]


async def test_lack_of_memory_is_reported_in_any_wording(pod, monkeypatch):
    for module in (messages, plan):
        monkeypatch.setattr(module, "MEMORY_REMEDY", "Reworded.")
    pod.new_engine().workers[0]["room_bytes"] = 50 * MIB
    pod.engine.arena["size_bytes"] = 60 * MIB
    await pod.warm()
    status = Status.model_validate_json((await pod.get("/status"))[1])
    assert [warning.endswith("Reworded.") for warning in status.warnings] == [True, True]
    assert (status.workers[0].arena.short_of_memory, short_steps(status.warmup)) == (True, ["full-batch"])


@pytest.mark.parametrize("cause", [{"pinned": True}, {"setting": "max_split_size_mb"}])
async def test_other_shortfalls_are_not_a_lack_of_memory(pod, cause):
    pod.new_engine(limits=LIMITS | {"max_queued_tokens": 8}).arena |= {"size_bytes": 0} | cause
    status = await pod.warm()
    assert "--max-num-queued-tokens" in " ".join(status.warnings)
    assert (status.workers[0].arena.short_of_memory, short_steps(status.warmup)) == (False, [])


@pytest.mark.parametrize(("cause", "expected"), [("stopping", 5), ("order", 10)])
async def test_drain_settles_for_as_long_as_its_cause_needs_in_any_wording(pod, monkeypatch, cause, expected):
    settles = []

    async def drain(*_, settle, deadline):
        settles.append(settle)
        await asyncio.Event().wait()

    changes = {"STOPPING": "Reworded.", "RESTARTING": "Reworded.", "drain": drain}
    for name, value in (changes | {"SETTLE_SECONDS": 5, "RESTART_SETTLE_SECONDS": 10}).items():
        monkeypatch.setattr(supervisor, name, value)
    boot = (await pod.warm()).boot
    (pod.folder / cause).write_text(json.dumps({"id": "1", "boot": boot, "action": "Restart"}))
    await pod.until(lambda: settles)
    await pod.stop_agent()
    await pod.start_agent()
    await pod.until(lambda: len(settles) == 2)
    assert settles == [expected, expected]
