"""Starts one real vLLM server, with or without glowplug, on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import psutil

from tests.rigs.paths import LLAMA_DIR, REAL_GPU, RIGS

T = TypeVar("T")
GLOWPLUG = shutil.which("glowplug", path=Path(sys.executable).parent) or "glowplug"
# The first start compiles for minutes, at low priority beside the other suites.
START_SECONDS = 1800

LLAMA = [str(LLAMA_DIR), "--served-model-name", "m", "--load-format", "dummy"]
PROBE = ["--worker-extension-cls", "probe.Probe"]
_RECENT_PORTS: deque[int] = deque(maxlen=64)
SMALL = ["--max-num-seqs", "8", "--kv-cache-memory-bytes", "268435456", "--enforce-eager"]
# Most processors have to emulate bfloat16, at several times the cost.
FLOAT32 = ["--dtype", "float32"]


def caches_in(folder: Path) -> dict[str, str]:
    """The variables that give an engine compile caches and records of its own, in place of the rig's."""
    names = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    return {variable: str(folder / name) for variable, name in names.items()}


def free_port() -> int:
    """The kernel may offer a port again that an earlier caller has not opened yet."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = int(probe.getsockname()[1])
        if port not in _RECENT_PORTS:
            _RECENT_PORTS.append(port)
            return port


def fetch(url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> tuple[int, str]:
    """Posts if there is a body. The status is 0 if nothing listens."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    context = ssl._create_unverified_context() if url.startswith("https") else None
    try:
        with urllib.request.urlopen(request, timeout=600, context=context) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


class Engine:
    """`rig` is None for the `vllm` on PATH. `agent` is how glowplug runs, if it does."""

    def __init__(
        self,
        folder: Path,
        rig: Literal["cpu", "gpu"] | None,
        args: Sequence[str],
        *,
        agent: Literal["run", "sidecar"] | None = "run",
        env: Mapping[str, str] | None = None,
        warmup: Mapping[str, Any] | None = None,
        lifecycle: Mapping[str, Any] | None = None,
        glowplug: str = GLOWPLUG,
    ) -> None:
        self.folder, self._mode = folder, agent
        rig = None if rig == "gpu" and REAL_GPU else rig
        self.port, self.agent_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers: dict[str, str] = {}
        self.launcher = [str(RIGS / rig / "run.sh")] if rig else []
        self.command = ["vllm", "serve", *args, "--host", "127.0.0.1", "--port", str(self.port)]
        self.env = {**os.environ, "VLLM_SERVER_DEV_MODE": "1", **(env or {})}
        folder.mkdir(parents=True, exist_ok=True)
        if not rig and PROBE[1] in args:
            # Only the probe: the folder beside it holds the pretend GPU's own plugin.
            shutil.copy(RIGS / "gpu/plugins/probe.py", folder)
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), self.env.get("PYTHONPATH")]))
        (folder / "glowplug.yaml").write_text(json.dumps({"warmup": warmup or {}, "lifecycle": lifecycle}))
        self._glowplug = glowplug
        self.options = ["--host", "127.0.0.1", "--port", str(self.agent_port), "--config", "glowplug.yaml"]
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _spawn(self, command: Sequence[str], env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(command, env=env, cwd=self.folder, stdout=log, stderr=log)
        self._processes.append(process)
        return process

    def start(self) -> None:
        self.started = time.monotonic()
        command, env = [*self.launcher, *self.command], self.env
        if self._mode == "run":
            command = [self._glowplug, "run", *self.options, "--", *command]
        elif self._mode == "sidecar":
            self.start_agent()
            path = os.pathsep.join(filter(None, [str(self.folder / "plugin"), env.get("PYTHONPATH")]))
            env = {**env, "GLOWPLUG_DIR": str(self.folder), "PYTHONPATH": path}
        self.process = self._spawn(command, env)

    def start_agent(self) -> None:
        env = {**self.env, "GLOWPLUG_DIR": str(self.folder), "GLOWPLUG_ENGINE_URL": self.url}
        self.agent = self._spawn([self._glowplug, "agent", *self.options], env)
        self.wait(lambda: self.agent_get("/healthz")[0] == 200, "the agent", 60)

    def kill_agent(self) -> None:
        self.agent.kill()
        self.agent.wait()
        self._processes.remove(self.agent)

    def stop(self) -> None:
        for process in reversed(self._processes):
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(process.pid).children(recursive=True)
                process.send_signal(signal.SIGKILL)
                for each in family:
                    with contextlib.suppress(psutil.Error):
                        each.kill()
            process.wait()
        self._processes.clear()

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def wait(self, check: Callable[[], T], what: str, seconds: float = START_SECONDS) -> T:
        end = time.monotonic() + seconds
        while not (result := check()):
            if any(process.poll() is not None for process in self._processes):
                raise RuntimeError(f"A process ended during the wait for {what}:\n{self.log[-6000:]}")
            if time.monotonic() > end:
                raise TimeoutError(f"No {what} after {seconds} s:\n{self.log[-6000:]}")
            time.sleep(0.1)
        return result

    def wait_healthy(self) -> None:
        self.wait(lambda: fetch(f"{self.url}/health")[0] == 200, "/health")

    def wait_phase(self, *phases: str) -> Any:
        """Returns the status. Failed ends the wait too, and is an error unless it is asked for."""
        self.wait(
            lambda: self.agent_get("/readyz")[1].split(":")[0] in (*phases, "Failed"), " or ".join(phases)
        )
        status = self.status()
        if status["phase"] not in phases:
            raise RuntimeError(f"{status['phase']}: {status['message']}\n{self.log[-6000:]}")
        return status

    def wait_ready(self) -> None:
        if self._mode:
            self.wait_phase("Warm")
        else:
            self.wait_healthy()

    def agent_get(self, path: str) -> tuple[int, str]:
        return fetch(f"http://127.0.0.1:{self.agent_port}{path}")

    def status(self) -> Any:
        return json.loads(self.agent_get("/status")[1])

    def post(self, path: str, body: Any = None) -> Any:
        code, text = fetch(self.url + path, body or {}, self.headers)
        if code != 200:
            raise RuntimeError(f"{path} answered {code}: {text[:500]}")
        return json.loads(text) if text else None

    def probe(self, method: str = "read", *args: object) -> Any:
        """Calls tests/rigs/gpu/plugins/probe.py in the first worker."""
        answer = self.post("/collective_rpc", {"method": f"probe_{method}", "args": list(map(str, args))})
        return answer["results"][0] if answer else None


def steps_of(status: Any) -> dict[str, Any]:
    return {step["name"]: step for step in status["warmup"]["steps"]}
