"""Records the Triton kernels that a worker compiles after capture, and loads those of earlier starts.

Triton's disk cache holds a kernel, but finds it only when a launch asks for it. A record says what that
launch would ask, so the kernel can be loaded with no request. All disk work is on a thread of its own.
"""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from glowplug_plugin import safe_hooks, triton_hooks
from glowplug_plugin.kernel_store import MAX_RECORDS, Store, digest
from glowplug_plugin.triton_hooks import Variant

FIRST_START, ARENA = "first-start", "arena"
THREADS = 4


def _on_threads(work: Callable[[Any], None], items: Iterable[Any]) -> None:
    """Like a thread pool, but with daemon threads, which cannot delay vLLM's exit."""
    left = collections.deque(items)

    def drain() -> None:
        with contextlib.suppress(IndexError):
            while True:
                work(left.popleft())

    threads = [threading.Thread(target=drain, daemon=True) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class Records:
    """One worker's records. No file is touched before `load`, which an observing agent never asks for.

    `device` is the index of its GPU, or None if it runs no Triton kernels.
    """

    def __init__(self, store: Store, rank: int, device: int | None, notify: Callable[[], None]) -> None:
        self._store, self._device, self._notify = store, device, notify
        self._prefix = f"rank{rank}-"
        self._jobs: queue.Queue[Callable[[], object]] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._loaded: set[str] = set()
        self._added = self._found = 0
        # What the sweeps compiled. None stands for a compile that has no record.
        self._swept: set[str | None] = set()
        # The sweeps that had such a compile. A repeat finds its kernel in memory, and proves nothing.
        self._unrecorded: set[str] = set()
        # The notes of earlier sweeps: the records that each needs.
        self._needs: dict[str, set[str]] = {}
        self._first_start: float | None = None
        self._problem = ""
        # The arena that the sweeps of earlier starts called for, which this one may not send.
        self.arena_bytes = 0
        # Loaded kernels that are not on the GPU yet.
        self.unplaced: collections.deque[tuple[str, Variant, Any]] = collections.deque()

    def add(self, record: dict[str, str] | None, *, in_sweep: bool) -> None:
        """Takes note of a compile, on the thread that serves."""
        if record and self.loaded + self._added >= MAX_RECORDS:
            self._problem = (
                f"{MAX_RECORDS} kernels are recorded, which is the limit, so more are late in every pod. "
                "Limit the request options that cause them, such as with `--max-logprobs`."
            )
        elif record:
            self._added += 1
            self._jobs.put(lambda: self._store.add(record))
        if in_sweep:
            self._swept.add(digest(record) if record else None)

    def load(self, seconds: float) -> None:
        """Starts to load the records, for `seconds` at most, and from now on writes new ones."""
        if self._thread is None:
            self._jobs.put(lambda: self._load(time.monotonic() + seconds))
            self._thread = threading.Thread(target=self._work, name="glowplug-records", daemon=True)
            self._thread.start()

    def begin_sweep(self) -> None:
        """A sweep with a compile that has no record gets no note. It runs again, so the next may have one."""
        self._swept.discard(None)

    def swept(self, name: str, arena_bytes: int = 0) -> None:
        """Notes the kernels that the sweep `name` needs: those it compiled, and any that were loaded."""
        needed = self._swept | self._loaded
        if None in needed:
            self._unrecorded.add(name)
        if self._device is not None and name not in self._unrecorded:
            if arena_bytes > self.arena_bytes:
                self._jobs.put(lambda: self._store.add_note(self._prefix + ARENA, arena_bytes))
            self._jobs.put(lambda: self._store.add_note(self._prefix + name, list(needed)))

    def warmed(self, seconds: float) -> None:
        if self._device is not None:
            self._jobs.put(lambda: self._store.add_cache_folder(triton_hooks.cache_folder()))
        if self._first_start is None:
            self._jobs.put(lambda: self._store.add_note(FIRST_START, seconds))

    def place(self) -> None:
        """Loads the kernels onto the GPU. It runs between two steps, as it would at their first launch."""
        while self.unplaced:
            name, variant, kernel = self.unplaced.popleft()
            try:
                triton_hooks.load_module(kernel)
            except Exception:
                # An autotuner compiles configurations that do not fit the GPU. A launch meets that anew.
                variant.in_memory.pop(variant.key, None)
                self._loaded.discard(name)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                job()
            except OSError as error:
                self._problem = (
                    f"Kernel records cannot be kept in {self._store.folder} ({error.strerror}). "
                    "Point VLLM_CACHE_ROOT at a writable folder."
                )
            except Exception as error:
                safe_hooks.record("kernel records", error)
            self._jobs.task_done()
            if not self._jobs.unfinished_tasks:
                self._notify()

    def _load(self, deadline: float) -> None:
        seconds = self._store.note(FIRST_START)
        self._first_start = seconds if isinstance(seconds, int | float) else None
        if self._device is None:
            return
        triton_hooks.use_device(self._device)
        names, decoded = self._store.names(), []
        for name in names:
            with contextlib.suppress(Exception):
                record = self._store.record(name)
                decoded.append((name, triton_hooks.variant_of(record), record["hash"]))

        def load_one(given: tuple[str, Variant, str]) -> None:
            name, variant, expected = given
            with contextlib.suppress(Exception):
                # Without the check, a record of other source code would serve the wrong kernel.
                if time.monotonic() < deadline and (kernel := variant.compile()).hash == expected:
                    self._loaded.add(name)
                    self.unplaced.append((name, variant, variant.in_memory.setdefault(variant.key, kernel)))

        # Side by side, since a kernel that is not in the disk cache has to be built.
        _on_threads(load_one, decoded)
        self._found = len(names)
        notes = {name: self._store.note(name) for name in self._store.note_names()}
        arena_bytes = notes.get(self._prefix + ARENA)
        self.arena_bytes = arena_bytes if isinstance(arena_bytes, int) else 0
        self._needs = {
            name.removeprefix(self._prefix): set(map(str, needed))
            for name, needed in notes.items()
            if name.startswith(self._prefix) and isinstance(needed, list)
        }

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._jobs.unfinished_tasks)

    @property
    def dropped(self) -> int:
        return max(0, self._found - self.loaded)

    @property
    def loaded(self) -> int:
        return len(self._loaded)

    def report(self) -> dict[str, Any]:
        return {
            "loading": self.is_busy,
            "covered": [name for name, needed in self._needs.items() if needed <= self._loaded],
            "first_start_seconds": self._first_start,
            "problem": self._problem,
        }
