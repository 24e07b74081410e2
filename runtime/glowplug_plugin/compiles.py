"""Counts the kernels that a worker's compilers build, or load from their disk caches."""

import collections
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from glowplug_plugin import compiler_hooks, safe_hooks, triton_hooks
from glowplug_plugin.compiler_hooks import Hook
from glowplug_plugin.import_watch import ImportWatch
from glowplug_plugin.own_writes import WRITES

RECENT = 16


class Compiles:
    """The count of this process's compiles, and the latest of them. `watch` installs the hooks."""

    def __init__(self) -> None:
        self.count = 0
        self.recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=RECENT)
        # Compilers that are in use, and whose builds or loads cannot all be seen.
        self.unseen: set[str] = set()
        # How many Triton kernels were `built`, and how many `loaded` from disk. None if Triton cannot tell.
        self.sources: dict[str, int] | None = None
        # Called after each compile, with its record if it can have one.
        self.on_compile: Callable[[dict[str, str] | None], object] = lambda _: None
        self._lock = threading.Lock()
        # The threads that are inside a compiler, and when one last left it.
        self._compiling: set[int] = set()
        self._left_at = 0.0

    @property
    def hooked_at(self) -> float:
        """When a hooked compiler last ran, in Unix time."""
        return time.time() if self._compiling else self._left_at

    def count_sources(self) -> None:
        """Call it before the model loads, so that vLLM's own kernels are counted too."""
        sources = {"built": 0, "loaded": 0}

        def count(built: bool) -> None:
            with self._lock:
                sources["built" if built else "loaded"] += 1

        self.sources = sources if triton_hooks.on_compile(count) else None

    def watch(self) -> None:
        # vLLM has a monitor of its own, but it is off in eager mode and only writes to the log.
        imports = ImportWatch()
        for hook in compiler_hooks.HOOKS:
            imports.when_imported(hook.module, functools.partial(self._install, hook))

    def add(
        self,
        compiler: str,
        name: str,
        seconds: float,
        built: bool | None,
        record: dict[str, str] | None = None,
    ) -> None:
        """Counts one compile, on any thread."""
        seen = {"compiler": compiler, "name": name[:200], "seconds": round(seconds, 3), "built": built}
        with self._lock:
            self.recent.append({"number": self.count + 1, **seen})
            self.count += 1
        self.on_compile(record)

    def _install(self, hook: Hook, module: ModuleType | None) -> None:
        *outer, method = hook.path.split(".")
        owner = functools.reduce(lambda found, name: getattr(found, name, None), outer, module)
        if callable(original := getattr(owner, method, None)):
            setattr(owner, method, self._counting(hook, original))
        elif hook.otherwise:
            self._install(hook.otherwise, sys.modules.get(hook.otherwise.module))
        else:
            self.unseen.add(hook.compiler)

    def _counting(self, hook: Hook, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def counting(*args: Any, **kwargs: Any) -> Any:
            # A compiler that another one calls is a part of that one's stall.
            if (thread := threading.get_ident()) in self._compiling:
                return original(*args, **kwargs)
            started, before = time.monotonic(), self._build_mark(hook, args, kwargs)
            self._compiling.add(thread)
            try:
                with WRITES.explained():
                    result = original(*args, **kwargs)
            finally:
                self._left_at = time.time()
                self._compiling.discard(thread)
            seconds = time.monotonic() - started
            safe_hooks.attempt("compile count", self._finished, hook, args, kwargs, result, seconds, before)
            return result

        return counting

    def _build_mark(self, hook: Hook, args: Any, kwargs: Any) -> int | None:
        """A figure that a build changes and a load does not. None if there is no such figure."""
        if hook is compiler_hooks.TRITON_HOOK:
            return self.sources["built"] if self.sources else None
        with contextlib.suppress(Exception):
            if callable(hook.built):
                file = hook.built(*args, **kwargs)
                return file.stat().st_mtime_ns if file.exists() else 0
        return None

    def _finished(self, hook: Hook, args: Any, kwargs: Any, result: Any, seconds: float, before: Any) -> None:
        built = hook.built if isinstance(hook.built, bool) else None
        if before is not None:
            built = self._build_mark(hook, args, kwargs) != before
        name, record = "unknown", None
        # Another version's arguments cost only the name.
        with contextlib.suppress(Exception):
            name = hook.name(*args, **kwargs)
        if hook is compiler_hooks.TRITON_HOOK and result is not None:
            record = safe_hooks.attempt("kernel record", _triton_record, result, *args)
        self.add(hook.compiler, name, seconds, built, record)


def _triton_record(kernel: Any, *given: Any) -> dict[str, str] | None:
    return triton_hooks.describe(triton_hooks.Variant(*given[:7]), kernel)
