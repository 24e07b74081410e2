"""A status that a released operator stored is understood, and no decision depends on a message's words."""

from pathlib import Path

import pytest
import yaml

from glowplug_operator.api import names
from glowplug_operator.api.types import Condition, Subject
from tests.unit.operator.world import World

STORED = Path(__file__).with_name("cec6b2f_drifting_status.yaml").read_text()


def drifting(status):
    return next(each for each in status["conditions"] if each["type"] == "Drifting")


@pytest.fixture
async def world():
    world = await World(replicas=2, drift={"forSeconds": 10}).settle()
    world.alive[1].faults.add("flush")
    await world.run(60)
    world.events.clear()
    world.restart_operator()
    return world


async def test_upgraded_operator_keeps_a_stored_verdict_and_announces_nothing(world):
    world.objects[names.KIND]["status"] = yaml.safe_load(STORED)
    # The one write adds the record of the release.
    assert await world.run(60) == ["status"]
    assert world.status.condition("Drifting").subject == Subject(pod="m-2", engine=0, rank=0)


async def test_verdict_survives_a_restart_and_gets_no_second_event_whatever_its_message_says(world):
    drifting(world.objects[names.KIND]["status"])["message"] = "Said in other words."
    await world.reconcile()
    assert (world.reason("Drifting"), world.events) == ("Flushed", [])


@pytest.mark.parametrize(
    ("status", "message", "subject"),
    [
        ("True", "Pod a.b-1, engine 2, rank 11: emptied.", Subject(pod="a.b-1", engine=2, rank=11)),
        ("True", "Pod a, container vllm: host memory is at 8 MiB.", Subject(pod="a")),
        ("True", "Something else.", None),
        ("False", "Pod a, engine 0, rank 0: reserved memory rose.", None),
    ],
)
def test_condition_with_no_subject_gets_it_from_the_released_wording(status, message, subject):
    stored = drifting(yaml.safe_load(STORED)) | {"status": status, "message": message}
    assert Condition.model_validate(stored).subject == subject


async def test_outdated_crd_is_remembered_by_its_reason():
    world = await World(replicas=2, drift={"forSeconds": 0, "action": "Rewarm"}).settle()
    world.objects[names.KIND]["status"]["warnings"] = [{"reason": "CRDOutdated", "message": "Other words."}]
    world.alive[0].faults.add("flush")
    world.restart_operator()
    await world.reconcile()
    assert (world.reason("Repairing"), world.status.repairs) == ("CRDOutdated", [])
