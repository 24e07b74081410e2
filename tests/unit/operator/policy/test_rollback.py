"""A release that fails is rolled back, once, and the spec's version is tried again only when it should be."""

import pytest

from glowplug_agent.api.status import Phase
from glowplug_operator.api import names
from glowplug_operator.api.conditions import timestamp
from glowplug_operator.kube.cluster import ClusterError
from glowplug_operator.telemetry import metrics
from tests.unit.operator.fleet import at
from tests.unit.operator.world import DRAIN_SECONDS, START_SECONDS, TICK, World

CAUSES = {
    "--broken": "WarmupFailed",
    "--crash": "Crashing",
    "--no-image": "ImagePullFailed",
    "--slow": "TooSlow",
}
GUARDED = {"onFailure": "Rollback", "maxSlowdownPercent": 30, "surgeWaitSeconds": 20}


async def fleet(gpus=99, replicas=2, **rollout):
    return await World(gpus, replicas=replicas, rollout=GUARDED | rollout).settle()


def flags(world):
    return [
        " ".join(arg for arg in each.args if arg.startswith("--") and "=" not in arg)
        for each in world.serving
    ]


def is_back(world):
    wanted = world.objects[names.KIND]["spec"].get("replicas", 1)
    return world.reason("Stalled") == "RolledBack" and len(world.serving) == len(world.replicas) == wanted


def has_ended(world):
    return (
        is_back(world)
        and flags(world) == [""] * 2
        and world.status.replicas == world.status.ready_replicas == 2
    )


async def rolled_back(flag="--broken", **options):
    world = await fleet(**options)
    world.edit(args=[flag])
    await world.until(lambda: is_back(world))
    await world.run(2 * TICK)
    world.created, world.events = 0, []
    return world


def figure(name, **labels):
    labels |= {"namespace": "ns", "deployment": "m"}
    return metrics.REGISTRY.get_sample_value(f"glowplug_operator_{name}", labels) or 0


@pytest.mark.parametrize(("limit", "room"), [("gpus", 3), ("gpus", 2), ("quota", 2)])
@pytest.mark.parametrize("flag", CAUSES)
async def test_bad_version_is_rolled_back_once_and_the_healthy_pods_stay(flag, limit, room):
    world = await fleet()
    setattr(world, limit, room)
    old, counted = list(world.serving), figure("rollbacks_total", cause=CAUSES[flag])
    world.edit(args=[flag])
    await world.until(lambda: is_back(world))
    await world.run(2 * TICK)

    assert (world.fewest_ready, sum(each in old for each in world.serving)) == (room - 1, room - 1)
    assert (flags(world), world.created) == ([""] * 2, 4 - room)
    assert world.objects[names.KIND]["spec"]["args"] == [flag]
    stalled = world.status.condition("Stalled")
    assert (stalled.status, world.status.updated_replicas, world.events.count("RolledBack")) == ("True", 0, 1)
    assert f"after {CAUSES[flag]}" in world.said["RolledBack"]
    assert "`glowplug rollback m -n ns --retry`" in stalled.message
    shown = [figure(name) for name in ("stalled", "rolled_back", "desired_replicas", "ready_replicas")]
    assert (shown, figure("rollbacks_total", cause=CAUSES[flag])) == ([0, 1, 2, 2], counted + 1)
    world.restart_operator("agent:2")
    assert await world.run(600) == []


@pytest.mark.parametrize("strategy", ["Auto", "ReplaceFirst"])
@pytest.mark.parametrize("flag", CAUSES)
async def test_capacity_is_back_within_a_minute_and_a_start_also_after_a_long_surge_wait(flag, strategy):
    world = await fleet(2, strategy=strategy, surgeWaitSeconds=300)
    world.edit(args=[flag])
    await world.until(lambda: len(world.serving) < 2)
    lost_at = world.now
    await world.until(lambda: is_back(world))
    # Each of the operator's and Kubernetes' steps takes a whole tick here, and every pod a whole drain.
    assert world.now - lost_at <= 60 + START_SECONDS + DRAIN_SECONDS


async def test_only_pod_comes_back_although_no_pod_of_its_version_was_left():
    world = await rolled_back(gpus=1, replicas=1, strategy="ReplaceFirst")
    assert flags(world) == [""]


@pytest.mark.parametrize("flag", CAUSES)
async def test_halt_is_the_default_and_leaves_the_failed_pod(flag):
    world = await fleet(onFailure=None)
    world.edit(args=[flag])
    await world.run(300)
    assert (world.reason("Stalled"), len(world.alive), world.status.rollback) == (CAUSES[flag], 3, None)


@pytest.mark.parametrize("lack", ["gpus", "quota", "gate"])
async def test_wait_for_a_node_is_no_failure(lack):
    world = await fleet(strategy="Surge")
    setattr(world, "quota" if lack == "quota" else "gpus", 2)
    world.no_node = "SchedulingGated" if lack == "gate" else "Unschedulable"
    world.edit(args=["--new"])
    await world.run(600)
    assert (world.status.condition("Stalled").status, world.status.rollback) == ("True", None)


@pytest.mark.parametrize(("gpus", "exits"), [(3, 2), (2, 1)])
async def test_crash_gets_a_second_try_only_while_that_costs_no_capacity(gpus, exits):
    world = await fleet(gpus)
    world.edit(args=["--crash"])
    await world.until(lambda: world.status.rollback)
    assert max(each.exits for each in world.replicas) == exits


async def test_pull_that_fails_for_a_moment_is_no_failure():
    world = await fleet(2)
    world.edit(args=["--new"])
    await world.until(lambda: any("--new" in each.args and each.placed for each in world.alive))
    new = world.alive[-1]
    new.waits, new.due = "ErrImagePull", world.now + 40
    new.set_ready(False)
    await world.run(10)
    new.waits = None
    new.set_ready(False)
    await world.settle()
    assert flags(world) == ["--new"] * 2


@pytest.mark.parametrize(
    ("tries", "last", "is_rolled_back"), [(2, "Pulling", False), (1, "BackOff", False), (2, "BackOff", True)]
)
async def test_pull_is_a_failure_only_after_two_tries_and_between_tries(tries, last, is_rolled_back):
    world = await fleet()
    reasons = ["Pulling", "Failed", last]
    world.pull_events = [{"reason": reason, "lastTimestamp": str(at)} for at, reason in enumerate(reasons)]
    world.pull_events[1] |= {"message": 'Failed to pull image "a": EOF', "count": tries}
    world.edit(args=["--no-image"])
    await world.run(200)
    assert is_back(world) is is_rolled_back


@pytest.mark.parametrize("of", ["old", "new"])
async def test_refusal_counts_only_against_a_version_that_gets_no_pod(of):
    world = await fleet()
    roll, since = world._roll, timestamp(at(world.now - 600))

    def refusing(deployment):
        """A Deployment shows an old ReplicaSet's refusal if the new one has none."""
        is_new = "--new" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
        world.quota = 2 if is_new and of == "new" else 99
        roll(deployment)
        failure = {
            "type": "ReplicaFailure",
            "status": "True",
            "message": "denied",
            "lastTransitionTime": since,
        }
        progress = {"type": "Progressing", "lastUpdateTime": timestamp(at(edited))}
        deployment["status"]["conditions"] = [failure, progress] if is_new and "" in flags(world) else []

    world._roll, edited = refusing, world.now
    world.edit(args=["--new"])
    await world.run(50)
    assert world.status.rollback is None
    await world.run(100)
    assert flags(world) == ["--new" if of == "old" else ""] * 2
    assert getattr(world.status.rollback, "cause", None) == (None if of == "old" else "PodRefused")


async def test_fix_for_a_version_that_is_down_is_not_rolled_back_to_it():
    world = await fleet()
    for each in world.alive:
        each.set_ready(False)
    world.edit(args=["--new"])
    await world.until(lambda: len(world.alive) == 3)
    world.alive[-1].exits = 1
    await world.settle()
    assert flags(world) == ["--new"] * 2


async def test_version_that_has_long_served_with_a_failed_warm_up_is_left_alone():
    world = await fleet(replicas=1, onFailure="Halt")
    world.edit(args=["--new"])
    await world.until(lambda: len(world.alive) == 2)
    world.alive[-1].says = Phase.FAILED
    await world.run(700)
    world.edit(rollout={"onFailure": "Rollback"})
    await world.run(60)
    assert flags(world) == ["--new"]


async def test_failed_warm_up_is_rolled_back_even_if_the_pod_serves_anyway():
    world = await fleet()
    world.edit(args=["--new"])
    await world.until(lambda: len(world.alive) == 3)
    world.alive[-1].says = Phase.FAILED
    await world.until(lambda: is_back(world) and flags(world) == [""] * 2)
    assert (world.status.rollback.cause, world.fewest_ready) == ("WarmupFailed", 2)


@pytest.mark.parametrize("gpus", [3, 4])
async def test_version_whose_last_pod_fails_is_rolled_back_whole(gpus):
    world = await fleet(gpus, replicas=3, surgeWaitSeconds=300)
    world.edit(args=["--new"])
    await world.until(lambda: flags(world).count("--new") == 2)
    world.born_with = {"broken"}
    await world.until(lambda: world.status.rollback)
    world.born_with = set()
    await world.until(lambda: is_back(world) and flags(world) == [""] * 3)
    assert world.fewest_ready == gpus - 1


async def test_pod_of_a_version_that_was_all_warm_fails_with_no_rollback():
    world = await fleet()
    world.edit(args=["--new"])
    await world.settle()
    world.born_with = {"broken"}
    world.edit(replicas=3)
    await world.run(200)
    assert (world.reason("Stalled"), flags(world)) == ("WarmupFailed", ["--new"] * 2)


async def test_first_version_has_nothing_to_return_to():
    world = World(args=["--broken"], rollout=GUARDED)
    await world.run(100)
    assert (world.reason("Stalled"), world.status.releases) == ("WarmupFailed", [])


async def test_earlier_version_that_now_fails_too_is_reported_and_nothing_loops():
    world = await fleet(2)
    world.born_with = {"broken"}
    world.edit(args=["--new"])
    await world.run(900)
    assert "held up by WarmupFailed" in world.status.condition("Stalled").message
    assert (world.created, len(world.serving), world.events.count("RolledBack")) == (2, 1, 1)
    assert (world.events.count("WarmupFailed"), figure("stalled")) == (1, 1)


KEEPS = {
    "scaling": {"replicas": 3},
    "drift": {"drift": {"action": "Rewarm"}},
    "strategy": {"rollout": {"strategy": "Surge", "onFailure": "Halt"}},
    "limit of another cause": {"rollout": {"maxSlowdownPercent": 500}},
}


@pytest.mark.parametrize("edit", KEEPS.values(), ids=KEEPS)
async def test_edit_that_cannot_mend_the_version_does_not_bring_it_back(edit):
    world = await rolled_back()
    world.edit(**edit)
    await world.run(100)
    assert (is_back(world), set(flags(world)), world.created) == (True, {""}, int("replicas" in edit))
    assert world.events == []


@pytest.mark.parametrize("how", ["spec", "limit", "retry", "render"])
async def test_version_is_tried_again_when_the_spec_changes_or_the_user_asks(how):
    world = await rolled_back("--slow")
    if how in ("spec", "limit"):
        world.edit(**{"args": ["--new"]} if how == "spec" else {"rollout": {"maxSlowdownPercent": 150}})
        await world.settle()
        assert (flags(world), world.status.rollback) == (["--new" if how == "spec" else "--slow"] * 2, None)
    else:
        world.annotate(names.ROLLBACK_ANNOTATION if how == "retry" else names.RENDER_ANNOTATION, "Retry")
        await world.run(600)
        assert (is_back(world), world.created, world.events.count("RolledBack")) == (True, 1, 1)
        assert "Warm" not in world.events


@pytest.mark.parametrize("upgrade", ["never", "before the release", "after the failure"])
@pytest.mark.parametrize("on_failure", ["Rollback", "Halt"])
async def test_applying_the_previous_spec_again_keeps_the_healthy_pods(on_failure, upgrade):
    world = await fleet(onFailure=on_failure)
    old = list(world.serving)
    world.restart_operator("agent:2" if upgrade == "before the release" else "agent:1")
    world.edit(args=["--broken"])
    await world.run(100)
    if upgrade == "after the failure":
        world.restart_operator("agent:2")
    world.edit(args=[])
    await world.settle()
    assert (world.replicas, world.reason("Outdated")) == (
        old,
        "Current" if upgrade == "never" else "OlderRendering",
    )


async def test_previous_spec_takes_a_failed_pods_gpu_with_no_surge_wait():
    world = await fleet(2, onFailure="Halt", strategy="ReplaceFirst")
    world.edit(args=["--broken"])
    await world.run(100)
    world.edit(args=[], rollout={"strategy": "Surge"})
    await world.settle()
    assert flags(world) == [""] * 2


async def test_rollout_that_began_with_no_record_is_rolled_back_to_the_pods_that_serve():
    world = await fleet(onFailure="Halt")
    world.edit(args=["--broken"])
    await world.run(100)
    del world.objects[names.KIND]["status"]["releases"]
    world.restart_operator("agent:2")
    world.edit(rollout={"onFailure": "Rollback"})
    await world.until(lambda: is_back(world))
    assert world.created == 1


async def test_earlier_header_value_comes_back_and_is_in_no_annotation_or_status():
    def header(value):
        return {"headers": [{"name": "X-Tenant", "value": value}]}

    world = await World(rollout=GUARDED, warmup=header("hunter2")).settle()
    [old] = world.serving
    world.edit(args=["--broken"], warmup=header("other"))
    await world.until(lambda: is_back(world))
    assert world.replicas == [old]
    assert "hunter2" not in repr([world.objects["Deployment"]["metadata"], world.status])


async def test_template_that_is_too_large_to_record_is_rolled_back_all_the_same():
    world = await World(args=["x" * 300_000], rollout=GUARDED).settle()
    [old] = world.serving
    world.edit(args=["--broken"])
    await world.until(lambda: is_back(world))
    assert world.replicas == [old]


async def test_deployment_that_is_deleted_after_a_rollback_gets_the_earlier_template_again():
    world = await rolled_back()
    del world.objects["Deployment"]
    world.replicas, world.replica_sets = [], {}
    await world.run(100)
    assert (is_back(world), flags(world)) == (True, [""] * 2)


@pytest.mark.parametrize("why", ["deleted", "forbidden"])
async def test_rollback_whose_template_is_gone_says_so_once(why):
    world = await fleet()
    world.edit(args=["--broken"])
    await world.run(2 * TICK)
    find = world.find

    async def without_replica_sets(kind, *args, **selectors):
        if kind == "ReplicaSet" and why == "forbidden":
            raise ClusterError(403, "forbidden")
        return [] if kind == "ReplicaSet" else await find(kind, *args, **selectors)

    world.find = without_replica_sets
    await world.run(600)
    assert (world.reason("Stalled"), world.status.rollback) == ("WarmupFailed", None)
    assert (world.events.count("RollbackFailed"), "RolledBack" in world.events) == (1, False)
    world.find = find
    world.edit(args=["--crash"])
    await world.until(lambda: is_back(world))
    assert world.events.count("RollbackFailed") == 1


async def test_repairs_go_on_after_a_rollback():
    world = await rolled_back()
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.run(200)
    assert (world.results, flags(world)) == (["Replace Succeeded"], [""] * 2)


async def test_paused_resource_is_not_rolled_back_until_it_is_resumed():
    world = await fleet()
    world.edit(args=["--broken"])
    await world.run(2 * TICK)
    world.edit(paused=True)
    await world.run(100)
    assert (world.status.rollback, len(world.alive)) == (None, 3)
    world.edit(paused=False)
    await world.until(lambda: is_back(world))


async def test_crd_of_the_first_release_costs_no_idle_write_and_no_repair_and_takes_no_rollback():
    world = World(replicas=2, drift={"action": "Rewarm"})
    world.pruned = ("releases", "rollback", "rollbackRequest")
    await world.settle()
    world.edit(args=["--broken"])
    await world.run(100)
    world.annotate(names.ROLLBACK_ANNOTATION, "Rollback")
    await world.run(30)
    assert (await world.run(600), world.reason()) == ([], "WarmupFailed")
    world.edit(args=[])
    await world.settle()
    world.alive[0].faults.add("flush")
    await world.until(lambda: world.results == ["Rewarm Succeeded"])
