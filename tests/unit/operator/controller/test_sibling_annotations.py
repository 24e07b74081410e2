"""When the reconcilers write the siblings annotation, and when they do not."""

import asyncio
import json

import pytest

from glowplug_agent.api.status import Caches, Phase
from glowplug_operator.api import names
from glowplug_operator.controller import siblings
from glowplug_operator.kube.cluster import ClusterError
from tests.unit.operator.controller.test_injected_pods import Workload
from tests.unit.operator.fleet import offering, report
from tests.unit.operator.specs import template
from tests.unit.operator.world import World


def told(replica):
    return json.loads(replica.annotations[names.SIBLINGS_ANNOTATION])


def donors(replica):
    return [donor["pod"] for donor in told(replica)["donors"]]


async def sharing(**spec):
    world = World(**spec)
    world.born_with = {"offers"}
    return await world.settle()


async def begin_a_replace(world):
    world.annotate(names.REPAIR_ANNOTATION, "Replace")
    await world.reconcile()


@pytest.mark.parametrize("change", [{"replicas": 2}, {"args": ["--new"]}, None], ids=str)
async def test_new_pod_of_a_scale_up_a_rollout_or_a_replace_has_its_donor_until_it_has_started(change):
    world = await sharing()
    world.edit(**change) if change else await begin_a_replace(world)
    await world.until(lambda: world.created)
    old, new = world.alive
    assert donors(new) == [old.name]
    assert told(new)["donors"][0]["key"] == told(old)["key"] != told(new)["key"]
    await world.run(120)
    assert donors(new) == []


async def test_rollout_to_another_image_has_no_donor():
    world = await sharing()
    world.edit(image="other")
    await world.until(lambda: world.created)
    assert donors(world.alive[1]) == []


async def test_pod_that_waits_for_a_node_follows_the_offers_and_loses_a_terminating_donor():
    world = await sharing(gpus=2, replicas=2)
    world.edit(replicas=3)
    await world.run(30)
    first, second, waiting = world.alive
    assert "siblings" not in await world.run(60)
    first.learned = 7
    assert (await world.run(60)).count("siblings") == 1
    assert offering(learned=7).caches.offer.learned.digest in json.dumps(told(waiting))
    second.gone_at = world.now + 100
    await world.run(5)
    assert donors(waiting) == [first.name]


async def test_offer_that_keeps_changing_does_not_cause_a_write_at_every_reconcile():
    world = await sharing(gpus=1)
    world.edit(replicas=2)
    await world.run(30)
    world.writes.clear()
    for world.alive[0].learned in range(1, 20):
        await world.reconcile()
    assert world.writes.count("siblings") == 1


async def test_settled_pods_are_not_written_again_whatever_their_siblings_or_the_operator_do():
    world = await sharing()
    world.edit(replicas=2)
    await world.run(60)
    first, second = world.alive
    first.learned = 1
    world.restart_operator()
    assert await world.run(30) == []
    second.set_ready(False)
    second.faults.add("silent")
    assert "siblings" not in await world.run(60)


async def test_toggling_share_rewrites_the_pods_annotations_and_nothing_else():
    world = await sharing(replicas=2)
    keys = [told(each)["key"] for each in world.alive]
    # A new rendering would show in the agent's image.
    world.restart_operator("agent:2")
    await world.run(30)
    for share in (False, True, False, None):
        world.edit(cache={"share": share})
        assert sorted(await world.run(30)) == ["siblings", "siblings", "status"]
        assert [(told(each)["key"], told(each)["share"]) for each in world.alive] == [
            (key, share is not False) for key in keys
        ]


@pytest.mark.parametrize("share", [None, True])
async def test_pods_on_a_claim_share_only_if_they_are_asked_to(share):
    world = await sharing(cache={"claimName": "models", "share": share})
    assert told(world.alive[0])["share"] is bool(share)


async def test_conflict_on_the_status_does_not_hold_up_the_annotation(monkeypatch):
    async def conflict(*_):
        raise ClusterError(409, "the object has been modified")

    world = await sharing()
    monkeypatch.setattr(world, "write_status", conflict)
    world.edit(replicas=2)
    await world.until(lambda: world.created)
    assert donors(world.alive[1]) == [world.alive[0].name]


async def test_refused_annotation_holds_up_nothing_is_tried_less_and_less_and_logs_no_key(caplog):
    world, keys = World(replicas=2), []
    allow = world.patch

    async def patch(kind, namespace, name, change):
        if name == "m-1":
            keys.append(json.loads(change["metadata"]["annotations"][names.SIBLINGS_ANNOTATION])["key"])
            raise ClusterError(403, f"denied: {change}")
        return await allow(kind, namespace, name, change)

    world.patch = patch
    await world.run(300)
    assert (world.reason(), told(world.alive[1])["share"]) == ("Warm", True)
    assert len(keys) < 15
    assert (caplog.text.count("HTTP 403"), keys[0] in caplog.text) == (1, False)
    world.patch = allow
    await world.run(60)
    assert {told(world.alive[0])["key"]} == set(keys)


async def test_annotation_that_gets_no_answer_does_not_hold_up_the_status(monkeypatch):
    monkeypatch.setattr(siblings, "PATIENCE_SECONDS", 0.01)
    world, tries = World(replicas=2), []

    async def never(kind, namespace, name, change):
        tries.append(name)
        await asyncio.Event().wait()

    world.patch = never
    await world.run(300)
    assert world.reason() == "Warm"
    assert 1 < tries.count("m-1") < 15


async def test_order_for_a_pod_that_was_just_annotated_meets_no_conflict():
    world = await sharing()
    allow, versions = world.patch, []

    async def patch(kind, namespace, name, change):
        if version := change["metadata"].get("resourceVersion"):
            versions.append(version == world.alive[0].version)
        return await allow(kind, namespace, name, change)

    world.patch = patch
    world.edit(cache={"share": False})
    world.annotate(names.REPAIR_ANNOTATION, "Rewarm")
    await world.until(lambda: world.results == ["Rewarm Succeeded"])
    assert set(versions) == {True}


async def test_injected_pod_is_told_of_its_own_deployments_pods_unless_it_opts_out():
    owners = {"old": "a-1", "stranger": "b-1", "new": "a-2", "private": "a-2"}
    workload = Workload(*owners)
    for name, owner in owners.items():
        item = workload.items[name]
        item["metadata"]["labels"] = {"pod-template-hash": owner[-1]}
        item["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": owner, "controller": True}]
        item["spec"], item["status"]["podIP"] = template()["spec"], "10.0.0.1"
        workload.agents[name] = offering()
    for name in ("new", "private"):
        workload.items[name]["status"]["conditions"] = [{"type": "PodScheduled", "status": "True"}]
        workload.agents[name] = report(Phase.STARTING, caches=Caches())
    workload.items["private"]["metadata"]["annotations"][names.SHARE_ANNOTATION] = "false"

    def annotation(name):
        return json.loads(workload.items[name]["metadata"]["annotations"][names.SIBLINGS_ANNOTATION])

    await workload.reconcile(0, 2)
    assert [donor["pod"] for donor in annotation("new")["donors"]] == ["old"]
    assert (annotation("private")["share"], annotation("private")["donors"]) == (False, [])
    assert workload.observer.has_pods_on_the_way

    workload.agents["old"] = None
    assert await workload.reconcile(4) == []
    workload.agents["new"] = report(Phase.STARTING, caches=Caches(source="Sibling"))
    await workload.reconcile(6)
    assert (annotation("new")["donors"], workload.observer.has_pods_on_the_way) == ([], False)
