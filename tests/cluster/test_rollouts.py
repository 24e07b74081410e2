"""No rollout hangs for want of a GPU, a bad one is rolled back, and no budget blocks a drain for ever."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import bad_releases
from tests.cluster.census import Census, with_gpus
from tests.cluster.streams import Streams
from tests.cluster.workload import until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import CommandError
from tests.rigs.engine import GLOWPLUG

EDIT = [{"name": "EDITED", "value": "1"}]
QUOTA = {
    "apiVersion": "v1",
    "kind": "ResourceQuota",
    "metadata": {"name": "two-pods"},
    "spec": {"hard": {"requests.example.com/quota": "2"}},
}


def names(workload):
    return {pod["metadata"]["name"] for pod in workload.pods()}


def ready(workload):
    until(
        lambda: workload.condition("Ready").get("status") == "True", f"{workload.name} to be Ready", pause=2
    )
    return names(workload)


def wait(workload, reason):
    def reached():
        found = workload.condition("Stalled")
        return (found.get("status"), found.get("reason")) == ("True", reason) and found["message"]

    return until(reached, f"{workload.name} to stall with {reason}", pause=2)


def may_evict(workload, name, *, really=False):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/default/pods/{name}/eviction{'' if really else '?dryRun=All'}"
    try:
        workload.cluster.kubectl("create", "--raw", path, "-f", "-", text=json.dumps(body))
    except CommandError as error:
        if "disruption budget" not in str(error):
            raise
        return False
    return True


def roll(workload):
    old = ready(workload)
    with Streams(workload) as streams:
        workload.apply(env=EDIT)
        assert not old & ready(workload)
    assert (streams.lost, streams.cold) == ([], [])


def restart_with_kubectl(workload):
    old = ready(workload)
    workload.cluster.kubectl("rollout", "restart", "deployment", workload.name)
    until(lambda: names(workload) != old, "the new pod")
    workload.cluster.kubectl("rollout", "status", "deployment", workload.name, "--timeout=3m")
    assert not old & ready(workload)


def roll_the_only_pod(workload):
    old = ready(workload)
    workload.apply(env=EDIT, rollout={"strategy": "Surge", "surgeWaitSeconds": 0})
    assert "Surge needs room for one more pod" in wait(workload, "Unschedulable")
    workload.apply(rollout={"strategy": "Auto", "surgeWaitSeconds": 0})
    assert "spec.rollout.strategy to ReplaceFirst" in wait(workload, "NeedsReplaceFirst")
    assert set(workload.endpoints()) == old
    workload.apply(rollout={"strategy": "ReplaceFirst"})
    assert not old & ready(workload)


def roll_a_bad_version(workload):
    old = ready(workload)
    with Streams(workload) as streams:
        workload.apply(args=["--crash=bad version"])
        wait(workload, "Crashing")
    assert streams.lost == []
    assert set(workload.endpoints()) < old


def release_a_wrong_answer(workload):
    workload.seen = bad_releases.release(workload, bad_releases.BAD["answer"][0])


def release_a_slow_version(workload):
    workload.seen = bad_releases.release(workload, bad_releases.BAD["slow"][0])
    old = names(workload)
    workload.cluster.kubectl("rollout", "undo", "deployment", workload.name)
    assert "`glowplug rollback slow -n default`" in workload.warning("EditUndone")
    workload.apply(args=bad_releases.SOUND)
    assert ready(workload) == old


def roll_back_by_hand(workload):
    ready(workload)
    [first] = bad_releases.hashes(workload).values()
    workload.apply(env=EDIT)
    until(lambda: workload.events("Released"), "the second version", pause=2)
    workload.cluster.run(GLOWPLUG, "rollback", workload.name)
    assert bad_releases.is_back(workload, first)
    workload.cluster.run(GLOWPLUG, "repair", workload.name, "--action=Rewarm")


def drain(workload):
    """Once the first pod is evicted, its successor finds no GPU, as on a cordoned node."""
    first, second = ready(workload)
    with_gpus(workload.cluster, workload.name, 1, engines.simulated())
    until(lambda: may_evict(workload, first, really=True), "the first eviction")
    assert not may_evict(workload, second)
    [pending] = until(lambda: names(workload) - {first, second}, "the successor")
    assert may_evict(workload, pending)
    workload.apply(disruptionBudget={"waitSeconds": 5})
    until(lambda: may_evict(workload, second), "the budget to give way", pause=2)
    # The status is written after the budget.
    assert until(lambda: workload.get()["status"].get("overdueReplicas"), "the status") == 1


@pytest.fixture(scope="module")
def census(cluster):
    with Census(cluster) as census:
        yield census


@pytest.fixture(scope="module")
def results(cluster, workloads, census):
    # What is done, the replicas and the GPUs.
    cases = {
        "restarted": (restart_with_kubectl, 1, 2),
        "full": (roll, 2, 2),
        "quota": (roll, 2, 3),
        "only-pod": (roll_the_only_pod, 1, 1),
        "bad-version": (roll_a_bad_version, 2, 2),
        "drained": (drain, 2, 2),
        "by-hand": (roll_back_by_hand, 1, 2),
        "wrong": (release_a_wrong_answer, 2, 2),
        "slow": (release_a_slow_version, 1, 2),
    }

    def play(workload, act):
        act(workload)
        return workload

    cluster.apply(QUOTA)
    until(lambda: cluster.get("resourcequota", "two-pods")["status"].get("used"), "the quota to be counted")
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = {}
        for name, (act, replicas, gpus) in cases.items():
            spec = {"replicas": replicas, "rollout": {"surgeWaitSeconds": 3}}
            if name in ("wrong", "slow"):
                spec = bad_releases.sound_spec(cluster, name, gpus) | {"replicas": replicas}
            workload = workloads(name, with_gpus(cluster, name, gpus, engines.simulated()) | spec)
            futures[name] = pool.submit(play, workload, act)
        yield futures


def test_rollout_surges_when_a_gpu_is_spare_also_for_kubectl_rollout_restart(cluster, census, results):
    workload = results["restarted"].result()
    assert (census.fewest_ready(workload), census.created(workload)) == (1, 2)
    assert workload.get()["status"]["updatedReplicas"] == 1


def test_only_replica_can_be_evicted(cluster, results):
    workload = results["restarted"].result()
    until(lambda: may_evict(workload, workload.pod()["metadata"]["name"]), "the budget to allow it")


@pytest.mark.parametrize("lack", ["full", "quota"])
def test_auto_replaces_one_pod_at_a_time_when_there_is_no_room(cluster, census, results, lack):
    workload = results[lack].result()
    assert (census.fewest_ready(workload), len(workload.events("ReplacingFirst"))) == (1, 1)
    assert workload.events("Unschedulable") + workload.events("PodRefused") == []

    def surges():
        return cluster.get("deployment", lack)["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0

    until(surges, "the next rollout to be a surge again")


def test_only_pod_is_taken_down_only_under_replace_first(cluster, census, results):
    assert census.created(results["only-pod"].result()) == 2


def test_version_that_fails_to_start_stops_the_rollout_and_the_other_old_pod_serves(cluster, census, results):
    workload = results["bad-version"].result()
    assert (census.fewest_ready(workload), census.created(workload)) == (1, 3)


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [("wrong", "WarmupFailed", 'its answer is "Lyon"'), ("slow", "TooSlow", "slower")],
)
def test_bad_release_is_rolled_back_and_no_user_meets_it(cluster, census, results, name, cause, words):
    workload = results[name].result()
    seen = workload.seen
    assert (seen.rollback["cause"], seen.lost, seen.strangers) == (cause, [], set())
    assert (census.fewest_ready(workload), seen.kept) == (1, 1)
    assert words in workload.warning("RolledBack")


def test_commands_roll_back_a_warm_version_and_repair_its_pod(cluster, census, results):
    workload = results["by-hand"].result()
    assert (census.fewest_ready(workload), census.created(workload)) == (1, 3)
    assert [each["state"] for each in workload.get()["status"]["repairs"]] == ["Succeeded"]
    assert workload.get()["spec"]["env"] == EDIT


def test_budget_paces_a_drain_and_gives_way_when_a_pod_does_not_come_back(cluster, results):
    assert cluster.get("pdb", results["drained"].result().name)["spec"]["maxUnavailable"] == 2
