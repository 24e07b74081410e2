"""A pod without a cluster: a real agent process and the simulated engine, on a loopback address."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from tests.rigs.engine import GLOWPLUG, fetch, free_port
from tests.rigs.paths import RIGS

T = TypeVar("T")


class LoopbackPod:
    """Siblings share the agent's `port`, and differ in `number`, which ends their address."""

    def __init__(self, folder: Path, number: int, port: int) -> None:
        self.name, self.address, self.port = f"pod-{number}", f"127.0.0.{number}", port
        self.key, self.engine_port = f"key-of-{self.name}", free_port()
        self.engine_url = f"http://127.0.0.1:{self.engine_port}"
        self.folder = folder / self.name
        self.shared, self.home = self.folder / "shared", self.folder / "home"
        self.triton = self.home / ".triton/cache"
        for each in (self.shared, self.home, self.folder / "tmp"):
            each.mkdir(parents=True)
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn(self, command: Sequence[object], **env: object) -> subprocess.Popen[bytes]:
        env |= {"PATH": os.environ["PATH"], "HOME": self.home, "TMPDIR": self.folder / "tmp"}
        env = {name: str(value) for name, value in (env | {"GLOWPLUG_DIR": self.shared}).items()}
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(list(map(str, command)), env=env, stdout=log, stderr=log)  # type: ignore[arg-type]
        self._processes.append(process)
        return process

    def annotate(self, *donors: "LoopbackPod") -> None:
        """Does the operator's part."""
        named = [
            {"pod": each.name, "address": each.address, "key": each.key, "offer": each.caches()["offer"]}
            for each in donors
        ]
        (self.folder / "siblings.json").write_text(json.dumps({"key": self.key, "donors": named}))

    def start_agent(self) -> None:
        self.agent = self._spawn(
            [GLOWPLUG, "agent", "--host", self.address, "--port", self.port],
            GLOWPLUG_SIBLINGS_FILE=self.folder / "siblings.json",
            GLOWPLUG_ENGINE_URL=self.engine_url,
        )
        self.until(self.status)

    def start_engine(self) -> None:
        script = RIGS / "cluster/stand_in.py"
        command = [sys.executable, script, "m", "--host", "127.0.0.1", "--port", self.engine_port]
        self.engine = self._spawn(command, STAND_IN_PLUGIN=1)

    def start(self, *donors: "LoopbackPod") -> Any:
        """Returns `caches` once the pod is warm and offers its own."""
        self.annotate(*donors)
        self.start_agent()
        self.start_engine()
        self.until(lambda: self.caches()["offer"])
        return self.caches()

    def status(self) -> Any:
        code, text = fetch(f"http://{self.address}:{self.port}/status")
        return json.loads(text) if code == 200 else None

    def caches(self) -> Any:
        return self.status()["caches"]

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def until(self, check: Callable[[], T], seconds: float = 120) -> T:
        end = time.monotonic() + seconds
        while not (result := check()):
            if time.monotonic() > end:
                raise TimeoutError(f"{self.name} has the status {self.status()}, and the log:\n{self.log}")
            time.sleep(0.05)
        return result
