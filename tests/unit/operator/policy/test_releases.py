"""Which version counts as good, what a new one is compared with, and how many pods surge."""

import json

import pytest

from glowplug_agent.api.speed import SpeedReport, Timing
from glowplug_operator.api import names
from glowplug_operator.policy import releases
from glowplug_operator.policy.facts import Rollout
from glowplug_operator.policy.rollout import Progress
from tests.unit.operator.fleet import at, pod, report
from tests.unit.operator.policy.test_rollback import GUARDED, flags, fleet, is_back
from tests.unit.operator.world import TICK, World


def gate(replica):
    return json.loads(replica.annotations[names.SIBLINGS_ANNOTATION]).get("gate")


def timed(*seconds, device="H100"):
    timings = [Timing(name="decode", size=32, seconds=each) for each in seconds]
    return report(speed=SpeedReport(device=device, timings=timings))


def recorded(**reports):
    pods = [pod(name, placed=at(0)) for name in reports]
    [release] = releases.track([], Progress(Rollout(len(pods), "new"), pods), reports, (), at(0))
    return {speed.device: [each.seconds for each in speed.timings] for speed in release.speeds}


def test_figures_are_the_median_for_each_gpu_model():
    found = recorded(
        a=timed(1), b=timed(9), c=timed(2), d=timed(5, device="L4"), e=report(), f=timed(1, device="")
    )
    assert found == {"H100": [2], "L4": [5]}


def test_figures_that_a_pod_makes_up_are_bounded():
    found = recorded(
        a=timed(float("nan"), float("inf"), -1, 0),
        **{f"p{number}": timed(1, device=f"{number}\x1b" + "x" * 9999) for number in range(20)},
    )
    assert (len(found), max(map(len, found)) <= 128, "H100" in found) == (8, True, False)


async def test_only_the_starting_pods_of_a_new_version_get_a_gate_and_editing_it_replaces_no_pod():
    world = await fleet()
    world.edit(replicas=3, rollout={"maxSlowdownPercent": 20})
    await world.settle()
    assert ([gate(each) for each in world.alive], world.alive[0].name) == ([None] * 3, "m-1")
    world.edit(args=["--new"])
    await world.run(3 * TICK)
    figures = [{"device": "H100", "timings": [{"name": "decode", "size": 32, "seconds": 1}]}]
    assert gate(world.alive[-1]) == {"speeds": figures, "maxSlowdownPercent": 20, "passed": []}


async def test_with_no_limit_a_slow_version_rolls_out_and_the_comparison_is_shown():
    world = await fleet(maxSlowdownPercent=None)
    world.edit(args=["--slow"])
    await world.run(200)
    assert (flags(world), world.events.count("Released")) == (["--slow"] * 2, 1)
    assert "On H100: decode 100% slower" in world.said["Released"]
    assert "list ReplicaSet" not in world.writes


@pytest.mark.parametrize("agent", ["agent:1", "agent:2"])
async def test_revert_of_a_faster_version_is_not_refused(agent):
    world = await World(replicas=2, args=["--slow"], rollout=GUARDED).settle()
    world.restart_operator(agent)
    for args in (["--fast"], ["--slow"]):
        world.edit(args=args)
        await world.settle()
    assert flags(world) == ["--slow"] * 2


async def test_other_gpu_model_is_not_compared():
    world = await fleet()
    world.device = "L4"
    world.edit(args=["--slow"])
    await world.run(200)
    assert (flags(world), "no speed figures" in world.said["Released"]) == (["--slow"] * 2, True)


@pytest.mark.parametrize(("second", "reason"), [("L4", "Warm"), ("H100", "TooSlow")])
async def test_speed_alone_takes_down_no_pod_of_the_new_version_that_serves(second, reason):
    world = await fleet()
    world.device = "L4"
    world.edit(args=["--slow"])
    await world.until(lambda: "--slow" in flags(world))
    [first], world.device = [each for each in world.serving if "--slow" in each.args], second
    await world.run(300)
    assert (world.reason(), first in world.serving, len(world.serving)) == (reason, True, 2)


async def test_raising_the_limit_lets_a_halted_pod_through_and_rolls_nothing_back():
    world = await fleet(onFailure="Halt")
    world.edit(args=["--slow"])
    await world.until(lambda: world.reason() == "TooSlow")
    world.edit(rollout={"maxSlowdownPercent": 150, "onFailure": "Rollback"})
    await world.run(200)
    assert (flags(world), world.created) == (["--slow"] * 2, 2)


async def test_invalid_spec_lets_no_halted_pod_through():
    world = await fleet(onFailure="Halt")
    world.edit(args=["--slow"])
    await world.until(lambda: world.reason() == "TooSlow")
    world.edit(gpus=-1)
    await world.run(60)
    assert (world.reason(), flags(world)) == ("InvalidSpec", [""] * 2)


async def test_version_is_good_although_some_replicas_never_had_a_node():
    world = World(2, replicas=3, rollout=GUARDED)
    await world.run(100)
    world.edit(args=["--broken"])
    await world.until(lambda: world.reason() == "RolledBack" and len(world.serving) == 2)
    assert (flags(world), len(world.replicas)) == ([""] * 2, 3)


async def test_restart_with_kubectl_is_no_release():
    world = await fleet()
    before = world.status.releases
    world.objects["Deployment"]["spec"]["template"]["metadata"]["annotations"][names.RESTARTED_ANNOTATION] = (
        "1"
    )
    await world.run(200)
    assert (world.created, world.status.releases, gate(world.alive[0])) == (2, before, None)
    assert "EditUndone" not in world.events


async def test_max_surge_warms_several_pods_at_once():
    took = {}
    for surge in (None, 3, "50%"):
        world = await fleet(replicas=6, maxSurge=surge)
        began = world.now
        world.edit(args=["--new"])
        await world.until(lambda: flags(world) == ["--new"] * 6)  # noqa: B023
        took[surge] = world.now - began
        assert world.fewest_ready == 6
    assert took["50%"] == took[3] < took[None] / 2


@pytest.mark.parametrize("limit", ["gpus", "quota"])
async def test_max_surge_with_room_for_fewer_neither_stalls_nor_replaces_first(limit):
    world = await fleet(replicas=3, maxSurge=3)
    setattr(world, limit, 4)
    world.edit(args=["--new"])
    await world.until(lambda: any("--new" in each.args and each.placed for each in world.alive))
    next(each for each in world.alive if "--new" in each.args and each.placed).due += 200
    await world.run(200)
    assert world.status.condition("Stalled").status == "False"
    await world.until(lambda: flags(world) == ["--new"] * 3)
    assert (world.fewest_ready, "ReplacingFirst" in world.events) == (3, False)


async def test_bad_version_with_a_large_surge_is_rolled_back_with_every_old_pod():
    world = await fleet(replicas=3, maxSurge=3)
    old = list(world.serving)
    world.edit(args=["--broken"])
    await world.until(lambda: is_back(world))
    assert (world.replicas, world.created) == (old, 3)
