"""What the plugin does in a worker: from its start, through graph capture, to each step."""

import os
import sys
from collections.abc import Callable, Collection
from typing import Any

from glowplug_plugin import (
    cache_folders,
    cache_offer,
    host,
    safe_hooks,
    startup_errors,
    vllm_hooks,
    vllm_lora,
    vllm_memory,
)
from glowplug_plugin.arena import Arena
from glowplug_plugin.cache_watch import CacheWatch
from glowplug_plugin.channel import (
    ADAPTER_TAG,
    OWN_ID,
    Report,
    Reporter,
)
from glowplug_plugin.compiles import Compiles
from glowplug_plugin.kernels import Kernels
from glowplug_plugin.memory_split import MemoryBreakdown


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
        self._times.setdefault(stage, host.uptime())

    def _device_name(self) -> str:
        is_cpu = vllm_hooks.device_of(self._worker).type == "cpu"
        return host.cpu_model() if is_cpu else vllm_hooks.accelerator_name(self._worker)

    def _captured(self, *_: Any) -> None:
        """Starts reporting. Any earlier, a CUDA call from our thread could spoil a graph's capture."""
        if self._facts:
            # Elastic expert parallelism captures again, which empties torch's cache.
            self._flushed()
            return
        worker = self._worker
        self._facts = vllm_hooks.worker_facts(worker)
        self._facts["device_name"] = safe_hooks.attempt("device name", self._device_name) or ""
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
        if self._kernels and self._kernels.may_place:
            self._kernels.place()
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
