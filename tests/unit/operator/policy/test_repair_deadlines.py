"""No wait of a repair lasts for ever, and a repair that has ended or cannot help holds up no other."""

import pytest

from glowplug_operator.api import names
from glowplug_operator.kube.cluster import ClusterError
from tests.unit.operator.world import World

HOUR = 3600


async def fleet(action, replicas=2, **drift):
    drift = {"action": action, "forSeconds": 10, "cooldownSeconds": 60} | drift
    return await World(replicas=replicas, drift=drift).settle()


async def later(world, seconds):
    world.now += seconds
    await world.run(100)


async def restart_that_never_returns():
    world = await fleet("Restart", replicas=3)
    world.alive[0].faults.add("leak")
    await world.until(lambda: world.done)
    world.alive[0].due = None
    world.alive[1].faults.add("flush")
    await world.run(60)
    assert world.results == ["Restart Running"]
    return world


@pytest.mark.parametrize("operator_restarts", [False, True])
async def test_restart_whose_engine_never_returns_fails_and_holds_up_no_other_repair(operator_restarts):
    world = await restart_that_never_returns()
    if operator_restarts:
        world.restart_operator()
    await later(world, 2 * HOUR)
    assert world.alive[0].receipt.state == "Running"
    assert (world.results, world.marks) == (["Restart Failed", "Rewarm Succeeded"], [])
    assert "kubectl delete pod m-1" in world.status.repairs[0].message


async def test_running_order_whose_record_is_lost_holds_others_only_until_its_deadline():
    world = await restart_that_never_returns()
    world.objects[names.KIND]["status"]["repairs"] = []
    await world.run(60)
    assert (world.results, world.reason("Repairing")) == ([], "AgentBusy")
    await later(world, 2 * HOUR)
    assert world.results == ["Rewarm Succeeded"]


async def test_rewarm_that_never_ends_is_followed_by_a_restart():
    world = await fleet("Restart")
    world.alive[0].faults.add("flush")
    await world.until(lambda: world.done)
    world.alive[0].due = None
    await world.run(10)
    await later(world, HOUR)
    await world.run(60)
    assert world.results == ["Rewarm Failed", "Restart Succeeded"]


async def test_order_that_cannot_be_put_on_the_pod_fails():
    async def patch(*_):
        raise ClusterError(409, "the object has been modified")

    world = await fleet("Report")
    world.patch = patch
    world.annotate(names.REPAIR_ANNOTATION, "Rewarm/m-1")
    await world.run(60)
    assert world.results == ["Rewarm Running"]
    await later(world, HOUR)
    assert world.results == ["Rewarm Failed"]


async def test_replace_gives_its_spare_gpu_back_if_the_spec_stays_invalid():
    world = await fleet("Report")
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.run(15)
    world.edit(args=["--port=9480"])
    await world.run(60)
    assert (world.results, len(world.replicas)) == (["Replace Running"], 3)
    await later(world, 2 * HOUR)
    assert (world.results, len(world.replicas), world.marks) == (["Replace Cancelled"], 2, [])


@pytest.mark.parametrize("step", ["Surging", "Retiring"])
async def test_replace_fails_if_the_deployment_does_not_follow(step):
    world = await fleet("Report")
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.until(lambda: world.status.repairs and world.status.repairs[0].step == step)
    world._roll = lambda deployment: None
    await world.run(60)
    assert world.results == ["Replace Running"]
    await later(world, 2 * HOUR)
    assert (world.results, world.marks) == (["Replace Failed"], [])


@pytest.mark.parametrize(("fault", "result"), [("flush", "Rewarm Succeeded"), ("leak", "Restart Succeeded")])
async def test_overdue_rollout_no_longer_holds_up_repairs_of_the_old_pods(fault, result):
    world = await fleet("Replace")
    world.edit(args=["--broken"])
    await world.run(30)
    world.alive[0].faults.add(fault)
    await world.run(60)
    assert (world.results, world.reason("Repairing")) == ([], "RolloutInProgress")
    world.is_overdue = True
    await world.run(100)
    assert (world.results, [each.name for each in world.serving]) == ([result], ["m-1", "m-2"])


async def test_verdict_that_can_never_be_confirmed_holds_up_no_restart():
    world = await fleet("Restart", replicas=3, forSeconds=30)
    world.edit(disruptionBudget={"maxUnavailable": 2})
    for replica in world.alive[:2]:
        replica.faults.add("leak")
    await world.run(10)
    world.alive[1].faults.add("blind")
    await world.run(60)
    assert world.reason("Repairing") == "OthersSuspected"
    await world.run(200)
    assert world.results == ["Restart Succeeded"]


async def test_requested_rewarm_of_a_leaking_pod_says_that_it_cannot_help_and_goes_on_to_the_others():
    world = await fleet("Report")
    world.alive[0].faults.add("leak")
    await world.run(30)
    world.annotate(names.REPAIR_ANNOTATION, "Rewarm")
    await world.run(60)
    assert world.results == ["Rewarm Failed", "Rewarm Succeeded"]
    assert "A Rewarm cannot help with Leaking" in world.status.repairs[0].message
    assert "`glowplug repair m -n ns --pod m-1`" in world.status.repairs[0].message


async def test_requested_rewarms_delay_no_restart_of_a_leaking_pod():
    world = await fleet("Restart", forSeconds=60, cooldownSeconds=1800, maxAttempts=1)
    world.alive[0].faults.add("leak")
    world.annotate(names.REPAIR_ANNOTATION, "Rewarm")
    await world.run(200)
    assert world.results == ["Rewarm Failed", "Rewarm Succeeded", "Restart Succeeded"]


async def test_request_that_is_held_for_two_hours_is_dropped_and_does_not_run_later():
    world = await fleet("Report", replicas=1)
    world.annotate(names.REPAIR_ANNOTATION, "Restart")
    await world.run(10)
    await later(world, HOUR)
    assert world.reason("Repairing") == "LastReadyPod"
    await later(world, HOUR)
    assert "held for 7200 s by LastReadyPod" in world.status.condition("Repairing").message
    world.edit(replicas=2)
    await world.run(100)
    assert world.results == []
    world.annotate(names.REPAIR_ANNOTATION, "Restart/m-1@again")
    await world.run(100)
    assert world.results == ["Restart Succeeded"]
