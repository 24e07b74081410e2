"""`register`, which installs the plugin, and what it does in a front end and in an engine core."""

import asyncio
import os
import signal
import time
from pathlib import Path
from typing import Any

from glowplug_plugin import (
    cache_restore,
    host,
    safe_hooks,
    startup_errors,
    vllm_hooks,
    vllm_kv,
    vllm_launch,
    vllm_memory,
    vllm_server,
)
from glowplug_plugin.channel import (
    DIR_ENV,
    POD_IPS_ENV,
    REPORT_SECONDS,
    Report,
    Reporter,
)
from glowplug_plugin.request_counter import RequestCounter
from glowplug_plugin.worker_reporter import Worker


def register() -> None:
    """Installs the hooks for every kind of process. vLLM calls this before a process's kind is known."""
    if os.environ.get(DIR_ENV):
        counter = RequestCounter()
        safe_hooks.attempt("failure hook", startup_errors.watch_process)
        cache_restore.restore()
        # For a pod that has an IPv6 address. This socket takes IPv4 too.
        if any_host := "::" if ":" in os.environ.get(POD_IPS_ENV, "") else None:
            safe_hooks.attempt("host hook", vllm_server.default_host, any_host)
        safe_hooks.attempt("multi-port hook", vllm_launch.mark_ports, any_host)
        safe_hooks.attempt(
            "headless hook", vllm_server.mark_headless, lambda: vllm_launch.find_rust_parent(Rust)
        )
        safe_hooks.attempt("Rust hook", vllm_launch.on_rust_child, Rust)
        safe_hooks.attempt("request counter hook", vllm_server.add_middleware, counter.middleware)
        safe_hooks.attempt("server hook", vllm_server.on_server, lambda *given: Server(counter, *given))
        safe_hooks.attempt("core hook", vllm_hooks.on_core, Core, startup_errors.note)
        safe_hooks.attempt("worker hook", vllm_hooks.on_worker, Worker, startup_errors.note)


def _process_start() -> float:
    return int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")


def _end_if_told(command: Report, top_process: int) -> None:
    if command["do"] == "stop":
        # A shell that is process 1 passes no signal on.
        os.kill(top_process, signal.SIGTERM)
    elif command["do"] == "exit":
        # A blocked event loop never gets to SIGTERM, and process 1 cannot send itself SIGKILL.
        os._exit(1)


class Server(Reporter):
    """Reports an API server's settings and in-flight requests, and obeys `drain`, `stop` and `exit`."""

    role = "server"

    def __init__(self, intake: RequestCounter, client: Any, settings: Report) -> None:
        super().__init__()
        self._counter, self._client, self._settings = intake, client, settings
        self._requests = 0
        self._loop, self._reported_at, self._stuck = asyncio.get_running_loop(), time.monotonic(), 0.0
        self._times = safe_hooks.attempt(
            "clock", lambda: {"process": _process_start(), "server": host.uptime()}
        )
        # Servers share one port, so only a count tells the agent which of them it has reached.
        if settings["servers"] > 1:
            safe_hooks.attempt("request hook", vllm_server.on_request, client, self._count)
        self.start()

    def _count(self, *_: Any) -> None:
        self._requests += 1

    def _loop_ran(self) -> None:
        self._stuck = 0

    def obey(self, command: Report) -> None:
        if command["do"] == "drain":
            self._counter.draining = True
        _end_if_told(command, vllm_launch.top_process())

    def report(self) -> Report:
        # A stuck event loop accepts no requests, and so looks idle. This thread still runs, and times it.
        # Each addition is capped, so that a freeze of the whole process does not count.
        now, stuck = time.monotonic(), self._stuck
        self._stuck, self._reported_at = stuck + min(now - self._reported_at, 2 * REPORT_SECONDS), now
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop_ran)
        unfinished = safe_hooks.attempt("request count", vllm_server.unfinished_requests, self._client) or 0
        return {
            "settings": self._settings,
            "requests": self._requests,
            "times": self._times or {},
            "open": max(self._counter.open, unfinished),
            "begun": self._counter.begun,
            "failed": self._counter.failed,
            "stuck_seconds": stuck,
            "accounted": safe_hooks.attempt("cache sizes", vllm_memory.of_server, self._client),
        }


class Rust(Reporter):
    """Reports where a Rust front end will listen, and obeys `stop` and `exit` in its place."""

    role = "rust"

    def __init__(self, listener: Report, top_process: int) -> None:
        super().__init__()
        self._listener, self._top_process = listener, top_process
        self._times = safe_hooks.attempt("clock", lambda: {"process": _process_start()})
        self.start()

    def obey(self, command: Report) -> None:
        _end_if_told(command, self._top_process)

    def report(self) -> Report:
        return {"settings": self._listener, "times": self._times or {}}


class Core(Reporter):
    """Reports whether an engine core is asleep or paused, and the requests that it still has."""

    role = "core"

    def __init__(self, core: Any) -> None:
        super().__init__()
        self._core = core
        self._pauses = 0
        self._connectors = safe_hooks.attempt("connectors", lambda: vllm_kv.connectors(core.vllm_config))
        vllm_hooks.on_pause_or_resume(core, self._paused_or_resumed)
        self.start()

    def _paused_or_resumed(self, *_: Any) -> None:
        self._pauses += 1
        self.notify()

    def report(self) -> Report:
        return {
            "asleep": vllm_hooks.is_asleep(self._core),
            "pauses": self._pauses,
            "accounted": safe_hooks.attempt("cache sizes", vllm_memory.of_core, self._core),
            "encoder_cache_tokens": vllm_memory.encoder_cache_tokens(self._core),
            "connectors": self._connectors or [],
            **(safe_hooks.attempt("held blocks", vllm_kv.requests, self._core) or {}),
        }
