"""glowplug's disruption budget gives way to the user's own."""

import asyncio

import pytest

from glowplug_operator.controller import pdb
from glowplug_operator.kube.cluster import ClusterError
from tests.unit.operator.world import World

BUDGET = "PodDisruptionBudget"
THEIRS = {"metadata": {"name": "theirs"}, "spec": {"selector": {"matchLabels": {"glowplug.dev/name": "m"}}}}


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator} | ({"values": values} if values else {})]}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, False),
        ({}, True),
        ({"matchLabels": {"a": "1"}}, True),
        ({"matchLabels": {"a": "1", "b": "2"}}, False),
        (term("a", "In", "1", "2"), True),
        (term("b", "In", "1"), False),
        (term("a", "NotIn", "1"), False),
        (term("b", "NotIn", "1"), True),
        (term("a", "Exists"), True),
        (term("a", "DoesNotExist") | {"matchLabels": {"a": "1"}}, False),
        (term("b", "DoesNotExist"), True),
    ],
)
def test_selector_is_read_as_kubernetes_reads_it(selector, expected):
    assert pdb.selects(selector, {"a": "1"}) == expected


async def test_ours_covers_no_pod_for_as_long_as_theirs_does(monkeypatch):
    monkeypatch.setattr(pdb, "LIST_SECONDS", 0)
    world = World()
    await world.settle()
    world.other_budgets = [THEIRS]
    await world.run(20)
    assert "selector" not in world.objects[BUDGET]["spec"]
    assert [(each.reason, "theirs covers" in each.message) for each in world.status.warnings] == [
        ("BudgetOverlaps", True)
    ]
    world.restart_operator()
    assert await world.run(20) == []
    world.other_budgets = []
    await world.run(20)
    assert ("selector" in world.objects[BUDGET]["spec"], world.status.warnings) == (True, [])


async def test_namespace_is_listed_once_for_all_and_an_outage_changes_nothing(monkeypatch):
    asked = []

    class Cluster:
        async def find(self, *_, **__):
            asked.append(1)
            if len(asked) > 1:
                raise ClusterError(0, "away")
            return [THEIRS]

    others, labels = pdb.OtherBudgets(Cluster()), {"glowplug.dev/name": "m"}
    assert await asyncio.gather(*(others.covering("ns", [labels]) for _ in range(5))) == ["theirs"] * 5
    assert len(asked) == 1
    monkeypatch.setattr(pdb, "LIST_SECONDS", 0)
    assert (await others.covering("ns", [labels]), len(asked)) == ("theirs", 2)
    # With no list to go by, "none" would put the pods back in two budgets.
    with pytest.raises(ClusterError):
        await others.covering("another", [labels])


@pytest.mark.parametrize(("name", "warnings"), [("m", []), ("a-copy", ["BudgetOverlaps"])])
async def test_copy_of_ours_overlaps_and_ours_does_not(monkeypatch, name, warnings):
    monkeypatch.setattr(pdb, "LIST_SECONDS", 0)
    world = World()
    await world.settle()
    ours = world.objects[BUDGET]
    world.other_budgets = [ours | {"metadata": ours["metadata"] | {"name": name}}]
    await world.run(10)
    assert [each.reason for each in world.status.warnings] == warnings


async def test_label_that_only_the_pods_have_counts_and_a_paused_resource_says_what_waits(monkeypatch):
    monkeypatch.setattr(pdb, "LIST_SECONDS", 0)
    world = World()
    await world.settle()
    world.edit(paused=True)
    world.other_budgets = [THEIRS | {"spec": {"selector": term("pod-template-hash", "Exists")}}]
    await world.run(10)
    assert "selector" in world.objects[BUDGET]["spec"]
    assert "only while spec.paused is false" in world.status.warnings[0].message
