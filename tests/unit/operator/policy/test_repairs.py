"""Which repair a drifting pod gets, and when it gets none."""

import pytest

from glowplug_operator.api import names
from glowplug_operator.telemetry import metrics
from tests.unit.operator.fleet import at
from tests.unit.operator.world import World


async def fleet(action, replicas=2, gpus=99, **drift):
    drift = {"action": action, "forSeconds": 10, "cooldownSeconds": 60} | drift
    return await World(gpus, replicas=replicas, drift=drift, rollout={"surgeWaitSeconds": 40}).settle()


def figure(name, **labels):
    labels |= {"namespace": "ns", "deployment": "m"}
    return metrics.REGISTRY.get_sample_value(f"glowplug_operator_{name}", labels) or 0


CASES = {
    "report only": ("Report", 2, {"flush"}, [], "NotAllowed"),
    "flush": ("Replace", 2, {"flush"}, ["Rewarm Succeeded"], "Idle"),
    "flush of the only pod": ("Rewarm", 1, {"flush"}, ["Rewarm Succeeded"], "Idle"),
    "leak, which no Rewarm helps": ("Rewarm", 2, {"leak"}, [], "NotAllowed"),
    "leak": ("Replace", 2, {"leak"}, ["Restart Succeeded"], "Idle"),
    "leak of the only pod": ("Restart", 1, {"leak"}, [], "LastReadyPod"),
    "leak of the only pod, with Replace": ("Replace", 1, {"leak"}, ["Replace Succeeded"], "Idle"),
    "pinned arena": ("Restart", 2, {"flush", "pin"}, ["Rewarm Failed", "Restart Succeeded"], "Idle"),
    "nothing stronger": ("Rewarm", 2, {"flush", "pin"}, ["Rewarm Failed"] * 3, "AttemptsExhausted"),
    "deaf agent": (
        "Replace",
        2,
        {"flush", "deaf"},
        ["Rewarm Failed", "Restart Failed", "Replace Succeeded"],
        "Idle",
    ),
    "no data": ("Replace", 2, {"leak", "silent"}, [], "Idle"),
}


@pytest.mark.parametrize(("action", "replicas", "faults", "results", "reason"), CASES.values(), ids=CASES)
async def test_pod_gets_the_mildest_allowed_repair_that_works(action, replicas, faults, results, reason):
    world = await fleet(action, replicas)
    world.alive[0].faults |= faults
    await world.run(900)
    assert (world.results, world.reason("Repairing")) == (results, reason)
    assert (len(world.serving), len(world.replicas), world.marks) == (replicas, replicas, [])
    assert await world.run(60) == []
    assert figure("repairs_exhausted") == (reason == "AttemptsExhausted")


async def test_intent_is_written_before_the_order_and_each_change_is_announced_once():
    world, before = await fleet("Rewarm"), figure("repairs_total", action="Rewarm", result="Succeeded")
    world.alive[0].faults.add("flush")
    assert await world.run(15) == ["status", "Flushed", "Rewarm", "Pod"]
    assert figure("verdicts", verdict="Flushed") == 1
    await world.run(300)
    assert world.events == ["Flushed", "Rewarm", "Steady", "RepairSucceeded"]
    assert figure("repairs_total", action="Rewarm", result="Succeeded") == before + 1


async def test_nothing_is_ordered_if_the_resource_was_paused_a_moment_ago():
    world = await fleet("Rewarm", forSeconds=0)
    world.alive[0].faults.add("flush")
    await world.reconciler.gather()
    world.edit(paused=True)
    await world.reconciler.report(at(world.now))
    await world.run(60)
    assert (world.done, world.reason("Repairing")) == ([], "Paused")


async def test_rewarm_after_which_the_drift_is_back_at_once_has_failed():
    world = await fleet("Restart", forSeconds=30)
    world.alive[0].faults.add("flush")
    await world.until(lambda: world.status.repairs and world.status.repairs[0].step == "Checking")
    world.alive[0].faults.add("flush")
    await world.run(300)
    assert world.results == ["Rewarm Failed", "Restart Succeeded"]


async def test_replace_keeps_every_pod_and_the_resource_ready():
    world = await fleet("Replace", replicas=1)
    world.alive[0].faults.add("leak")
    await world.run(300)
    assert (world.fewest_ready, world.created, world.status.repairs[0].replacement) == (1, 1, "m-2")
    assert world.events == ["Leaking", "Replace", "Steady", "RepairSucceeded"]


@pytest.mark.parametrize("limit", ["gpus", "quota"])
@pytest.mark.parametrize(("replicas", "then"), [(2, ["Restart Succeeded"]), (1, [])])
async def test_replace_with_no_room_falls_back_but_not_on_the_last_pod(limit, replicas, then):
    world = await fleet("Report", replicas)
    setattr(world, limit, replicas)
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.run(300)
    assert world.results == ["Replace Failed", *then]
    assert (world.fewest_ready, len(world.replicas), world.marks) == (1, replicas, [])
    assert not {"Unschedulable", "PodRefused"} & set(world.events)


async def test_replacement_that_fails_to_warm_is_removed_and_the_old_pod_stays():
    world = await fleet("Report")
    world.born_with = {"broken"}
    world.annotate(names.REPAIR_ANNOTATION, "Replace")
    await world.run(300)
    assert (world.results, [each.name for each in world.replicas]) == (["Replace Failed"], ["m-1", "m-2"])


async def test_users_own_budget_holds_back_both_restart_and_replace():
    world = await fleet("Replace")
    world.forbids_evictions = True
    world.alive[0].faults.add("leak")
    await world.until(lambda: world.results == ["Replace Failed"])
    await world.run(30)
    assert (world.done, [each.name for each in world.replicas]) == ([], ["m-1", "m-2"])
    world.forbids_evictions = False
    await world.run(200)
    assert world.results == ["Replace Failed", "Restart Succeeded"]


@pytest.mark.parametrize(("replicas", "action"), [(2, "Restart"), (1, "Replace")])
async def test_fresh_pod_that_drifts_again_ends_the_repairs(replicas, action):
    world = await fleet("Replace", replicas)
    world.born_with = {"leak"}
    world.alive[0].faults.add("leak")
    await world.run(900)
    assert (world.results, world.reason("Repairing")) == ([f"{action} Failed"], "WarmupMissesTraffic")
    assert "does not cover the traffic" in world.status.condition("Repairing").message
    assert (world.events.count("WarmupMissesTraffic"), figure("repairs_exhausted")) == (1, 1)


async def test_no_pod_is_restarted_if_most_would_need_it_although_one_is_confirmed_first():
    world = await fleet("Replace", replicas=3)
    world.alive[0].faults.add("leak")
    await world.run(5)
    world.alive[1].faults.add("leak")
    await world.run(300)
    assert (world.results, world.reason("Repairing")) == ([], "WarmupMissesTraffic")


async def test_all_pods_are_rewarmed_one_at_a_time_with_the_cooldown_between():
    world = await fleet("Rewarm", replicas=3)
    for replica in world.alive:
        replica.faults.add("flush")
    await world.run(400)
    first, second, third = world.status.repairs
    assert (
        (second.started_at - first.changed_at).seconds == (third.started_at - second.changed_at).seconds == 60
    )


async def test_attempts_are_forgotten_after_a_day():
    world = await fleet("Rewarm", maxAttempts=1)
    world.alive[0].faults |= {"flush", "pin"}
    await world.run(300)
    world.now += 86400
    await world.run(300)
    assert world.results == ["Rewarm Failed"] * 2


async def test_pod_that_cannot_take_orders_gets_no_order_and_the_status_has_the_remedy():
    world = await fleet("Replace")
    for template in (world.objects["Deployment"]["spec"]["template"], *(r.template for r in world.alive)):
        template["spec"]["volumes"][1]["downwardAPI"]["items"][1:] = []
    world.objects["Deployment"]["metadata"]["annotations"] = {}
    world.objects["Deployment"]["spec"]["template"]["metadata"]["annotations"][names.TEMPLATE_ANNOTATION] = (
        "1"
    )
    for replica in world.alive:
        replica.annotations[names.TEMPLATE_ANNOTATION] = "1"
        replica.template["metadata"]["annotations"][names.TEMPLATE_ANNOTATION] = "1"
    world.alive[0].faults.add("flush")
    await world.run(60)
    assert (world.results, world.reason("Repairing")) == ([], "AgentTooOld")
    assert names.RENDER_ANNOTATION in world.status.condition("Repairing").message


@pytest.mark.parametrize("action", ["Rewarm", "Restart", "Replace"])
async def test_request_is_carried_out_once_for_each_pod_and_again_with_a_new_value(action):
    world = await fleet("Report")
    world.annotate(names.REPAIR_ANNOTATION, action)
    await world.run(400)
    assert [repair.pod for repair in world.status.repairs] == ["m-1", "m-2"]
    world.annotate(names.REPAIR_ANNOTATION, f"{action}/{world.alive[1].name}@again")
    await world.run(200)
    assert world.results == [f"{action} Succeeded"] * 3


async def test_request_waits_for_the_guards_and_can_be_withdrawn():
    world = await fleet("Report", replicas=1)
    world.annotate(names.REPAIR_ANNOTATION, "Restart")
    await world.run(60)
    assert world.reason("Repairing") == "LastReadyPod"
    world.annotate(names.REPAIR_ANNOTATION, None)
    world.edit(replicas=2)
    await world.run(200)
    assert (world.results, world.status.repair_request) == ([], None)


@pytest.mark.parametrize("text", ["rewarm", "Restart/other", "Restart/", "Rewarm now", "é\x1b" * 9999])
async def test_bad_request_is_refused_with_one_event(text):
    world = await fleet("Report")
    world.annotate(names.REPAIR_ANNOTATION, text)
    assert await world.run(60) == ["status", "InvalidRequest"]
    assert len(world.status.repair_request.text) <= 1024


@pytest.mark.parametrize("change", ["other pod", "pause"])
async def test_order_that_a_slow_agent_has_not_taken_is_withdrawn_when_a_guard_objects(change):
    world = await fleet("Restart")
    world.alive[0].faults |= {"leak", "deaf"}
    await world.run(40)
    if change == "pause":
        world.edit(paused=True)
    else:
        world.alive[1].set_ready(False)
    await world.run(5)
    world.alive[0].faults.remove("deaf")
    await world.run(30)
    assert (world.results, world.done) == (["Restart Cancelled"], [])


async def test_failure_of_an_earlier_request_does_not_end_the_next():
    world = await fleet("Report")
    world.alive[0].faults.add("pin")
    world.annotate(names.REPAIR_ANNOTATION, "Rewarm/m-1")
    await world.run(5)
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.run(200)
    assert world.results == ["Rewarm Failed", "Replace Succeeded"]


async def test_each_pod_that_the_verdict_names_is_announced_and_a_silent_one_is_counted():
    world = await fleet("Rewarm")
    for replica in world.alive:
        replica.faults.add("flush")
    await world.run(200)
    assert world.events.count("Flushed") == 2
    world.alive[0].faults.add("silent")
    await world.run(60)
    assert figure("verdicts", verdict="Unknown") == 1


@pytest.mark.parametrize(("allowed", "results"), [(1, []), (2, ["Restart Succeeded"])])
async def test_restart_keeps_to_max_unavailable_even_with_the_budget_turned_off(allowed, results):
    world = await fleet("Restart", replicas=3)
    world.edit(disruptionBudget={"enabled": False, "maxUnavailable": allowed})
    world.objects.pop("PodDisruptionBudget")
    world.alive[0].faults.add("leak")
    world.alive[1].set_ready(False)
    await world.run(200)
    assert world.results == results


@pytest.mark.parametrize(("seconds", "result"), [(30, "Replace Succeeded"), (90, "Replace Failed")])
async def test_replace_outlasts_a_passing_failure_to_pull_the_image(seconds, result):
    world = await fleet("Report")
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.until(lambda: len(world.alive) == 3)
    new = world.alive[-1]
    new.waits, new.due = "ErrImagePull", world.now + seconds
    new.set_ready(False)
    await world.run(200)
    assert world.results == [result]


@pytest.mark.parametrize(
    ("text", "field", "reason"),
    [("restart", "problem", "InvalidRequest"), ("Restart", "waiting", "RepairWaiting")],
)
async def test_request_says_why_it_is_not_met_although_the_condition_is_about_another_repair(
    text, field, reason
):
    world = await fleet("Rewarm", replicas=1)
    world.alive[0].faults |= {"flush", "deaf"}
    await world.until(lambda: world.status.running_repair)
    world.annotate(names.REPAIR_ANNOTATION, text)
    await world.run(60)
    assert (world.reason("Repairing"), world.events.count(reason)) == ("Rewarm", 1)
    assert getattr(world.status.repair_request, field)[:-1] in world.said[reason]


async def test_each_malformed_request_gets_an_event_and_a_held_one_gets_one_only():
    world = await fleet("Report", replicas=1)
    for text in ("restart", "rewarm", "Restart"):
        world.annotate(names.REPAIR_ANNOTATION, text)
        await world.run(60)
    assert world.events == ["InvalidRequest", "InvalidRequest", "LastReadyPod"]
    assert "`glowplug repair m -n ns --action Replace --pod m-1`" in world.status.repair_request.waiting


@pytest.mark.parametrize("fault", ["flush", "leak"])
async def test_messages_that_advise_a_repair_give_its_command(fault):
    world = await fleet("Report")
    world.alive[1].faults.add(fault)
    await world.until(lambda: world.reason("Repairing") == "NotAllowed")
    for kind in ("Drifting", "Repairing"):
        assert "`glowplug repair m -n ns --pod m-2`" in world.status.condition(kind).message
