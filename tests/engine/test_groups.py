"""Real CPU vLLM on two nodes over loopback, each under its own `glowplug run`."""

import psutil
import pytest

from tests.rigs.engine import FLOAT32, SMALL, Engine, free_port
from tests.rigs.paths import MODELS
from tests.rigs.require import require_engine

pytestmark = pytest.mark.slow


def node(folder, rank, flags):
    model = [str(MODELS / "tiny"), "--served-model-name", "m", "--max-model-len", "256", *SMALL, *FLOAT32]
    own = ["--nnodes", "2", "--node-rank", str(rank), *["--headless"] * rank]
    return Engine(folder / str(rank), "cpu", [*model, *flags, *own])


@pytest.mark.parametrize(
    ("size", "ranks"),
    [("-tp", [(0, 0, 0), (0, 1, 1)]), ("-dp", [(0, 0, 0), (1, 0, 1)])],
    ids=["tensor", "data"],
)
def test_leader_proves_the_other_nodes_ranks_and_is_unready_when_they_die(tmp_path, size, ranks):
    require_engine("cpu")
    ports = ["--master-port", str(free_port()), "--data-parallel-rpc-port", str(free_port())]
    leader, worker = nodes = [node(tmp_path, rank, [size, "2", *ports]) for rank in range(2)]
    for each in nodes:
        each.options += ["--group", ",".join(f"127.0.0.1:{it.agent_port}" for it in nodes)]
    with leader, worker:
        status = leader.wait_phase("Warm")
        assert status["warnings"] == []
        assert [(each["engine"], each["rank"], each["node"]) for each in status["workers"]] == ranks
        assert all(each["baseline"] and each["largestBatch"] == 8 for each in status["workers"])
        assert worker.status()["leader"] == "127.0.0.1"

        [process] = [it for it in psutil.Process(worker.process.pid).children(True) if "Worker" in it.name()]
        process.kill()
        leader.wait(lambda: leader.agent_get("/readyz")[0] != 200, "an unready leader", 60)
