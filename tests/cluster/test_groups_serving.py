"""Real CPU vLLM over two pods. The tests follow one resource, in this order, and print their seconds."""

import time

import pytest

from tests.cluster.groups import Groups
from tests.cluster.streams import Streams
from tests.cluster.workload import ENGINE_PATIENCE_SECONDS, until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import CommandError
from tests.rigs.paths import MODELS
from tests.rigs.require import require_engine

pytestmark = pytest.mark.slow

LEADER, WORKER = "real-0", "real-0-1"
RANKS = [(0, 0), (1, 1)]
HANG_SECONDS = 80
# In bfloat16, a sum that is split over two ranks may round to another token.
ARGS = [
    *("--max-model-len=512", "--kv-cache-memory-bytes=268435456", "--enforce-eager", "--max-num-seqs=8"),
    *("--dtype=float32", "--served-model-name=m"),
]
MODEL = {"model": str(MODELS / "tiny"), "args": ARGS}
QUESTION = {"model": "m", "prompt": "Hello there", "max_tokens": 16, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def group(cluster, operator, lws):
    require_engine("cpu")
    spec = {"nodes": 2, "args": [*ARGS, "-tp", "2"], "lifecycle": {"hangSeconds": HANG_SECONDS}}
    group, began = Groups(cluster, "real", engines.cpu_across_pods() | MODEL | spec), time.monotonic()
    group.apply()
    until(group.is_ready, "the group", ENGINE_PATIENCE_SECONDS, pause=2)
    print(f"Ready after {time.monotonic() - began:.0f} s.")
    yield group
    group.delete()


def answer(workload):
    return workload.post("/v1/completions", QUESTION)["choices"][0]["text"]


def pid_of(group, container, name):
    """The one process of the worker's container whose name starts so."""
    script = "grep -H . /proc/[0-9]*/comm 2>/dev/null || true"
    lines = group.cluster.kubectl("exec", WORKER, "-c", container, "--", "sh", "-c", script).splitlines()
    [pid] = (line.split("/")[2] for line in lines if line.partition(":")[2].startswith(name))
    return pid


def send(group, container, pid, signal):
    group.cluster.kubectl("exec", WORKER, "-c", container, "--", "sh", "-c", f"kill -{signal} {pid}")


def seconds_to_leave(group, signal):
    """Signals the rank in the worker pod. The time includes that of `kubectl exec`."""
    pid = pid_of(group, "vllm", "VLLM::Worker")
    assert group.endpoints() == [LEADER]
    began = time.monotonic()
    send(group, "vllm", pid, signal)
    until(lambda: not group.endpoints(), "the leader to leave the Service", pause=0.2)
    print(f"Out of the Service {time.monotonic() - began:.1f} s after SIG{signal}.")
    return time.monotonic() - began


def assert_warm(group):
    agent = group.agent_of(LEADER)
    assert (agent["phase"], agent["warnings"], agent["pluginErrors"]) == ("Warm", [], [])
    assert group.condition("Ready")["reason"] == "Warm"
    assert group.ranks(LEADER) == RANKS
    assert all(worker["baseline"] for worker in agent["workers"])


def assert_comes_back(group, old, said):
    began = time.monotonic()
    group.wait_whole(old.values(), ENGINE_PATIENCE_SECONDS)
    print(f"A new group served {time.monotonic() - began:.0f} s later.")
    assert_warm(group)
    assert answer(group) == said


def test_group_is_ready_with_both_ranks_and_no_warning(cluster, group):
    group.wait_whole()
    assert_warm(group)
    worker = group.agent_of(WORKER)
    assert (worker["phase"], worker["warnings"]) == ("Observing", [])
    assert worker["leader"].startswith(f"{LEADER}.")
    assert group.get()["status"]["replicas"] == 1
    fields = f"involvedObject.uid={group.get()['metadata']['uid']},type=Warning"
    assert cluster.read("/api/v1/namespaces/default/events", fieldSelector=fields)["items"] == []


def test_group_answers_as_one_node_does(group, workloads):
    single = workloads("single", engines.cpu() | MODEL)
    until(single.is_ready, "the single pod", ENGINE_PATIENCE_SECONDS, pause=2)
    assert answer(group) == answer(single) != ""
    single.delete()
    until(lambda: not single.leftovers(), "the single pod to go", pause=2)


def test_death_of_a_workers_agent_restarts_nothing(group):
    def reports():
        workers = group.agent_of(LEADER)["workers"]
        return any(worker["rank"] == 1 and worker["ageSeconds"] < 2 for worker in workers)

    def is_back():
        assert group.endpoints() == [LEADER]
        try:
            return group.agent_of(WORKER)["phase"] == "Observing" and reports()
        except CommandError:
            return False

    pods, boot = group.wait_whole(), group.agent_of(LEADER)["boot"]
    pid, began = pid_of(group, "glowplug", "glowplug"), time.monotonic()
    send(group, "glowplug", pid, "KILL")
    until(is_back, "rank 1 to report again")
    print(f"Rank 1 reported again after {time.monotonic() - began:.1f} s.")
    # Longer than any of the leader's waits for a silent node.
    while time.monotonic() - began < HANG_SECONDS / 2:
        assert group.endpoints() == [LEADER]
        time.sleep(0.3)
    assert reports()
    assert pid_of(group, "glowplug", "glowplug") != pid
    assert (group.uids(), group.agent_of(LEADER)["boot"]) == (pods, boot)
    for status in (pod["status"] for pod in group.pods()):
        assert not any(
            it["restartCount"] for it in status["initContainerStatuses"] + status["containerStatuses"]
        )
    assert_warm(group)


def test_leader_leaves_within_ten_seconds_of_an_idle_workers_death_and_the_group_comes_back(group):
    old, said = group.wait_whole(), answer(group)
    seconds = seconds_to_leave(group, "KILL")
    assert_comes_back(group, old, said)
    assert seconds <= 10


def test_leader_leaves_within_a_quarter_of_hang_seconds_of_a_workers_freeze_and_the_group_comes_back(group):
    old, said = group.wait_whole(), answer(group)
    with Streams(group, users=2, model="m"):
        seconds = seconds_to_leave(group, "STOP")
    assert_comes_back(group, old, said)
    assert seconds <= HANG_SECONDS / 4
