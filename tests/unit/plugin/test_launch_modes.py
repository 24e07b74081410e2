"""What the plugin learns of the multi-port mode, of a Rust front end, and of KV connectors."""

import os
import queue
import subprocess
import sys
from argparse import Namespace
from types import ModuleType, SimpleNamespace

import pytest

from glowplug_agent.engine.plugin_reports import Listener
from glowplug_plugin import safe_hooks, vllm_hooks, vllm_kv, vllm_launch, vllm_server


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_API_KEY": "from-env"})
    monkeypatch.setattr(safe_hooks, "errors", {})
    yield
    assert not safe_hooks.errors


def module(monkeypatch, name, **members):
    made = ModuleType(name)
    vars(made).update(members)
    monkeypatch.setitem(sys.modules, name, made)
    return made


def args(**given):
    return Namespace(**{"host": None, "port": 8000, "api_key": None, "ssl_certfile": None} | given)


def test_each_rank_learns_how_many_there_are_and_listens_on_ipv6_in_such_a_pod(monkeypatch):
    supervisor = module(
        monkeypatch,
        "vllm.entrypoints.launchers.dp_supervisor",
        _build_vllm_dp_server_args=lambda own, rank: args(port=own.port + rank, data_parallel_size_local=1),
    )
    vllm_launch.mark_ports("::")
    child = supervisor._build_vllm_dp_server_args(args(data_parallel_size_local=4), 2)
    found = Listener.model_validate(vllm_server.listener(child))
    assert (found.host, found.port, found.ports) == ("::", 8002, 4)
    assert vllm_hooks._queue_limit(SimpleNamespace(queued=10), "queued") == 40


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/opt/vllm-rs serve m", ("127.0.0.1", 8000, False, "from-env", 0, "")),
        (
            "vllm-rs serve m --host=:: --port 81 --api_key a --api-key b --ssl-certfile c -- --por 1",
            ("::", 81, True, "a", 0, ""),
        ),
        (
            "vllm-rs serve m --data-parallel-start-rank 4 --uds /s",
            ("127.0.0.1", 8000, False, "from-env", 4, "--uds"),
        ),
        ("vllm-rs serve m --headless", None),
        ("sh -c vllm-rs", None),
    ],
)
def test_engine_of_vllm_rs_is_not_headless_and_knows_where_its_parent_listens(monkeypatch, command, expected):
    serve, calls = module(monkeypatch, "vllm.entrypoints.cli.serve", run_headless=lambda: None), []
    monkeypatch.setattr(vllm_launch, "_ancestors", lambda: [(9, ["sh", "wrapper"]), (7, command.split())])
    vllm_server.mark_headless(lambda: vllm_launch.find_rust_parent(lambda *given: calls.append(given)))
    serve.run_headless()
    assert (vllm_hooks.HEADLESS_ENV in os.environ) == (not calls) == (expected is None)
    for report, pid in calls:
        found = Listener.model_validate(report)
        key = found.api_key.get_secret_value()
        assert (found.host, found.port, found.tls, key, found.first_rank, found.refused_flag) == expected
        assert pid == 7


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_ancestors_are_read_from_the_parent_up():
    code = "from glowplug_plugin import vllm_launch; print(*(pid for pid, _ in vllm_launch._ancestors()))"
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert found[:2] == [str(pid) for pid in (os.getpid(), os.getppid()) if pid]


def test_rust_front_end_that_vllm_serve_starts_is_reported(monkeypatch):
    class Manager:
        def __init__(self, **given):
            self.given = given

    module(monkeypatch, "vllm.v1.utils", RustFrontendProcessManager=Manager)
    calls = []
    vllm_launch.on_rust_child(lambda listener, _: calls.append((listener["port"], listener["first_rank"])))
    assert Manager(args=args(port=81), engine_start_index=2).given
    assert calls == [(81, 2)]


def test_connectors_of_a_multi_connector_are_reported_without_their_settings():
    nixl = {"kv_connector": "NixlConnector", "kv_connector_extra_config": {"bidirectional_kv_xfer": True}}
    store = {"kv_connector": "Store", "kv_connector_extra_config": {"password": "hush"}}
    multi = Namespace(kv_connector="MultiConnector", kv_connector_extra_config={"connectors": [nixl, store]})
    assert vllm_kv.connectors(Namespace(kv_transfer_config=multi)) == [
        {"name": "NixlConnector", "bidirectional": True},
        {"name": "Store", "bidirectional": False},
    ]
    assert vllm_kv.connectors(Namespace(kv_transfer_config=None)) == []


def test_requests_are_counted_although_the_scheduler_drops_them_meanwhile():
    known = {}

    def finished():
        known.clear()
        return True

    known.update(a=Namespace(is_finished=finished), b=Namespace(is_finished=lambda: False))
    core = Namespace(scheduler=Namespace(requests=known), input_queue=queue.Queue())
    core.input_queue.put("request")
    assert vllm_kv.requests(core) == {"open": 2, "held": 1}
    assert vllm_kv.requests(Namespace()) == {"open": 0, "held": 0}
