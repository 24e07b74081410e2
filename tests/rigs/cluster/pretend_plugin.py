"""The stand-in engine's vLLM processes, which speak to the real agent over the plugin's own channel."""

import contextlib
import os
import signal
import socket
import threading
import time
import uuid
from pathlib import Path

import pretend_reports as reports
from pretend_reports import MIB

from glowplug_plugin import cache_offer
from glowplug_plugin.channel import Reporter

LEAK_BYTES_PER_SECOND = 64 * MIB


def triton_cache():
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton/cache")


def build_kernel(name):
    """Writes a file that names this host into Triton's cache, unless it is there. Returns whether it did."""
    with contextlib.suppress(OSError):
        triton_cache().mkdir(parents=True, exist_ok=True)
        with (triton_cache() / name).open("x") as file:
            return bool(file.write(socket.gethostname()))
    return False


class Server(Reporter):
    role = "server"

    def __init__(self, port, nodes=1):
        super().__init__()
        key = os.environ.get("VLLM_API_KEY", "")
        self.settings = reports.settings(port) | {"api_key": key, "world_size": nodes}
        self.open, self.begun, self.draining, self.deaf = set(), 0, False, False

    def obey(self, command):
        self.draining |= command["do"] == "drain"
        if command["do"] == "stop" and not self.deaf:
            os.kill(os.getpid(), signal.SIGTERM)

    def report(self):
        return {"settings": self.settings, "requests": 0, "open": len(self.open), "begun": self.begun}


class Core(Reporter):
    role = "core"

    def report(self):
        return {"asleep": False, "pauses": 0}


class Worker(Reporter):
    role = "worker"

    def __init__(self, **facts):
        super().__init__()
        self.state, self.faults = reports.worker() | facts, {}
        self.counters = self.state["sample"]["allocator"]
        self.counters["device_total_bytes"] = 1 << 40
        self._arena_due = self._warm = False

    def is_warm(self):
        """The agent's record names a worker once it has warmed it."""
        with contextlib.suppress(OSError):
            self._warm = self._warm or self._id in Path(os.environ["GLOWPLUG_DIR"], "state.json").read_text()
        return self._warm

    def fault(self, kind):
        self.faults.setdefault(kind, time.monotonic())
        self.counters["device_frees"] += 8 * (kind in ("flush", "thrash"))
        self.counters["retries"] += kind == "thrash"
        if kind == "compile":
            name, number = f"late-{uuid.uuid4().hex[:8]}", self.state["compiles"] + 1
            late = {"number": number, "name": name, "seconds": 0.1, "built": build_kernel(name)}
            self.state |= {"compiles": number, "recent_compiles": [late]}

    def step(self, rows=1):
        if "hang" in self.faults or "freeze" in self.faults:
            threading.Event().wait()
        state = self.state
        state["steps"] += 1
        state["batch_since_mark"] += rows
        if self._arena_due:
            pinned = {"pinned": True, "size_bytes": 0} if "pin" in self.faults else {}
            self._arena_due = False
            self.counters["device_frees"] += 1
            state |= {"arena": reports.ARENA | pinned, "arenas": state["arenas"] + 1}

    def obey(self, command):
        self._arena_due |= command["do"] == "arena"
        if command["do"] == "mark":
            self.state["batch_since_mark"] = 0
        elif command["do"] == "pack" and command["by"] == self._id:
            cache_offer.pack(command)

    def report(self):
        if since := self.faults.get("leak"):
            leaked = int((time.monotonic() - since) * LEAK_BYTES_PER_SECOND)
            for name in ("reserved_bytes", "allocated_bytes", "allocated_peak_bytes", "device_used_bytes"):
                self.counters[name] = reports.ALLOCATOR[name] + leaked
        return dict(self.state)
