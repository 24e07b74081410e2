"""Counts the kernels that Triton and torch.compile build, or load from their disk caches."""

import collections
import functools
import importlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from glowplug_plugin import safe_hooks, triton_hooks

RECENT = 16


class Compiles:
    """The count of this process's compiles, and the latest of them. `watch` installs the hooks."""

    def __init__(self) -> None:
        self.count = 0
        # Those that left no record, so that a later pod needs the same requests again.
        self.unrecorded = 0
        self.recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=RECENT)
        # How many Triton kernels were `built`, and how many `loaded` from disk. None if Triton cannot tell.
        self.sources: dict[str, int] | None = None
        # Called after each compile, with its record if it can have one.
        self.on_compile: Callable[[dict[str, str] | None], object] = lambda _: None

    def count_sources(self) -> None:
        """Call it before the model loads, so that vLLM's own kernels are counted too."""
        sources, lock = {"built": 0, "loaded": 0}, threading.Lock()

        def count(built: bool) -> None:
            with lock:
                sources["built" if built else "loaded"] += 1

        self.sources = sources if triton_hooks.on_compile(count) else None

    def watch(self) -> None:
        # vLLM has a monitor of its own, but it is off in eager mode and only writes to the log.
        if "triton.runtime.jit" in sys.modules:
            safe_hooks.attempt("Triton hook", self._watch_triton)
        safe_hooks.attempt("torch.compile hook", self._watch_dynamo)

    def _watch_triton(self) -> None:
        function = sys.modules["triton.runtime.jit"].JITFunction
        if hasattr(function, "_do_compile"):
            self._wrap(function, "_do_compile", _triton_name, _triton_record)
        else:
            # Up to Triton 3.4 there is only the finished kernel to see, and so no time.
            kernel = importlib.import_module("triton.compiler").CompiledKernel
            self._wrap(kernel, "__init__", lambda made, *_: str(made.name))

    def _watch_dynamo(self) -> None:
        module = importlib.import_module("torch._dynamo.convert_frame")
        self._wrap(module, "_compile", lambda code, *_: f"torch.compile of {code.co_name}")

    def _wrap(
        self, owner: Any, method: str, name: Callable[..., str], describe: Callable[..., Any] | None = None
    ) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            started, builds = time.monotonic(), self.sources and self.sources["built"]
            result = original(*args, **kwargs)
            self.count += 1
            label = safe_hooks.attempt("compile name", name, *args) or "unknown"
            seconds = round(time.monotonic() - started, 3)
            built = self.sources["built"] != builds if self.sources and describe else None
            self.recent.append(
                {"number": self.count, "name": label[:200], "seconds": seconds, "built": built}
            )
            record = describe and safe_hooks.attempt("kernel record", describe, result, *args)
            self.unrecorded += not record
            safe_hooks.attempt("kernel record", self.on_compile, record)
            return result

        setattr(owner, method, timed)


def _triton_name(function: Any, _key: Any, _signature: Any, _device: Any, constants: Any, *_: Any) -> str:
    """Names a kernel with its constants, which tell what kind of request needs this variant."""
    values = (f"{function.arg_names[path[0]]}={value}" for path, value in constants.items())
    return f"{function.__name__}({', '.join(values)})"


def _triton_record(kernel: Any, *given: Any) -> dict[str, str] | None:
    return None if kernel is None else triton_hooks.describe(triton_hooks.Variant(*given[:7]), kernel)
