"""Specs with a port for each rank, and with the Rust front end."""

import pytest

from glowplug_agent.api.errors import InputError
from tests.unit.operator.manifests.test_pitfalls import engine, only_measures, vllm, warnings

MULTI_PORT = ["-dp", "4", "-dpl", "4", "--data-parallel-multi-port-external-lb"]


def test_multi_port_pod_is_warmed_and_warns_until_its_other_ports_are_declared():
    assert not only_measures(args=MULTI_PORT)
    assert engine(args=MULTI_PORT)["readinessProbe"] == engine()["readinessProbe"]
    [warning] = warnings(args=MULTI_PORT)
    assert warning.startswith("UnservedRanks: ")
    assert warnings(args=MULTI_PORT, **vllm(ports=[{"containerPort": 8001}])) == []
    assert warnings(args=[*MULTI_PORT, "--no-data-parallel-multi-port-external-lb"]) == []


@pytest.mark.parametrize("flag", ["--port=9477", "--data-parallel-supervisor-port=9480"])
def test_no_rank_or_supervisor_may_take_the_agents_port(flag):
    with pytest.raises(InputError, match="port 9480 is the agent's"):
        engine(args=[*MULTI_PORT, flag])


def test_vllm_rs_gets_a_warning_until_it_is_told_a_host():
    rust = vllm(command=["vllm-rs", "serve"])
    [warning] = warnings(**rust)
    assert warning.startswith("LoopbackHost: ")
    assert "--host 0.0.0.0" in warning
    assert warnings(args=["--host=0.0.0.0"], **rust) == []
