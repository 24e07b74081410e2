"""`glowplug run` as a parent process. Its child here is a line of Python."""

import signal
import socket
import subprocess
import sys

import psutil
import pytest

from glowplug_agent.launch import child_process
from glowplug_agent.launch.child_process import flag_value
from tests.rigs.engine import GLOWPLUG, fetch, free_port

WAITS = """
import os, signal, sys, time
def stop(number, _):
    print("got", flush=True)
    sys.stdin.readline()
    sys.exit(40 + number)
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, stop)
print(os.getpid(), flush=True)
while True:
    time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    monkeypatch.setenv("GLOWPLUG_ENGINE_URL", f"http://127.0.0.1:{free_port()}")


def command(*words, port=None):
    return [GLOWPLUG, "run", "--host", "127.0.0.1", "--port", str(port or free_port()), *words]


def run(*words, **options):
    return subprocess.run(command(*words, **options), capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("code", "expected"), [("exit(0)", 0), ("exit(7)", 7), ("import os; os.kill(0, 9)", 137)]
)
def test_exit_code_is_the_childs(code, expected):
    assert run("--", sys.executable, "-c", code).returncode == expected


@pytest.mark.parametrize("shell", [[], ["sh", "-c", '"$@"; exit $?', "sh"]], ids=["direct", "shell"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_reaches_the_child_and_the_phase_is_draining(number, shell):
    port = free_port()
    words = command("--", *shell, sys.executable, "-c", WAITS, port=port)
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.stdout.readline() == "got\n"
        assert fetch(f"http://127.0.0.1:{port}/readyz") == (503, "Draining: vLLM is shutting down.\n")
        process.stdin.close()
        assert process.wait(30) == 40 + number


def test_processes_that_the_child_leaves_behind_are_ended():
    pid = int(run("--", "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!").stdout)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_child_finds_the_plugin_by_its_entry_point():
    code = "from importlib.metadata import entry_points as e; print(e(name='glowplug')['glowplug'].load())"
    assert "function register" in run("--", sys.executable, "-S", "-c", code).stdout


def test_users_own_path_and_plugins_are_kept(tmp_path):
    env = child_process.environment({"PYTHONPATH": "/mine", "VLLM_PLUGINS": "mine"}, tmp_path)
    assert (env["PYTHONPATH"], env["VLLM_PLUGINS"]) == (f"{tmp_path}/plugin:/mine", "mine,glowplug")
    assert "VLLM_PLUGINS" not in child_process.environment({}, tmp_path)


@pytest.mark.parametrize(
    ("command", "key"),
    [
        (["vllm", "--api-key", "a", "--api-key=b"], "b"),
        (["sh", "-c", "vllm serve m --api-key a"], "a"),
        (["vllm", "--api_key", "YQ=="], "YQ=="),
        (["vllm", "--api-key"], ""),
    ],
)
def test_flag_is_read_from_the_command_or_its_script(command, key):
    assert flag_value(command, "--api-key") == key


def test_missing_program_is_one_line():
    result = run("--", "no-such-vllm")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: Cannot run no-such-vllm")
    assert "Traceback" not in result.stderr


def test_taken_port_stops_it_before_the_child_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("--", "echo", "started", port=taken.getsockname()[1])
    assert (result.returncode, result.stdout) == (1, "")
    assert "Choose another with --port" in result.stderr
