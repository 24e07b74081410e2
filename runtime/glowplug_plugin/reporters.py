"""What the plugin does in each kind of vLLM process. `register` installs it."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from glowplug_plugin import (
    cache_folders,
    cache_offer,
    cache_restore,
    host,
    safe_hooks,
    startup_errors,
    vllm_hooks,
    vllm_kv,
    vllm_launch,
    vllm_lora,
    vllm_memory,
)
from glowplug_plugin.arena import Arena
from glowplug_plugin.cache_watch import CacheWatch
from glowplug_plugin.channel import (
    ADAPTER_TAG,
    DIR_ENV,
    OWN_ID,
    POD_IPS_ENV,
    REPORT_SECONDS,
    Report,
    Reporter,
)
from glowplug_plugin.compiles import Compiles
from glowplug_plugin.kernels import Kernels
from glowplug_plugin.memory_split import MemoryBreakdown
from glowplug_plugin.request_counter import RequestCounter


def register() -> None:
    """Installs the hooks for every kind of process. vLLM calls this before a process's kind is known."""
    if os.environ.get(DIR_ENV):
        counter = RequestCounter()
        safe_hooks.attempt("failure hook", startup_errors.watch_process)
        cache_restore.restore()
        # For a pod that has an IPv6 address. This socket takes IPv4 too.
        if any_host := "::" if ":" in os.environ.get(POD_IPS_ENV, "") else None:
            safe_hooks.attempt("host hook", vllm_hooks.default_host, any_host)
        safe_hooks.attempt("multi-port hook", vllm_launch.mark_ports, any_host)
        safe_hooks.attempt(
            "headless hook", vllm_hooks.mark_headless, lambda: vllm_launch.find_rust_parent(Rust)
        )
        safe_hooks.attempt("Rust hook", vllm_launch.on_rust_child, Rust)
        safe_hooks.attempt("request counter hook", vllm_hooks.add_middleware, counter.middleware)
        safe_hooks.attempt("server hook", vllm_hooks.on_server, lambda *given: Server(counter, *given))
        safe_hooks.attempt("core hook", vllm_hooks.on_core, Core, startup_errors.note)
        safe_hooks.attempt("worker hook", vllm_hooks.on_worker, Worker, startup_errors.note)


def _now() -> float:
    """Seconds since the host booted, which is the clock of a process's start time."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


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
        self._times = safe_hooks.attempt("clock", lambda: {"process": _process_start(), "server": _now()})
        # Servers share one port, so only a count tells the agent which of them it has reached.
        if settings["servers"] > 1:
            safe_hooks.attempt("request hook", vllm_hooks.on_request, client, self._count)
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
        unfinished = safe_hooks.attempt("request count", vllm_hooks.unfinished_requests, self._client) or 0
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


class SharedBatches:
    """Counts the steps that the warm-up shared with outside traffic.

    One row's options choose the sampler's kernels for its whole batch, so an outside request can keep a
    kernel sweep from reaching the variant that it was sent for.
    """

    def __init__(self) -> None:
        self.watching = False
        self.shared_steps = 0
        self.own_batch_since_mark = 0

    def step(self, requests: Collection[str]) -> None:
        own = sum(OWN_ID in request for request in requests)
        if own == len(requests):
            self.own_batch_since_mark = max(own, self.own_batch_since_mark)
        elif own:
            self.shared_steps += 1


class Start(Reporter):
    """Reports the stage of a worker's start. It makes no CUDA call, so it can run during capture."""

    role = "start"

    def __init__(self, ended: Collection[str], obey: Callable[[Report], None]) -> None:
        super().__init__()
        self._ended, self._obey = ended, obey
        self.start()

    def obey(self, command: Report) -> None:
        self._obey(command)

    def report(self) -> Report:
        return {
            "stage": next((name for name in ("weights", "profile") if name not in self._ended), "capture")
        }


class Worker(Reporter):
    """Reports a worker's memory, steps and compiles, and allocates its arena on command."""

    role = "worker"

    def __init__(self, worker: Any) -> None:
        super().__init__()
        self._worker = worker
        self._facts: Report = {}
        self._allocator: Any = None
        self._breakdown: Any = None
        self._times: dict[str, float] = {}
        self._arena: Arena | None = None
        self._arena_report: Report | None = None
        self._arenas = 0
        self._room: int | None = None
        self._compiles, self._batches = Compiles(), SharedBatches()
        self._largest_batch = self._batch_since_mark = self._flushes = self._steps = 0
        self._tokens_since_mark = 0
        self._absent_adapter: vllm_lora.AbsentAdapter | None = None
        self._crash = ""
        # Work for the serving thread to do before its next step. A list's append and pop need no lock.
        self._jobs: list[Callable[[], None]] = []
        safe_hooks.attempt("start hook", vllm_hooks.on_start, worker, self._ended, startup_errors.note)
        safe_hooks.attempt("clock", self._ended, "imports")
        if (device := vllm_hooks.device_of(worker)).type == "cuda":
            from glowplug_plugin.allocator import Allocator

            self._allocator = Allocator(device)
            self._breakdown = safe_hooks.attempt("graph hook", MemoryBreakdown, worker, self._allocator)
        safe_hooks.attempt("Triton listener", self._compiles.count_sources)
        self._kernels = safe_hooks.attempt("kernel records", Kernels, worker, self._compiles, self.notify)
        self._engine_caches = vllm_memory.WorkerCaches(worker)
        # Now, since vLLM points the caches' variables elsewhere as it compiles.
        folders = safe_hooks.attempt(
            "cache folders", lambda: cache_folders.resolve(os.environ, sys.argv[1:])[0]
        )
        self._cache_watch = CacheWatch(folders or {}, self._compiles, self._is_building_ahead)
        vllm_hooks.on_captured(worker, self._captured)
        self._start = safe_hooks.attempt("start reporter", Start, self._times, self._tell_kernels)

    def _is_building_ahead(self) -> bool:
        return bool(self._kernels and self._kernels.is_building)

    def _tell_kernels(self, command: Report) -> None:
        self._cache_watch.obey(command)
        if self._kernels:
            self._kernels.obey(command)

    def _ended(self, stage: str) -> None:
        self._times.setdefault(stage, _now())

    def _captured(self, *_: Any) -> None:
        """Starts reporting. Any earlier, a CUDA call from our thread could spoil a graph's capture."""
        if self._facts:
            # Elastic expert parallelism captures again, which empties torch's cache.
            self._flushed()
            return
        worker = self._worker
        self._facts = vllm_hooks.worker_facts(worker)
        safe_hooks.attempt("clock", self._ended, "capture")
        if self._allocator:
            peak = self._facts["engine_peak_bytes"]
            self._arena = Arena(self._allocator, peak, vllm_hooks.output_streams(worker))
            self._absent_adapter = safe_hooks.attempt("LoRA hook", vllm_lora.absent_adapter, worker)
        self._compiles.watch()
        safe_hooks.attempt("cache watch", self._cache_watch.start)
        safe_hooks.attempt("flush hook", vllm_hooks.on_flush, worker, self._flushed)
        safe_hooks.attempt("step hook", vllm_hooks.on_step, worker, self._before_step, self._step_failed)
        self.start()
        if self._start:
            self._start.stop()

    def _before_step(self, requests: dict[str, int]) -> None:
        self._steps += 1
        batch = len(requests)
        if self._batches.watching:
            self._batches.step(requests)
            self._tokens_since_mark = max(sum(requests.values()), self._tokens_since_mark)
        if self._absent_adapter:
            # By the newest request's id, and by no command, so that every rank decides alike in every step.
            self._absent_adapter.is_wanted = OWN_ID + ADAPTER_TAG in next(reversed(requests), "")
        if batch > self._batch_since_mark:
            self._batch_since_mark = batch
            self._largest_batch = max(batch, self._largest_batch)
        if self._kernels and self._kernels.records.unplaced and self._kernels.may_place:
            self._kernels.records.place()
        while self._jobs:
            safe_hooks.attempt("arena", self._jobs.pop(0))

    def _step_failed(self, error: Exception) -> None:
        self._crash = f"{type(error).__name__}: {error}"[:300]
        self.notify()

    def _flushed(self, *_: Any) -> None:
        # The arena is gone with torch's cache. A count lets a restarted agent see a flush that it missed.
        self._flushes += 1
        self._arena_report = None
        self.notify()

    def obey(self, command: Report) -> None:
        arena = self._arena
        if command["do"] == "mark":
            self._batch_since_mark = self._batches.own_batch_since_mark = self._tokens_since_mark = 0
        elif command["do"] in ("watch", "unwatch"):
            self._batches.watching = command["do"] == "watch"
        elif command["do"] == "prepare" and arena:
            self._jobs[:] = [arena.prepare]
            self._room = self._allocator.room()
        elif command["do"] == "arena" and arena:
            self._jobs.append(lambda: self._allocate_arena(arena, command["extra_bytes"]))
        elif command["do"] == "swept" and self._kernels:
            self._kernels.records.swept(command["name"], arena.needed() if arena else 0)
        elif command["do"] == "pack" and command["by"] == self._id:
            cache_offer.pack(command)
        self._tell_kernels(command)

    def _allocate_arena(self, arena: Arena, extra: int) -> None:
        recorded = self._kernels.records.arena_bytes if self._kernels else 0
        self._arena_report = safe_hooks.attempt("arena", arena.lay, extra, recorded)
        self._arenas += 1

    def report(self) -> Report:
        safe_hooks.attempt("cache sizes", self._engine_caches.before_sample)
        counters = self._allocator and safe_hooks.attempt("sample", self._allocator.read)
        sample = {**host.sample(), "allocator": counters}
        accounted = safe_hooks.attempt("cache sizes", self._engine_caches.after_sample)
        split = counters and self._breakdown and safe_hooks.attempt("split", self._breakdown.report, counters)
        return {
            **self._facts,
            **(split or {}),
            **((self._kernels and safe_hooks.attempt("kernel counts", self._kernels.report)) or {}),
            "times": self._times,
            "steps": self._steps,
            "largest_batch": self._largest_batch,
            "batch_since_mark": self._batch_since_mark,
            "own_batch_since_mark": self._batches.own_batch_since_mark,
            "tokens_since_mark": self._tokens_since_mark,
            "absent_adapter": self._absent_adapter is not None,
            "shared_steps": self._batches.shared_steps,
            "flushes": self._flushes,
            "compiles": self._compiles.count,
            "recent_compiles": list(self._compiles.recent),
            "unseen_compilers": sorted(self._compiles.unseen),
            "arenas": self._arenas,
            "arena": self._arena_report,
            "crash": self._crash,
            "room_bytes": self._room,
            "sample": sample,
            "accounted": accounted,
            "bytes_per_encoder_token": self._engine_caches.bytes_per_encoder_token,
        }
