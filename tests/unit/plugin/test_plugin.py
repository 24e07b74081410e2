"""The plugin, with no vLLM: its guards, and its connection to the real agent."""

import ast
import asyncio
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import glowplug_plugin
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_plugin import channel, reporters, safe_hooks, vllm_hooks

SOURCES = sorted(Path(glowplug_plugin.__file__).parent.glob("*.py"))


@pytest.fixture(autouse=True)
def no_errors(monkeypatch):
    monkeypatch.setattr(safe_hooks, "errors", {})


def broken(*_):
    raise ValueError("ours")


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_plugin_is_python_3_10_and_needs_only_the_engines_packages(source):
    nodes = list(ast.walk(ast.parse(source.read_text(), feature_version=(3, 10))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    allowed = {"glowplug_plugin", "torch", *(["vllm"] if source.name.startswith("vllm_") else [])}
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names <= allowed


def test_vllm_with_none_of_the_hooks_is_left_alone(monkeypatch):
    monkeypatch.setenv(channel.DIR_ENV, "/nowhere")
    reporters.register()
    assert set(safe_hooks.errors) == {"core hook", "worker hook"}


def test_plugin_does_nothing_without_an_agents_folder(monkeypatch):
    monkeypatch.delenv(channel.DIR_ENV, raising=False)
    reporters.register()
    assert safe_hooks.errors == {}


def test_error_in_a_step_hook_is_logged_once_and_changes_no_result(caplog):
    worker = SimpleNamespace(execute_model=lambda _, extra: extra)
    vllm_hooks.on_step(worker, broken, broken)
    batch = SimpleNamespace(num_scheduled_tokens={"a": 1})
    assert [worker.execute_model(batch, extra=n) for n in range(3)] == [0, 1, 2]
    assert list(safe_hooks.errors.values()) == ["execute_model: ValueError: ours"]
    assert len(caplog.records) == 1


@pytest.mark.parametrize("method", ["execute_model", "sample_tokens"])
def test_vllms_own_error_is_noted_and_goes_on_unchanged(method):
    error, seen = MemoryError("vLLM's"), []

    def fail(_):
        raise error

    worker = SimpleNamespace(execute_model=fail, sample_tokens=fail)
    vllm_hooks.on_step(worker, lambda _: None, seen.append)
    with pytest.raises(MemoryError) as raised:
        getattr(worker, method)(SimpleNamespace(num_scheduled_tokens={}))
    assert seen == [raised.value] == [error]


async def test_core_reports_to_whichever_agent_is_there(monkeypatch):
    engine = SimpleNamespace(scheduler=SimpleNamespace(requests={}), asleep=False)
    engine.vllm_config = SimpleNamespace(kv_transfer_config=None)
    engine.is_sleeping = lambda: engine.asleep
    engine.sleep = lambda level: setattr(engine, "asleep", True)
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv(channel.DIR_ENV, folder)
        reporters.Core(engine)
        # With no agent, nothing may fill up and block the engine.
        for _ in range(5000):
            engine.sleep(level=1)
        for _ in range(2):
            agent = EngineProcesses()
            await agent.listen(Path(folder, channel.SOCKET_FILE))
            await asyncio.wait_for(agent.changed(), 20)
            await agent.refresh()
            assert (agent.asleep, agent.interruptions, agent.cores[0].answered) == (True, 5000, 1)
            agent.close()
