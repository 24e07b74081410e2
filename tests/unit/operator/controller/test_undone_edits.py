"""An event says when the operator undoes somebody's edit of a child, and never when the change is its own."""

import pytest

from glowplug_operator.api import names
from tests.unit.operator.world import World


@pytest.fixture
async def world():
    world = await World(replicas=2).settle()
    world.edit(args=["--new"])
    return await world.settle()


@pytest.mark.parametrize("is_away", [False, True])
async def test_kubectl_rollout_undo_is_put_back_with_the_command_that_works(world, is_away):
    world.undo()
    if is_away:
        world.restart_operator()
    await world.reconcile()
    await world.run(60)
    assert (world.events, world.created) == (["EditUndone"], 0)
    assert "Deployment's spec.template" in world.said["EditUndone"]
    assert "`glowplug rollback m -n ns`" in world.said["EditUndone"]


@pytest.mark.parametrize(("field", "value"), [("replicas", 777), ("paused", True)])
async def test_event_names_the_field_and_not_its_value(world, field, value):
    world.objects["Deployment"]["spec"][field] = value
    await world.reconcile()
    assert f"Deployment's spec.{field} has" in world.said["EditUndone"]
    assert ("777" in world.said["EditUndone"], "rollback" in world.said["EditUndone"]) == (False, False)


async def test_reloaders_restart_is_not_taken_for_an_edit_at_the_next_release(world):
    engine = world.objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]
    engine["env"].append({"name": "STAKATER_A_SECRET", "value": "1"})
    await world.run(10)
    world.edit(args=["--newer"])
    await world.run(10)
    assert "EditUndone" not in world.events


async def test_restart_that_comes_with_a_release_is_no_edit(world):
    world.objects["Deployment"]["spec"]["template"]["metadata"]["annotations"][names.RESTARTED_ANNOTATION] = (
        "1"
    )
    world.edit(args=["--newer"])
    await world.run(10)
    assert "EditUndone" not in world.events


async def test_deleted_child_is_announced(world):
    del world.objects["Service"]
    assert await world.run(10) == ["Service", "EditUndone"]


@pytest.mark.parametrize("restarts", [False, True])
async def test_operators_own_changes_are_no_edits(world, restarts):
    edits = [{"replicas": 3}, {"args": ["--broken"]}, {"paused": True}, {"paused": False}]
    for edit in (*edits, {"rollout": {"onFailure": "Rollback"}}, "Retry", {"args": []}):
        if restarts:
            world.restart_operator("agent:2")
        world.annotate(names.ROLLBACK_ANNOTATION, edit) if edit == "Retry" else world.edit(**edit)
        await world.run(60)
    assert (world.events.count("RolledBack"), "EditUndone" in world.events) == (2, False)
