"""Which writes a reconcile makes. What the API server makes of them is tested in tests/cluster."""

import pytest

from glowplug_operator.api import types
from glowplug_operator.controller import edits
from glowplug_operator.kube.cluster import ClusterError
from glowplug_operator.manifests.service import service
from tests.unit.operator.fleet import at
from tests.unit.operator.specs import document
from tests.unit.operator.world import World, merged

BUDGET = "PodDisruptionBudget"


@pytest.fixture
async def world():
    return await World(replicas=2).settle()


async def test_new_resource_takes_four_writes():
    assert await World().run(5) == ["Deployment", "Service", BUDGET, "status"]


async def test_settled_resource_causes_no_write_even_from_a_new_operator(world):
    assert await world.run(600) == []
    world.restart_operator()
    assert await world.run(60) == []


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("selector", [{}, {"glowplug.dev/name": "m", "and": "this"}])
async def test_only_the_child_that_was_edited_is_applied_again(world, selector, restarts):
    world.objects["Service"]["spec"]["selector"] = selector
    if restarts:
        world.restart_operator()
    assert await world.run(10) == ["Service", "EditUndone"]


async def test_one_lost_scrape_changes_nothing_and_a_long_silence_does(world):
    world.alive[0].faults.add("silent")
    assert await world.run(10) == []
    assert "status" in await world.run(30)


async def test_children_do_not_come_back_during_foreground_deletion(world):
    world.objects["VLLMDeployment"]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    del world.objects["Deployment"]
    assert await world.run(5) == []


async def test_children_of_another_owner_are_left_alone(world):
    world.objects["Deployment"]["metadata"]["ownerReferences"][0] |= {"name": "other", "uid": "other"}
    assert await world.run(5) == ["status", "NameTaken"]
    assert (world.status.replicas, world.reason("Drifting")) == (0, "NoWarmPod")


@pytest.mark.parametrize("change", [{"ownerReferences": []}, {"labels": {}}])
async def test_copy_of_a_pod_or_one_that_left_its_replica_set_is_not_ours(world, change):
    ours, stray = await world.pods(), world.alive[0].document()
    stray["metadata"] |= {"name": "stray", "uid": "stray", **change}

    async def pods(*_):
        return [*ours, stray]

    world.pods = pods
    world.restart_operator()
    assert await world.run(10) == []


async def test_port_that_was_moved_is_put_back_and_another_port_stays(world):
    extra = {"name": "extra", "port": 1}
    world.objects["Service"]["spec"]["ports"] = [{"name": "http", "port": 9000}, extra]
    [ours, other] = edits.moved_port(world.objects["Service"], service(types.parse(document())))["spec"][
        "ports"
    ]
    assert (ours["port"], other) == (8000, extra)
    assert await world.run(10) == ["patch Service", "Service", "EditUndone"]


@pytest.mark.parametrize(("part", "undone"), [("f:spec", True), ("f:metadata", False)])
def test_what_others_add_to_the_pods_spec_is_removed(part, undone):
    wanted = {"spec": {"template": {"spec": {"nodeSelector": {"a": "1"}, "containers": []}}}}
    live = merged(wanted, {"spec": {"template": {"spec": {"nodeSelector": {"b": "2"}, "hostPID": True}}}})
    entry = {"manager": "kubectl", "fieldsV1": {"f:spec": {"f:template": {part: {}}}}}
    patch = edits.additions(live | {"metadata": {"managedFields": [entry]}}, wanted)
    assert merged(live, patch or {}) == (wanted if undone else live)


async def test_kubectl_rollout_pause_is_undone(world):
    world.objects["Deployment"]["spec"]["paused"] = True
    await world.run(20)
    assert not world.objects["Deployment"]["spec"].get("paused")
    assert await world.run(20) == []


@pytest.mark.parametrize("reason", ["InvalidSpec", "ApplyRefused"])
async def test_pods_are_still_scaled_and_keep_their_service_under_a_bad_spec(world, reason):
    if reason == "ApplyRefused":
        world.refusal = ClusterError(422, "invalid")
    world.edit(replicas=3, args=["--port=9480" if reason == "InvalidSpec" else "--new"])
    del world.objects["Service"]
    await world.run(60)
    assert (world.reason(), len(world.serving), "Service" in world.objects) == (reason, 3, True)
    assert await world.run(60) == []


async def test_refusal_of_a_pod_is_redacted():
    world = await World(env=[{"name": "KEY", "value": "hunter22"}]).settle()
    world.remove(world.alive, 1)
    failure = {"type": "ReplicaFailure", "status": "True", "message": "no hunter22"}
    world.objects["Deployment"]["status"]["conditions"] = [failure]
    await world.reconcile()
    assert world.status.condition("Stalled").message.endswith("no ***")


async def test_nothing_is_repaired_while_an_older_crd_drops_the_records():
    world = World(replicas=2)
    world.pruned = ("repairs", "repairRequest", "rollout", "overdueReplicas")
    await world.run(60)
    world.annotate("glowplug.dev/repair", "Restart/m-1")
    await world.run(100)
    world.restart_operator()
    await world.run(100)
    assert (world.done, world.reason("Repairing"), world.events.count("CRDOutdated")) == (
        [],
        "CRDOutdated",
        1,
    )
    world.pruned = ()
    await world.run(200)
    assert (world.results, world.reason()) == (["Restart Succeeded"], "Warm")


async def test_users_own_budget_of_the_same_name_is_left_alone_and_stalls_nothing(world):
    world.objects[BUDGET]["metadata"] |= {"ownerReferences": [], "labels": {}}
    assert await world.run(5) == ["status", "BudgetNameTaken", "WarmWithWarnings"]


async def test_budget_that_is_turned_off_while_the_operator_is_away_covers_no_pod(world):
    world.edit(disruptionBudget={"enabled": False})
    world.restart_operator()
    await world.run(5)
    assert "selector" not in world.objects[BUDGET]["spec"]
    assert BUDGET not in await World(disruptionBudget={"enabled": False}).run(5)


async def test_refusal_goes_into_the_status_at_once():
    world = World()
    world.refusal = ClusterError(422, "invalid")
    assert await world.run(5) == ["Service", BUDGET, "status", "ApplyRefused"]


@pytest.mark.parametrize("code", [429, 500, 503])
async def test_outage_goes_into_the_status_only_if_it_lasts(code):
    world = World(env=[{"name": "KEY", "value": "hunter22"}])
    world.refusal = ClusterError(code, "the webhook chokes on hunter22")
    for _ in range(3):
        with pytest.raises(ClusterError, match=r"chokes on \*\*\*"):
            await world.run(5)
    assert await world.run(10) == ["Service", BUDGET, "status", "ApplyFailing"]
    assert world.status.condition("Reconciling").message.endswith("chokes on ***")
    assert world.reconciler.is_blocked
    world.refusal = None
    await world.settle()


async def test_paused_resource_changes_nothing_and_says_that_changes_wait(world):
    world.edit(paused=True)
    assert await world.run(10) == ["status"]
    assert world.reason() == "Warm"
    world.edit(replicas=3, args=["--new"])
    del world.objects["Service"]
    assert await world.run(60) == ["status", "Paused"]
    world.edit(paused=False)
    await world.settle()
    assert world.status.updated_replicas == 3


async def test_status_is_not_written_over_a_resource_that_has_changed(world):
    world.alive[0].set_ready(False)
    await world.reconciler.gather()
    world.edit(drift={"forSeconds": 1})
    before = len(world.writes)
    await world.reconciler.report(at(world.now))
    assert world.writes[before:] == []
    await world.reconciler.report(at(world.now))
    assert world.status.observed_generation == 2


async def test_events_are_read_only_for_a_pod_that_is_stuck_and_not_at_every_reconcile(monkeypatch):
    seen = []
    monkeypatch.setattr("glowplug_operator.policy.status.diagnose", lambda pod, _: seen.append(pod) or Stuck)
    world = World(args=["--broken"])
    world.mount_failure = 'configmap "warm" not found'
    assert "list Event" not in await world.run(15)
    assert (await world.run(20)).count("list Event") == 2
    assert seen[-1].mount_failure == world.mount_failure


class Stuck:
    reason, message, stalled = "Pending", "", False
