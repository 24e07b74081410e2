"""The operator is killed before and after each write of each repair, and the resource changes under it."""

import itertools

import pytest

from glowplug_operator.api import names
from tests.unit.operator.world import TICK, World

SECONDS = 200
# The spec, the fault or request, the results, what the agents do, and how many pods are created.
REPAIRS = {
    "Rewarm": ({"replicas": 1}, "flush", ["Rewarm Succeeded"], ["Rewarm"], 0),
    "Restart": ({"replicas": 2}, "leak", ["Restart Succeeded"], ["Restart"], 0),
    "Replace": ({"replicas": 1}, "leak", ["Replace Succeeded"], [], 1),
    "request": ({"replicas": 2}, "Replace", ["Replace Succeeded"] * 2, [], 2),
    "fallback": (
        {"replicas": 2, "gpus": 2},
        "Replace/m-1",
        ["Replace Failed", "Restart Succeeded"],
        ["Restart"],
        1,
    ),
}


async def begin(name):
    spec, cause, *_ = REPAIRS[name]
    drift = {"action": "Replace", "forSeconds": 10, "cooldownSeconds": 0}
    world = await World(**spec, drift=drift, rollout={"surgeWaitSeconds": 20}).settle()
    if cause.islower():
        world.alive[0].faults.add(cause)
    else:
        world.annotate(names.REPAIR_ANNOTATION, cause)
    return world


@pytest.mark.parametrize("absence", [0, 7200], ids=["back at once", "away for hours"])
@pytest.mark.parametrize("name", REPAIRS)
async def test_killed_operator_finishes_the_repair_and_repeats_nothing(name, absence):
    spec, _, results, actions, created = REPAIRS[name]
    for point in itertools.count():
        world = await begin(name)
        world.kill_in, end = point, world.now + SECONDS
        await world.until(lambda: world.kill_in is None or world.now >= end)  # noqa: B023
        if world.kill_in is not None:
            break
        if absence:
            await world.run(60, operator=False)
            world.now += absence
        await world.run(SECONDS)
        outcome = world.results, [action for action, _ in world.done], world.created
        assert outcome == (results, actions, created), point
        assert (len(world.replicas), world.marks, world.reason()) == (spec["replicas"], [], "Warm"), point
        assert world.fewest_ready == spec["replicas"] - ("Restart" in actions), point
    assert point >= 16


CHANGES = {
    "rollout": {"args": ["--new"]},
    "scale to zero": {"replicas": 0},
    "scale up": {"replicas": 3},
    "pause": {"paused": True},
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["Rewarm", "Restart", "Replace", "fallback"])
async def test_change_at_any_moment_of_a_repair_leaves_no_pod_and_no_mark_behind(name, change):
    for ticks in itertools.count():
        world = await begin(name)
        await world.until(lambda: world.status.repairs)  # noqa: B023
        await world.run(ticks * TICK)
        if not world.status.running_repair:
            break
        world.edit(**CHANGES[change])
        if change == "pause":
            assert not {"Deployment", "patch Deployment"} & set(await world.run(100))
            world.edit(paused=False)
        await world.run(SECONDS + 100)
        wanted = min(world.gpus, world.objects[names.KIND]["spec"]["replicas"])
        assert (len(world.serving), world.status.running_repair, world.marks) == (wanted, None, []), ticks
        assert len(world.replicas) == world.status.updated_replicas == CHANGES[change].get("replicas", wanted)
        assert len(world.done) <= 1
    assert ticks >= 4


async def test_intent_that_a_guard_now_forbids_is_cancelled():
    world = await begin("Restart")
    await world.run(10)
    world.kill_in = 1
    await world.run(5)
    assert (world.results, world.marks) == (["Restart Running"], [])
    world.alive[1].set_ready(False)
    await world.run(100)
    assert (world.results, world.done) == (["Restart Cancelled"], [])


async def test_first_scrape_that_is_lost_after_a_long_absence_ends_no_repair():
    world = await begin("Restart")
    await world.run(10)
    world.kill_in = 1
    await world.run(5)
    world.now += 7200
    world.alive[1].faults.add("silent")
    await world.run(10)
    world.alive[1].faults.clear()
    await world.run(100)
    assert world.results == ["Restart Succeeded"]
