"""The operator is killed before and after each write of a rollback."""

import itertools

import pytest

from glowplug_operator.api import names
from tests.unit.operator.policy.test_rollback import fleet, has_ended, rolled_back
from tests.unit.operator.world import TICK


@pytest.mark.parametrize("absence", [0, 7200], ids=["back at once", "away for hours"])
@pytest.mark.parametrize(("kind", "gpus"), [("failure", 3), ("failure", 2), ("request", 3), ("retry", 3)])
async def test_operator_that_is_killed_at_any_write_leaks_nothing_and_does_not_loop(kind, gpus, absence):
    for point in itertools.count():
        world = await (rolled_back() if kind == "retry" else fleet(gpus))
        if kind == "request":
            world.edit(args=["--new"])
            await world.settle()
        if kind == "failure":
            world.edit(args=["--broken"])
        else:
            world.annotate(names.ROLLBACK_ANNOTATION, "Retry" if kind == "retry" else "Rollback")
        world.kill_in = point
        await world.run(2 * TICK)
        await world.until(lambda: world.kill_in is None or has_ended(world))  # noqa: B023
        if world.kill_in is not None:
            break
        if absence:
            await world.run(60, operator=False)
            world.now += absence
        await world.run(2 * TICK)
        await world.until(lambda: has_ended(world))  # noqa: B023
        created = 2 if kind == "request" or gpus == 2 else 1
        assert world.created == created, point
        assert (world.fewest_ready, world.events.count("RolledBack") <= 1) == (gpus - 1, True), point
        assert await world.run(2 * TICK) == [], point
    assert point >= 12
