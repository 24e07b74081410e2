"""Counts the kernels that Triton and torch.compile build, or load from their disk caches."""

import collections
import functools
import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

from glowplug_plugin import safe_hooks

RECENT = 16


class Compiles:
    """The count of this process's compiles, and the latest of them. `watch` installs the hooks."""

    def __init__(self) -> None:
        self.count = 0
        self.recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=RECENT)

    def watch(self) -> None:
        # vLLM has a monitor of its own, but it is off in eager mode and only writes to the log.
        if "triton.runtime.jit" in sys.modules:
            safe_hooks.attempt("Triton hook", self._watch_triton)
        safe_hooks.attempt("torch.compile hook", self._watch_dynamo)

    def _watch_triton(self) -> None:
        function = sys.modules["triton.runtime.jit"].JITFunction
        if hasattr(function, "_do_compile"):
            self._wrap(function, "_do_compile", _triton_name)
        else:
            # Up to Triton 3.4 there is only the finished kernel to see, and so no time.
            kernel = importlib.import_module("triton.compiler").CompiledKernel
            self._wrap(kernel, "__init__", lambda made, *_: str(made.name))

    def _watch_dynamo(self) -> None:
        module = importlib.import_module("torch._dynamo.convert_frame")
        self._wrap(module, "_compile", lambda code, *_: f"torch.compile of {code.co_name}")

    def _wrap(self, owner: Any, method: str, name: Callable[..., str]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.monotonic()
            result = original(*args, **kwargs)
            self.count += 1
            label = safe_hooks.attempt("compile name", name, *args) or "unknown"
            seconds = round(time.monotonic() - started, 3)
            self.recent.append({"number": self.count, "name": label[:200], "seconds": seconds})
            return result

        setattr(owner, method, timed)


def _triton_name(function: Any, _key: Any, _signature: Any, _device: Any, constants: Any, *_: Any) -> str:
    """Names a kernel with its constants, which tell what kind of request needs this variant."""
    values = (f"{function.arg_names[path[0]]}={value}" for path, value in constants.items())
    return f"{function.__name__}({', '.join(values)})"
