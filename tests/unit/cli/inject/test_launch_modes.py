"""Injecting a vLLM that has a port for each rank, or the Rust front end."""

import json

import pytest

from tests.unit.cli.inject import manifests as m

MULTI_PORT = "vllm serve m -dp 4 -dpl 4 --data-parallel-multi-port-external-lb"


def injected(command, **fields):
    result = m.run(m.deployment(m.engine(command=command.split(), args=[], **fields)))
    return m.pod_of(json.loads(result.stdout)), result.stderr


@pytest.mark.parametrize(
    ("flags", "port", "is_replaced"),
    [
        ("", 9256, True),
        ("--data-parallel-supervisor-port 8208", 8208, True),
        ("", 8003, True),
        ("", 8004, False),
        ("--no-data-parallel-multi-port-external-lb", 9256, False),
    ],
)
def test_probe_of_the_supervisor_or_of_a_rank_gives_way_to_the_agents(flags, port, is_replaced):
    probe = {"httpGet": {"path": "/health", "port": port}}
    pod, _ = injected(f"{MULTI_PORT} {flags}", readinessProbe=probe)
    assert (pod["containers"][0]["readinessProbe"]["httpGet"]["path"] == "/readyz") == is_replaced


@pytest.mark.parametrize("flags", ["", "--host 0.0.0.0"])
def test_vllm_rs_is_gated_and_its_default_host_is_warned_of(flags):
    pod, report = injected(f"vllm-rs serve m {flags}")
    assert m.is_gated(pod)
    assert "is taken for vLLM's server" not in report
    assert ("the flag --host 0.0.0.0" in report) == (not flags)
