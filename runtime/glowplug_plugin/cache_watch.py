"""Counts the builds that no hook sees, by the files that they leave in a compile cache.

Other ranks and pods may write to the same folders, and a file does not say who wrote it. So the folders are
read only after this process has itself written enough for a build. A warm worker hardly writes at all.
"""

import math
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import PurePath

from glowplug_plugin import cache_folders, safe_hooks
from glowplug_plugin.compiler_hooks import COMPILER_OF, HOOKED_CACHES, UNHOOKED
from glowplug_plugin.compiles import Compiles
from glowplug_plugin.own_writes import WRITES

CHECK_SECONDS = 1.0
# Less than this between two checks is a log. The smallest builds write several times as much.
BUILD_BYTES = 16 << 10
# A build's files appear within this time of its writes. It also allows for a file server's clock.
SETTLE_SECONDS = 2.0
# A hooked compile's record and its launcher are written after it, and their writes must settle too.
TRAIL_SECONDS = 3 * SETTLE_SECONDS
# The share of time that reading the folders may take in a process that writes all the time.
MAX_SHARE = 0.01
# The longest that a report waits for a slow volume.
WAIT_SECONDS = 3.0


class CacheWatch:
    """Watches `folders`, by cache, and counts in `compiles`. Only a thread of its own touches the disk."""

    def __init__(
        self, folders: Mapping[str, str], compiles: Compiles, is_helped: Callable[[], bool] = bool
    ) -> None:
        """`is_helped` tells whether glowplug itself is filling the caches, with no hook running."""
        self._folders, self._compiles, self._is_helped = folders, compiles, is_helped
        self._was_helped = False
        self._written, self._checked_at = 0, math.inf
        # While there are writes to explain: the files from `_since` on are looked at, until `_until`.
        self._since: float | None = None
        self._until = self._rest_until = self._helped_until = self._began_at = 0.0
        # When each entry that was counted was last written.
        self._counted: dict[PurePath, float] = {}
        self._asked = threading.Event()
        self._waiting: list[threading.Event] = []
        self._is_running = False

    def start(self) -> None:
        self.begin(time.time())
        self._is_running = True
        threading.Thread(target=self._run, name="glowplug-caches", daemon=True).start()

    def begin(self, now: float) -> None:
        """What was written up to now belongs to vLLM's start."""
        self._written, self._checked_at, self._began_at = WRITES.unexplained(), now, now

    def obey(self, command: Mapping[str, object]) -> None:
        if command["do"] == "load":
            # Loading the records may be over before the next check.
            self._was_helped = True
        elif command["do"] == "report" and self._is_running:
            self._waiting.append(done := threading.Event())
            self._asked.set()
            done.wait(WAIT_SECONDS)

    def _run(self) -> None:
        while True:
            self._asked.wait(CHECK_SECONDS)
            self._asked.clear()
            waiting = [self._waiting.pop() for _ in range(len(self._waiting))]
            safe_hooks.attempt("cache watch", self.check, time.time(), bool(waiting))
            for done in waiting:
                done.set()

    def check(self, now: float, fresh: bool = False) -> None:
        """Counts what is new. Unless `fresh`, it may put that off to keep within its share of time."""
        was_helped, self._was_helped = self._was_helped, self._is_helped()
        if was_helped or self._was_helped:
            self._helped_until = now
        written = WRITES.unexplained()
        if written - self._written >= BUILD_BYTES:
            self._until = now + SETTLE_SECONDS
            if self._since is None:
                self._since = max(self._began_at, self._checked_at - SETTLE_SECONDS)
        self._written, self._checked_at = written, now
        if fresh or now >= self._rest_until:
            started = time.monotonic()
            if self._since is not None:
                self._count_new(self._since)
                self._since = max(self._since, now - SETTLE_SECONDS) if now < self._until else None
            self._note_unhooked()
            self._rest_until = now + (time.monotonic() - started) / MAX_SHARE

    def _count_new(self, since: float) -> None:
        # By folder, since one build leaves several files.
        entries: dict[tuple[str, PurePath], list[cache_folders.File]] = {}
        for cache, file in cache_folders.written_since(self._folders, since):
            entries.setdefault((cache, file.path.parent), []).append(file)
        # Read after the folders, so that it covers a compile that began meanwhile.
        hooked_until = max(self._compiles.hooked_at, self._helped_until) + TRAIL_SECONDS
        for (cache, folder), files in entries.items():
            newest = max(file.mtime for file in files)
            if newest > self._until or (cache in HOOKED_CACHES and newest <= hooked_until):
                continue
            if newest > self._counted.get(folder, -math.inf) + SETTLE_SECONDS:
                largest = max(files, key=lambda file: file.size)
                self._compiles.add(COMPILER_OF.get(cache, cache), largest.name, 0, built=True)
            self._counted[folder] = newest

    def _note_unhooked(self) -> None:
        """vLLM imports these to see whether they exist. One that it uses also has a kernel in its cache."""
        for cache, modules in UNHOOKED.items():
            name, folder = COMPILER_OF[cache], self._folders.get(cache)
            is_new = name not in self._compiles.unseen and any(module in sys.modules for module in modules)
            if is_new and (folder is None or any(cache_folders.written_since({cache: folder}, 0))):
                self._compiles.unseen.add(name)
