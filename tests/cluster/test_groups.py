"""A group of pods keeps the promises of a single pod. The engine is simulated, and so is LeaderWorkerSet."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import bad_releases
from tests.cluster.groups import Groups, LeaderCensus
from tests.cluster.injected import GLOWPLUG
from tests.cluster.streams import Streams
from tests.cluster.test_caches import is_ready, offer_of, started
from tests.cluster.test_repairs import repairs
from tests.cluster.test_rollouts import EDIT, may_evict, wait
from tests.cluster.workload import until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import OPERATOR_NAMESPACE, REPOSITORY, TAG, CommandError

pytestmark = pytest.mark.slow

ROLLOUT_SECONDS = 400


def groups(cluster, name, **spec):
    made = Groups(cluster, name, engines.simulated() | {"nodes": 2} | spec)
    made.apply()
    return made


def test_resource_waits_for_the_crd_and_holds_up_no_other(cluster, workloads, request):
    """It comes first, since the others install the CRD."""

    def operator_runs():
        pods = cluster.get("pods", "-n", OPERATOR_NAMESPACE)["items"]
        return [each["containerID"] for pod in pods for each in pod["status"]["containerStatuses"]]

    before, early = operator_runs(), groups(cluster, "early")
    assert "LeaderWorkerSet" in wait(early, "LeaderWorkerSetMissing")
    single = workloads("single", engines.simulated())
    until(single.is_ready, "the ordinary resource")
    request.getfixturevalue("lws")
    began = time.monotonic()
    early.wait_whole()
    print(f"Ready {time.monotonic() - began:.0f} s after the CRD came.")
    assert operator_runs() == before
    for workload in (early, single):
        workload.delete()
        until(lambda: not workload.leftovers(), "the children to go", pause=2)  # noqa: B023


@pytest.mark.parametrize(("before", "after"), [(None, 2), (1, 2), (2, 1), (2, None)])
def test_change_between_one_node_and_several_is_refused_at_apply(cluster, workloads, before, after):
    spec = engines.simulated() | {"replicas": 0, "nodes": before}
    workload = workloads(f"from-{before}-to-{after}".lower(), spec)
    with pytest.raises(CommandError, match="nodes cannot change between 1 and more"):
        workload.apply(nodes=after)
    workload.delete()


@pytest.mark.usefixtures("lws")
def test_injected_leader_worker_set_is_ready_with_both_ranks(cluster):
    def template(*more):
        spec = engines.simulated()
        place = ["--nnodes=2", "--node-rank=$(LWS_WORKER_INDEX)", "--master-addr=$(LWS_LEADER_ADDRESS)"]
        container = spec["podTemplate"]["spec"]["containers"][0]
        container |= {"image": spec["image"], "args": [spec["model"], *place, *more]}
        return spec["podTemplate"] | {"metadata": {"labels": {"app": "own"}}}

    group = {"size": 2, "leaderTemplate": template(), "workerTemplate": template("--headless")}
    plain = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    plain |= {"metadata": {"name": "own"}, "spec": {"leaderWorkerTemplate": group}}
    command = [GLOWPLUG, "inject", f"--agent-image={REPOSITORY}:{TAG}", "-c", "vllm", "-"]
    manifest = subprocess.check_output(command, input=json.dumps(plain, indent=2), text=True)
    cluster.kubectl("apply", "-f", "-", text=manifest)
    own = Groups(cluster, "own", {})
    own.selector = "app=own"
    until(lambda: sum(map(is_ready, own.pods())) == 2, "both pods")
    leader = own.agent_of("own-0")
    assert (leader["phase"], leader["warnings"], own.ranks("own-0")) == ("Warm", [], [(0, 0), (1, 1)])
    assert all(worker["arena"] for worker in leader["workers"])
    cluster.kubectl("delete", "-f", "-", text=manifest)


def flush_on_a_worker_is_named_by_pod_and_rank_and_a_rewarm_mends_it(workload):
    old, worker = workload.uids(), f"{workload.name}-1-1"
    workload.fault(worker, "flush")
    message = workload.wait("Drifting", "Flushed")["message"]
    assert worker in message
    assert "rank 1" in message
    workload.apply(drift={"action": "Rewarm", "forSeconds": 4})
    until(lambda: repairs(workload) == [("Rewarm", "Flushed", "Succeeded")], "the Rewarm", pause=2)
    workload.wait("Drifting", "Steady", status="False")
    assert workload.uids() == old
    return 2


def rollout_and_requested_rollback_cut_no_stream(workload):
    old, [first] = workload.uids(), set(bad_releases.hashes(workload).values())
    until(lambda: workload.get()["status"].get("releases"), "the first version")
    workload.apply(env=EDIT)
    workload.wait_whole(old.values(), ROLLOUT_SECONDS)
    until(lambda: workload.events("Released"), "the second version", pause=2)
    workload.cluster.run(GLOWPLUG, "rollback", workload.name, f"--timeout={ROLLOUT_SECONDS}s")
    until(lambda: bad_releases.is_back(workload, first), "the rollback", pause=2)
    # The resource is not Ready while its spec is held back.
    leaders = [f"{workload.name}-{group}" for group in (0, 1)]
    until(lambda: sorted(workload.endpoints()) == leaders, "the extra group to go", pause=2)
    return 2


def rollout_with_no_spare_gpu_completes(workload):
    old = workload.uids()
    workload.apply(env=EDIT)
    workload.wait_whole(old.values(), ROLLOUT_SECONDS)
    assert len(workload.events("ReplacingFirst")) == 1
    return 1


def version_that_crashes_is_rolled_back(workload):
    old, [good] = workload.uids(), set(bad_releases.hashes(workload).values())
    until(lambda: workload.get()["status"].get("releases"), "the sound version")
    workload.apply(args=["--crash=bad version"], rollout={"onFailure": "Rollback"})
    until(lambda: bad_releases.is_back(workload, good), "the rollback", ROLLOUT_SECONDS, pause=2)
    assert workload.get()["status"]["rollback"]["cause"] == "Crashing"
    until(lambda: len(workload.pods()) == len(old), "the extra group to go", pause=2)
    return 2


def version_that_crashes_halts_with_its_cause(workload):
    old = workload.uids()
    workload.apply(args=["--crash=CUDA out of memory"], rollout={"onFailure": "Halt"})
    assert "--max-model-len" in wait(workload, "OutOfGPUMemory")
    # The failed group is made again and again, and its new pods have no history.
    for _ in range(15):
        assert workload.condition("Stalled")["reason"] == "OutOfGPUMemory"
        time.sleep(2)
    assert old.items() <= workload.uids().items()
    return 2


def eviction_of_a_worker_drains_its_group_and_the_budget_keeps_the_other(workload):
    old, name = workload.uids(), workload.name
    until(lambda: may_evict(workload, f"{name}-0-1", really=True), "the eviction")
    assert not may_evict(workload, f"{name}-1")
    assert not may_evict(workload, f"{name}-1-1")
    new = workload.wait_whole([old[f"{name}-0"], old[f"{name}-0-1"]])
    assert {pod for pod in old if old[pod] == new[pod]} == {f"{name}-1", f"{name}-1-1"}
    until(lambda: may_evict(workload, f"{name}-1-1"), "the budget to allow the next")
    return 1


def requested_restart_remakes_one_group(workload):
    old, name = workload.uids(), workload.name
    workload.cluster.kubectl("annotate", "vllmd", name, f"glowplug.dev/repair=Restart/{name}-0")
    until(lambda: [it for it in repairs(workload) if it[2] != "Running"], "the Restart", pause=2)
    assert repairs(workload) == [("Restart", "Requested", "Succeeded")]
    new = workload.wait_whole()
    assert {pod for pod in old if old[pod] == new[pod]} == {f"{name}-1", f"{name}-1-1"}
    return 1


def new_group_takes_its_caches_rank_by_rank(workload):
    cluster, name = workload.cluster, workload.name
    for pod in workload.pods():
        offer_of(cluster, pod)
    workload.apply(replicas=2)
    workload.wait_whole()
    for node in ("", "-1"):
        new, donor = started(cluster, workload.named()[f"{name}-1{node}"]), f"{name}-0{node}"
        assert (new.caches["donors"], new.kernels["kernel"]) == ([donor], donor)
    assert workload.get()["status"]["replicas"] == 2


# Each one's resource and its own part of the spec. Each returns the fewest groups that may serve meanwhile.
SCENARIOS = {
    rollout_and_requested_rollback_cut_no_stream: ("rolled", {}),
    rollout_with_no_spare_gpu_completes: ("full", {"gpus": 1, "rollout": {"surgeWaitSeconds": 3}}),
    version_that_crashes_is_rolled_back: ("back", {}),
    flush_on_a_worker_is_named_by_pod_and_rank_and_a_rewarm_mends_it: (
        "flush",
        {"drift": {"action": "Report", "forSeconds": 4}},
    ),
    version_that_crashes_halts_with_its_cause: ("halted", {}),
    eviction_of_a_worker_drains_its_group_and_the_budget_keeps_the_other: ("evicted", {}),
    requested_restart_remakes_one_group: ("restarted", {}),
    new_group_takes_its_caches_rank_by_rank: ("scaled", {"replicas": 1}),
}


def play(cluster, census, scenario):
    name, spec = SCENARIOS[scenario]
    workload = groups(cluster, name, **{"replicas": 2} | spec)
    workload.wait_whole()
    with Streams(workload) as streams:
        began = time.monotonic()
        fewest = scenario(workload)
        seconds = time.monotonic() - began
    assert (streams.lost, streams.cold) == ([], [])
    assert fewest is None or census.fewest_ready(workload) >= fewest
    workload.delete()
    return f"{seconds:.0f} s, with {streams.finished} streams and none cut."


@pytest.fixture(scope="module")
def results(cluster, operator, lws, request):
    """Plays the chosen scenarios, as many side by side as two cores can take."""
    chosen = [
        item.callspec.params.get("scenario") for item in request.session.items if hasattr(item, "callspec")
    ]
    cluster.give_gpus(4)
    with LeaderCensus(cluster) as census, ThreadPoolExecutor(3) as pool:
        yield {each: pool.submit(play, cluster, census, each) for each in SCENARIOS if each in chosen}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_under_streaming_traffic(cluster, results, scenario):
    print(results[scenario].result())
