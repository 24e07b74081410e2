"""When resources are reconciled."""

import asyncio

import pytest

from glowplug_operator.api import names
from glowplug_operator.controller import workqueue
from glowplug_operator.controller.workqueue import CATCH_UP_WIDTH, Controller
from glowplug_operator.kube.cache import Cache, Owner
from glowplug_operator.kube.client import ClusterError
from glowplug_operator.telemetry import metrics


def resource(name, version=1, observed=1, namespace="ns"):
    metadata = {"namespace": namespace, "name": name, "resourceVersion": str(version), "generation": 1}
    return {"metadata": metadata, "status": {"observedGeneration": observed}}


def value(name, **labels):
    return metrics.REGISTRY.get_sample_value(f"glowplug_operator_{name}", labels)


async def until(check):
    while not check():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


class FakeReconciler:
    is_blocked = has_pods_on_the_way = False
    written_version = "7"

    def __init__(self, term, name):
        self.term, self.name = term, name

    async def gather(self):
        self.term.gathered.append(self.name)
        if self.name.startswith("stuck"):
            await asyncio.Event().wait()
        if self.name == "broken":
            raise KeyError("a bug")
        return self.term.cache.get(names.KIND, "ns", self.name) is not None

    async def report(self, _now):
        metrics.show("ns", self.name, {"Leaking": 1}, exhausted=False)


class Term:
    def __init__(self, scopes=((names.KIND, None),), **options):
        self.forbidden = set()
        self.cache, self.listed, self.gathered, self.outages = Cache(), [], [], 0
        self.controller = Controller(
            self,
            self.cache,
            scopes,
            lambda owner: FakeReconciler(self, owner.name),
            scrape_seconds=600,
            **options,
        )

    async def refresh(self, kind, namespace, tell):
        if (kind, namespace) in self.forbidden:
            raise ClusterError(403, "forbidden")
        if self.outages:
            self.outages -= 1
            raise ClusterError(0, "away")
        for raw in self.listed if kind == names.KIND else ():
            for owner in self.cache.put(kind, raw):
                tell(owner)

    def start(self, *resources):
        self.listed = resources
        self.task = asyncio.create_task(self.controller.run())

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])
        assert self.task.cancelled()


@pytest.fixture
async def term(monkeypatch):
    for name in ("SETTLE_SECONDS", "LIST_RETRY_SECONDS"):
        monkeypatch.setattr(workqueue, name, 0)
    term = Term()
    yield term
    await term.stop()


async def test_nothing_is_decided_before_the_cache_is_filled(term):
    term.outages = 10**9
    term.start(resource("a"))
    await until(lambda: term.outages < 10**9)
    term.controller.seen(names.KIND, "ADDED", resource("b"))
    await until(lambda: term.outages < 10**9 - 20)
    assert term.gathered == []
    term.outages = 0
    await until(lambda: sorted(term.gathered) == ["a", "b"])


async def test_namespace_that_cannot_be_read_whole_is_left_alone_and_holds_up_no_other(monkeypatch, caplog):
    monkeypatch.setattr(workqueue, "LIST_RETRY_SECONDS", 0.001)
    term = Term([(kind, namespace) for kind in (names.KIND, "Pod") for namespace in ("barred", "ns")])
    term.forbidden = {("Pod", "barred")}
    term.start(resource("a"), resource("b", namespace="barred"))
    await until(lambda: term.gathered)
    term.controller.seen(names.KIND, "MODIFIED", resource("b", 2, namespace="barred"))
    term.controller.seen(names.KIND, "MODIFIED", resource("a", 3))
    await until(lambda: len(term.gathered) > 1)
    assert term.gathered == ["a", "a"]
    term.forbidden = set()
    await until(lambda: "b" in term.gathered)
    await term.stop()
    assert caplog.messages == ["Cannot list each Pod in barred yet: forbidden"]


async def test_scope_whose_watch_never_starts_is_listed_anyway(monkeypatch):
    monkeypatch.setattr(workqueue, "LIST_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(workqueue, "WATCH_START_SECONDS", 0.01)
    term = Term(watches_started=False)
    term.start(resource("a"))
    await until(lambda: term.gathered)
    await term.stop()
    assert term.gathered == ["a"]


async def test_edited_resources_come_first_and_a_fresh_change_passes_the_backlog(term):
    term.start(*(resource(f"stuck-{n}") for n in range(30)), resource("edited", observed=0))
    await until(lambda: len(term.gathered) == CATCH_UP_WIDTH + 1)
    assert term.gathered[0] == "edited"
    assert value("queue_depth") == 30
    term.controller.seen(names.KIND, "ADDED", resource("new"))
    await until(lambda: "new" in term.gathered)


async def test_echo_of_our_status_gives_no_reconcile_but_a_change_that_it_covered_does(term):
    term.start(resource("a"), resource("b"))
    await until(lambda: len(term.gathered) == 2)
    for name in "ab":
        term.cache.put(names.KIND, resource(name, 7))
    term.controller.seen(names.KIND, "MODIFIED", resource("a", 7))
    term.controller.seen(names.KIND, "MODIFIED", resource("b", 6))
    await until(lambda: len(term.gathered) > 2)
    assert term.gathered[2:] == ["b"]


async def test_watch_that_starts_afresh_is_followed_by_a_list(term):
    term.start(resource("a"))
    await until(lambda: term.gathered)
    term.listed = [resource("a"), resource("missed")]
    term.controller.interrupted((names.KIND, None))
    await until(lambda: term.gathered == ["a", "missed"])


async def test_bug_in_one_resource_is_counted_and_stops_no_other(term):
    errors = value("reconcile_errors_total")
    term.start(resource("broken"), resource("sound"))
    await until(lambda: "sound" in term.gathered and value("reconcile_errors_total") > errors)
    assert value("queue_depth") == 1


async def test_series_go_with_their_resource_and_all_go_with_the_term(term):
    def leaking(name):
        return value("verdicts", namespace="ns", deployment=name, verdict="Leaking")

    before = asyncio.all_tasks()
    term.start(resource("a"), resource("b"), resource("stuck"))
    await until(lambda: leaking("a") and leaking("b"))
    term.controller.seen(names.KIND, "DELETED", resource("a", 2))
    await until(lambda: leaking("a") is None)
    assert (leaking("b"), value("leader"), list(term.controller.turns)) == (1, 1, [Owner("ns", "stuck")])

    await term.stop()
    assert (leaking("b"), value("leader"), value("queue_depth")) == (None, 0, 0)
    assert asyncio.all_tasks() == before


def test_resources_found_together_spread_over_the_interval_and_then_keep_to_it():
    firsts = [workqueue.next_reconcile(1003, 10, phase / 100) for phase in range(100)]
    assert [sum(int(at) == second for at in firsts) for second in range(1004, 1013)] == [10] * 9
    for late in (-0.001, 0, 4):
        assert workqueue.next_reconcile(firsts[25] + late, 10, 0.25) == pytest.approx(firsts[25] + 10)


def child(name, version):
    raw = resource(name, version)
    return {"metadata": raw["metadata"] | {"labels": {names.NAME_LABEL: name}}}


async def test_event_that_our_own_write_has_passed_gives_no_reconcile_but_that_of_the_write_does(term):
    term.start(resource("a"), resource("b"))
    await until(lambda: len(term.gathered) == 2)
    for name, seen in (("a", 8), ("b", 9)):
        term.cache.put("Deployment", child(name, 9))
        term.controller.seen("Deployment", "MODIFIED", child(name, seen))
    await until(lambda: len(term.gathered) > 2)
    assert term.gathered[2:] == ["b"]


async def test_edit_passes_a_storm_of_events(term, monkeypatch):
    for name in ("SETTLE_SECONDS_EACH", "MAX_SETTLE_SECONDS"):
        monkeypatch.setattr(workqueue, name, 600)
    term.start(resource("a"), resource("b"))
    await until(lambda: len(term.gathered) == 2)
    for name in "ab":
        term.controller.seen("Deployment", "ADDED", child(name, 2))
    await asyncio.sleep(0.05)
    term.controller.seen(names.KIND, "MODIFIED", resource("b", version=3))
    await until(lambda: len(term.gathered) > 2)
    assert term.gathered[2:] == ["b"]


async def test_edit_passes_the_queued_reconciles(term, monkeypatch):
    monkeypatch.setattr(workqueue, "SETTLE_SECONDS_EACH", 0)
    monkeypatch.setattr(workqueue, "SETTLE_SECONDS", 0)
    term.start(*(resource(str(number)) for number in range(100)))
    await until(lambda: len(term.gathered) == 100)
    term.gathered.clear()
    for number in range(100):
        term.controller.seen("Deployment", "ADDED", child(str(number), 2))
    while not term.gathered:  # noqa: ASYNC110
        await asyncio.sleep(0)
    term.controller.seen(names.KIND, "MODIFIED", resource("99", version=3))
    await until(lambda: len(term.gathered) == 100)
    assert term.gathered.index("99") < 10
