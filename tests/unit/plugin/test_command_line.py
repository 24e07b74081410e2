"""What the plugin does with vLLM's arguments."""

import sys
from argparse import Namespace
from types import ModuleType

import pytest

from glowplug_agent.engine.plugin_reports import Settings
from glowplug_plugin import channel, reporters, safe_hooks, vllm_server
from tests.rigs import pretend_reports


@pytest.mark.parametrize(
    ("addresses", "given", "host"),
    [
        ("10.0.0.1", None, None),
        ("fd00::1", None, "::"),
        ("10.0.0.1,fd00::1", "", "::"),
        ("fd00::1", "::1", "::1"),
    ],
)
def test_vllm_listens_on_ipv6_in_a_pod_that_has_it_unless_it_is_told_a_host(
    monkeypatch, addresses, given, host
):
    module = ModuleType("vllm.entrypoints.launcher")
    module.setup_server = lambda args, *, reuse_port: (args.host, reuse_port)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(safe_hooks, "errors", {})
    monkeypatch.setenv(channel.DIR_ENV, "/nowhere")
    monkeypatch.setenv(channel.POD_IPS_ENV, addresses)
    reporters.register()
    assert module.setup_server(Namespace(host=given), reuse_port=True) == (host, True)


@pytest.mark.parametrize(
    ("args", "flag"),
    [
        ({"uds": None, "grpc": False, "ssl_cert_reqs": 0, "jit_monitor_mode": "warn"}, ""),
        ({"uds": "/tmp/s"}, "--uds"),
        ({"ssl_certfile": "a.pem", "ssl_cert_reqs": 2}, "--ssl-cert-reqs"),
        ({"ssl_certfile": None, "ssl_cert_reqs": 2}, ""),
        ({"data_parallel_multi_port_external_lb": True}, ""),
        ({"jit_monitor_mode": "error"}, "--jit-monitor-mode=error"),
    ],
)
def test_agent_finds_an_obstacle_in_parsed_arguments_and_keeps_none_of_them(args, flag):
    given = pretend_reports.settings(8000) | {
        "command": vllm_server._as_flags(Namespace(hf_token="hush", **args))
    }
    settings = Settings.model_validate(given)
    assert settings.refused_flag == flag
    assert "hush" not in settings.model_dump_json()
