"""Drift is repaired under streaming traffic, with no lost request. The engine is simulated."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.census import Census, with_gpus
from tests.cluster.streams import Streams
from tests.cluster.workload import until
from tests.rigs.cluster import engines

# A leak is judged on a minute of samples.
PATIENCE_SECONDS = 300


def repairs(workload):
    return [(each["action"], each["cause"], each["state"]) for each in workload.get()["status"]["repairs"]]


def restarts(workload):
    return [pod["status"]["containerStatuses"][0]["restartCount"] for pod in workload.pods()]


def repaired(workload, cause):
    until(workload.is_ready, "the pods", pause=2)
    name = workload.pods()[0]["metadata"]["name"]

    def has_ended():
        status = workload.get()["status"]
        return status["repairs"] and status["repairs"][-1]["state"] != "Running"

    with Streams(workload, users=8) as streams:
        if cause == "Replace":
            workload.cluster.kubectl(
                "annotate", "vllmd", workload.name, f"glowplug.dev/repair=Replace/{name}"
            )
        else:
            workload.fault(name, cause)
        until(has_ended, "the repair", PATIENCE_SECONDS, pause=3)
        workload.wait("Drifting", "Steady", status="False")
        pods = workload.spec["replicas"]
        until(
            lambda: sum(each.startswith("pod/") for each in workload.leftovers()) == pods,
            "the drain",
            pause=2,
        )
    assert (streams.lost, streams.cold) == ([], [])
    assert streams.finished >= 8
    return workload, name


@pytest.fixture(scope="module")
def census(cluster):
    with Census(cluster) as census:
        yield census


@pytest.fixture(scope="module")
def results(cluster, workloads, census):
    cases = {
        "flush": (1, 1, "flush"),
        "leak": (2, 2, "leak"),
        "spare-gpu": (1, 2, "leak"),
        "no-spare-gpu": (2, 2, "Replace"),
    }
    policy = {
        "drift": {"action": "Replace", "forSeconds": 4, "maxGrowth": "64Mi"},
        "rollout": {"surgeWaitSeconds": 5},
    }
    with ThreadPoolExecutor(len(cases)) as pool:
        futures = {}
        for name, (replicas, gpus, cause) in cases.items():
            spec = with_gpus(cluster, name, gpus, engines.simulated()) | policy | {"replicas": replicas}
            futures[name] = pool.submit(repaired, workloads(name, spec), cause)
        yield futures


def test_flush_is_repaired_by_a_rewarm_in_the_service(cluster, census, results):
    workload, _ = results["flush"].result()
    assert repairs(workload) == [("Rewarm", "Flushed", "Succeeded")]
    assert (census.fewest_ready(workload), restarts(workload)) == (1, [0])
    assert [len(workload.events(reason)) for reason in ("Flushed", "Rewarm", "RepairSucceeded")] == [1, 1, 1]


def test_leak_leads_to_a_restart_in_place(cluster, census, results):
    workload, _ = results["leak"].result()
    assert repairs(workload) == [("Restart", "Leaking", "Succeeded")]
    assert (census.fewest_ready(workload), census.created(workload), restarts(workload)) == (1, 2, [1, 0])


def test_replace_never_lowers_the_number_of_ready_pods_when_a_gpu_is_spare(cluster, census, results):
    workload, old = results["spare-gpu"].result()
    assert repairs(workload) == [("Replace", "Leaking", "Succeeded")]
    assert (census.fewest_ready(workload), census.created(workload)) == (1, 2)
    assert workload.pod()["metadata"]["name"] == workload.get()["status"]["repairs"][0]["replacement"] != old


def test_replace_falls_back_to_a_restart_when_no_gpu_is_spare(cluster, census, results):
    workload, _ = results["no-spare-gpu"].result()
    assert repairs(workload) == [("Replace", "Requested", "Failed"), ("Restart", "Requested", "Succeeded")]
    assert (census.fewest_ready(workload), restarts(workload)) == (1, [1, 0])
    assert "no room for one more pod" in workload.warning("RepairFailed")
    assert workload.events("Unschedulable") == []
