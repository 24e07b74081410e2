"""Every wait for a pod has a deadline, which counts from when the pod got into that state."""

import pytest

from glowplug_agent.api.status import Phase
from tests.unit.operator.controller.test_warmth import state
from tests.unit.operator.world import World


def deadline(world):
    return world.objects["Deployment"]["spec"]["progressDeadlineSeconds"]


async def test_image_pull_that_fails_late_gets_its_minute_too():
    world = World()
    await world.run(15)
    world.alive[0].due, world.alive[0].waits = None, "PodInitializing"
    await world.run(200)
    for reason in ("ErrImagePull", "ImagePullBackOff", "ErrImagePull"):
        world.alive[0].waits, world.alive[0].version = reason, world.next_version()
        await world.run(20)
        assert state(world) == "Reconciling Pending"
    await world.run(5)
    assert state(world) == "Stalled ImagePullFailed"
    world.restart_operator()
    assert await world.run(70) == []


@pytest.mark.parametrize(
    ("ready", "says", "waiting"),
    [(True, Phase.STARTING, "Starting"), (False, Phase.WARM, "Warming"), (False, Phase.STARTING, "Starting")],
    ids=["agent never finds vLLM", "probe never passes", "engine never returns"],
)
async def test_start_that_never_ends_stalls_and_an_old_pods_new_start_does_not(ready, says, waiting):
    world = await World().settle()
    [replica] = world.alive
    if not ready:
        replica.set_ready(False)
        replica.says = Phase.ASLEEP
    await world.run(5)
    world.now += 86400
    replica.says = says
    await world.run(5)
    world.now += deadline(world) - 10
    await world.run(5)
    assert state(world) == f"Reconciling {waiting}"
    await world.run(5)
    assert state(world) == "Stalled ProgressDeadlineExceeded"
    assert await world.run(20) == []


async def test_start_keeps_its_deadline_when_the_container_restarts():
    world = World()
    await world.run(15)
    world.alive[0].due = None
    world.now += deadline(world) - 30
    for reason in ("ContainerCreating", None):
        world.alive[0].waits, world.alive[0].version = reason, world.next_version()
        await world.run(20)
    assert state(world) == "Stalled ProgressDeadlineExceeded"


async def test_each_stage_of_a_start_costs_one_status_and_one_event_and_extends_no_deadline():
    world = World()
    await world.run(15)
    [replica] = world.alive
    replica.due = None
    for replica.stage in ("weights", "profile"):
        assert await world.run(60) == ["status", "Starting"]
        assert replica.stage in world.status.condition("Reconciling").message
    world.now += deadline(world) - 120
    replica.stage = "capture"
    await world.run(5)
    assert state(world) == "Stalled ProgressDeadlineExceeded"
    assert "capture" in world.status.condition("Stalled").message
