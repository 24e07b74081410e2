"""A user asks for a rollback or a retry, through the annotation."""

import pytest

from glowplug_operator.api import names
from tests.unit.operator.policy.test_rollback import figure, flags, fleet, is_back


async def test_user_rolls_back_a_version_that_was_all_warm_and_no_later_failure_returns_to_it():
    world = await fleet()
    world.edit(args=["--new"])
    await world.settle()
    world.annotate(names.ROLLBACK_ANNOTATION, "Rollback@1")
    await world.until(lambda: is_back(world) and flags(world) == [""] * 2)
    assert (world.fewest_ready, world.status.rollback_request.problem) == (2, "")
    assert "by request" in world.said["RolledBack"]
    world.edit(args=["--broken"])
    await world.run(200)
    assert (is_back(world), flags(world), world.status.rollback.cause) == (True, [""] * 2, "WarmupFailed")


@pytest.mark.parametrize("replicas", [1, 2])
async def test_users_rollback_with_no_spare_gpu_waits_briefly_and_says_what_still_serves(replicas):
    world = await fleet(replicas=replicas, surgeWaitSeconds=300)
    world.edit(args=["--new"])
    await world.settle()
    world.gpus = replicas
    world.annotate(names.ROLLBACK_ANNOTATION, "Rollback")
    await world.run(200)
    assert f"still serve: {replicas}." in world.said["RolledBack"]
    if replicas == 1:
        assert (flags(world), world.events.count("NeedsReplaceFirst"), figure("stalled")) == (["--new"], 1, 1)
    else:
        assert (flags(world), world.fewest_ready) == ([""] * 2, 1)


async def test_users_rollback_during_a_revert_goes_no_further_back():
    world = await fleet(replicas=3)
    world.edit(args=["--second"])
    await world.settle()
    world.edit(args=["--third"])
    await world.until(lambda: "--third" in flags(world))
    world.edit(args=["--second"])
    world.annotate(names.ROLLBACK_ANNOTATION, "Rollback")
    await world.settle()
    assert (flags(world), "already" in world.status.rollback_request.problem) == (["--second"] * 3, True)


@pytest.mark.parametrize(
    ("text", "edit", "problem"),
    [
        ("Rollback", {}, "No earlier version"),
        ("Retry", {}, "not rolled back"),
        ("true", {}, "Write Rollback or Retry"),
        ("é\x1b" * 9999, {}, "Write Rollback or Retry"),
        ("Rollback", {"paused": True}, "spec.paused"),
    ],
    ids=range(5),
)
async def test_request_that_cannot_be_met_is_refused_with_one_event_and_never_acts_later(text, edit, problem):
    world = await fleet(onFailure="Halt")
    world.edit(**edit)
    world.annotate(names.ROLLBACK_ANNOTATION, text)
    assert await world.run(60) == ["status", "InvalidRequest"]
    assert problem in world.status.rollback_request.problem
    world.edit(paused=False, args=["--new"])
    await world.settle()
    assert flags(world) == ["--new"] * 2
