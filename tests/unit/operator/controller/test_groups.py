"""The real Reconciler with groups. The tests make the pods, and tests/cluster has a controller do that."""

import pytest

from glowplug_agent.api.status import Phase, Receipt
from glowplug_operator.api import names, owners
from glowplug_operator.api.conditions import timestamp
from glowplug_operator.kube.cluster import ClusterError
from tests.unit.operator.fleet import at, risen, worker
from tests.unit.operator.replica import TICK, Replica, clone
from tests.unit.operator.world import World

KIND = "LeaderWorkerSet"


class Member(Replica):
    def __init__(self, world, group, node):
        role = "workerTemplate" if node else "leaderTemplate"
        name = f"m-{group}-{node}" if node else f"m-{group}"
        super().__init__(world, name, world.objects[KIND]["spec"]["leaderWorkerTemplate"][role])
        self.group, self.node, self.uid = group, node, f"{name}@{self.version}"
        self.placed, self.exit_log = world.now, ""

    def report(self):
        if (report := super().report()) and self.node:
            report.phase, report.leader = Phase.OBSERVING, f"m-{self.group}"
        elif report:
            flushed = risen(device_frees=int("remote flush" in self.faults))
            report.workers.append(worker(flushed).model_copy(update={"rank": 1, "node": 1}))
        return report

    def document(self):
        raw = super().document()
        owner = {"kind": "StatefulSet", "name": f"m-{self.group}" if self.node else "m", "controller": True}
        labels = {owners.GROUP_LABEL: "m", names.NAME_LABEL: "m"}
        labels |= {owners.GROUP_INDEX_LABEL: str(self.group), owners.WORKER_INDEX_LABEL: str(self.node)}
        raw["metadata"] |= {"uid": self.uid, "labels": labels, "ownerReferences": [owner]}
        if self.exits:
            raw["status"]["containerStatuses"][0]["lastState"]["terminated"]["message"] = self.exit_log
        return raw


class Groups(World):
    def __init__(self, **spec):
        super().__init__(**{"nodes": 2, "replicas": 2} | spec)
        self.has_crd, self.failed_creates = True, []

    def tick(self):
        self.now += TICK

    def make(self, group, *, ready=True, size=2):
        """Makes a group again from the present template, and returns its pods."""
        pods = [Member(self, group, node) for node in range(size)]
        for pod in pods:
            pod.set_ready(ready)
        self.replicas = [each for each in self.replicas if each.group != group] + pods
        return pods

    async def serve(self):
        await self.run(TICK)
        groups = [self.make(0), self.make(1)]
        await self.run(2 * TICK)
        assert self.reason() == "Warm"
        return groups

    @property
    def child(self):
        return self.objects[KIND]["spec"]

    @property
    def limits(self):
        return self.child["rolloutStrategy"]["rollingUpdateConfiguration"]

    def message(self, kind="Ready"):
        return self.status.condition(kind).message

    async def apply(self, manifest):
        if manifest["kind"] == KIND and not self.has_crd:
            raise ClusterError(404, "HTTP 404")
        await super().apply(manifest)
        self.objects[manifest["kind"]]["metadata"]["creationTimestamp"] = timestamp(at(0))
        return clone(self.objects[manifest["kind"]])

    async def find(self, kind, *rest, **selectors):
        if "FailedCreate" in selectors.get("fieldSelector", ""):
            return self.failed_creates
        return await super().find(kind, *rest, **selectors)

    async def try_eviction(self, *_):
        pass


async def test_the_status_counts_groups_and_a_settled_resource_is_not_written():
    world = Groups()
    await world.serve()
    assert (world.status.replicas, world.status.ready_replicas) == (2, 2)
    assert world.message() == "2 of 2 groups are serving."
    assert world.status.selector == f"glowplug.dev/name=m,{owners.WORKER_INDEX_LABEL}=0"
    assert "Deployment" not in world.objects
    world.restart_operator()
    assert await world.run(600) == []


async def test_without_the_crd_it_says_what_to_install_and_goes_on_once_that_is_done():
    world = Groups()
    world.has_crd = False
    await world.run(TICK)
    assert world.status.condition("Stalled").status == "True"
    assert "Install LeaderWorkerSet" in world.message()
    world.has_crd = True
    await world.serve()


async def test_without_the_right_it_names_the_charts_value():
    world = Groups()
    allowed = world.get

    async def get(kind, *rest):
        if kind == KIND:
            raise ClusterError(403, 'User "u" cannot get resource "leaderworkersets"')
        return await allowed(kind, *rest)

    world.get = get
    await world.run(TICK)
    assert (world.reason(), "grantLeaderWorkerSets" in world.message()) == ("ApplyRefused", True)


async def test_a_worker_that_fits_no_node_is_named():
    world = Groups(replicas=1)
    await world.run(TICK)
    world.make(0, ready=False)[1].placed = None
    await world.run(TICK)
    assert "Pod m-0-1 fits no node" in world.message()


async def test_a_surge_with_room_for_only_the_leader_turns_to_replacing_first():
    world = Groups(rollout={"surgeWaitSeconds": 60})
    await world.serve()
    world.edit(args=["--new"])
    await world.run(TICK)
    assert (world.limits["maxSurge"], world.limits["maxUnavailable"]) == (1, 0)
    world.make(2, ready=False)[1].placed = None
    await world.run(90)
    assert (world.limits["maxSurge"], world.limits["maxUnavailable"]) == (0, 1)


async def test_a_quota_that_refuses_a_worker_is_the_cause_until_the_pod_is_made():
    world = Groups(replicas=1)
    await world.run(TICK)
    world.make(0, ready=False, size=1)
    event = {"involvedObject": {"name": "m-0"}, "lastTimestamp": timestamp(at(world.now))}
    other = event | {"involvedObject": {"name": "other"}, "message": "not ours"}
    world.failed_creates = [other, event | {"message": "exceeded quota: q"}]
    await world.run(120)
    assert (world.reason(), "exceeded quota: q" in world.message()) == ("PodRefused", True)
    world.make(0)
    await world.run(TICK)
    assert world.reason() == "Warm"


async def crash(world, group):
    """The worker's vLLM exits once, and the group is deleted."""
    leader, failed = world.make(group, ready=False)
    failed.exits, failed.exit_log = 1, "glowplug: OutOfGPUMemory: No room."
    await world.run(TICK)
    leader.gone_at = failed.gone_at = world.now
    await world.run(TICK)


async def test_a_crash_loop_shows_its_cause_although_no_pod_restarts_twice():
    world = Groups(replicas=1)
    await world.run(TICK)
    await crash(world, 0)
    assert world.status.condition("Stalled").status == "False"
    await crash(world, 0)
    assert (world.reason(), world.message()) == ("OutOfGPUMemory", "Pod m-0-1: No room.")
    world.make(0, ready=False)
    await world.run(TICK)
    assert world.reason("Stalled") == "OutOfGPUMemory"
    world.make(0)
    await world.run(TICK)
    await crash(world, 0)
    assert world.status.condition("Stalled").status == "False"


async def test_a_crashing_version_is_rolled_back_with_its_size():
    world = Groups(rollout={"onFailure": "Rollback"})
    await world.serve()
    before = clone(world.child["leaderWorkerTemplate"])
    world.edit(nodes=4)
    await world.run(TICK)
    assert world.child["leaderWorkerTemplate"]["size"] == 4
    for _ in range(2):
        await crash(world, 2)
    assert world.status.rollback.cause == "OutOfGPUMemory"
    assert world.child["leaderWorkerTemplate"] == before


async def test_a_finished_rollout_can_be_rolled_back_by_a_new_operator_and_few_templates_are_kept():
    header = {"name": "X-Key", "value": "a-secret-value"}
    world, templates = Groups(warmup={"headers": [header]}), []
    for version in range(4):
        world.edit(args=[f"--version={version}"])
        await world.serve()
        templates.append(clone(world.child["leaderWorkerTemplate"]))
    annotations = world.objects[KIND]["metadata"]["annotations"]
    assert annotations[names.EARLIER_ANNOTATION].count("--version=") == 1
    assert "a-secret-value" not in str(annotations)
    world.restart_operator("agent:2")
    world.annotate(names.ROLLBACK_ANNOTATION, "Rollback")
    await world.run(2 * TICK)
    assert world.child["leaderWorkerTemplate"] == templates[-2]


async def test_pausing_holds_a_rollout_at_the_groups_that_it_has_not_reached():
    world = Groups()
    await world.serve()
    world.edit(args=["--new"])
    await world.run(TICK)
    world.make(1)
    world.edit(paused=True)
    await world.run(TICK)
    assert (world.reason(), world.limits["partition"]) == ("Paused", 1)
    world.edit(paused=False)
    await world.run(TICK)
    assert world.limits["partition"] == 0
    assert "EditUndone" not in world.events


async def test_a_pause_holds_while_an_old_group_is_made_again():
    world = Groups()
    _, last = await world.serve()
    world.edit(args=["--new"])
    await world.run(TICK)
    world.edit(paused=True)
    await world.run(TICK)
    world.replicas = [each for each in world.replicas if each not in last]
    await world.run(TICK)
    assert world.limits["partition"] == 2


async def test_a_retry_is_not_judged_by_the_crashes_of_the_last_attempt():
    world = Groups(rollout={"onFailure": "Rollback"})
    await world.serve()
    world.edit(args=["--new"])
    await world.run(TICK)
    for _ in range(2):
        await crash(world, 2)
    world.replicas = [each for each in world.replicas if each.group != 2]
    await world.run(TICK)
    assert world.status.rollback
    world.annotate(names.ROLLBACK_ANNOTATION, "Retry")
    await world.run(2 * TICK)
    world.make(2, ready=False)
    await world.run(2 * TICK)
    assert world.status.rollback is None


@pytest.mark.parametrize(
    ("strategy", "replicas", "limits"),
    [("Surge", 2, (1, 1)), ("ReplaceFirst", 3, (0, 2)), ("ReplaceFirst", 2, (0, 1))],
)
async def test_a_rollout_reaches_a_failed_group_unless_that_stops_the_service(strategy, replicas, limits):
    world = Groups(replicas=replicas, rollout={"strategy": strategy})
    await world.run(TICK)
    for group in range(replicas):
        world.make(group, ready=bool(group))[0].faults = set() if group else {"broken"}
    world.edit(args=["--fixed"])
    await world.run(2 * TICK)
    assert (world.limits["maxSurge"], world.limits["maxUnavailable"]) == limits
    assert (world.reason("Stalled") == "WaitingForGroup") is (limits == (0, 1))


async def test_a_second_edit_waits_while_only_the_extra_group_serves():
    world = Groups(replicas=1)
    await world.run(TICK)
    world.make(1)
    leader, _ = world.make(0, ready=False)
    world.edit(args=["--newer"])
    await world.run(TICK)
    assert world.limits == {"maxSurge": 1, "maxUnavailable": 0, "partition": 2}
    assert "extra group can go on serving" in world.message()
    leader.set_ready(True)
    await world.run(TICK)
    assert world.limits["partition"] == 0


async def test_a_pod_on_a_lost_node_is_named_with_the_remedy():
    world = Groups()
    (leader, member), _ = await world.serve()
    world.replicas.remove(leader)
    member.gone_at = world.now
    await world.run(60)
    assert world.reason() == "Pending"
    await world.run(60)
    assert (world.reason(), "kubectl delete pod m-0-1 --force" in world.message()) == ("PodStuck", True)


async def test_an_overdue_group_frees_only_the_pods_that_it_lacks_from_the_budget():
    world = Groups(disruptionBudget={"waitSeconds": 60})
    (leader, member), _ = await world.serve()
    for pod, allowed in ((leader, 2), (member, 3)):
        pod.set_ready(False)
        await world.run(90)
        assert world.objects["PodDisruptionBudget"]["spec"]["maxUnavailable"] == allowed
    world.replicas.remove(member)
    await world.run(TICK)
    assert world.objects["PodDisruptionBudget"]["spec"]["maxUnavailable"] == 2


async def test_drift_on_a_workers_rank_names_its_pod_and_the_leader_gets_the_order():
    world = Groups(drift={"action": "Rewarm", "forSeconds": 0})
    (leader, _), _ = await world.serve()
    leader.faults.add("remote flush")
    await world.run(TICK)
    assert world.message("Drifting").startswith("Pod m-0-1, engine 0, rank 1: something emptied")
    assert world.marks == ["m-0"]


@pytest.mark.parametrize(("replicas", "result"), [(2, "Restart Succeeded"), (1, "Restart Cancelled")])
async def test_a_restart_ends_when_the_group_is_made_again(replicas, result):
    world = Groups()
    _, (leader, _) = await world.serve()
    world.annotate(names.REPAIR_ANNOTATION, "Restart/m-1")
    await world.run(2 * TICK)
    leader.receipt = Receipt(id=world.status.repairs[0].id, boot="0", action="Restart", state="Running")
    world.replicas = [each for each in world.replicas if each.group != 1]
    await world.run(TICK)
    assert world.results == ["Restart Running"]
    world.edit(replicas=replicas)
    if replicas == 2:
        world.make(1)
    await world.run(3 * TICK)
    assert world.results == [result]


async def test_replace_is_held_with_the_remedy():
    world = Groups()
    await world.serve()
    world.annotate(names.REPAIR_ANNOTATION, "Replace/m-1")
    await world.run(2 * TICK)
    assert (world.reason("Repairing"), world.results) == ("NotForGroups", [])
