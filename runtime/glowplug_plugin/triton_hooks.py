"""Every use of Triton's internals for recording kernels, and for compiling them without a launch.

Triton compiles a function once for each specialisation: its argument types, constants and options.
"""

import contextlib
import copy
import importlib
import inspect
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

_JIT = "triton.runtime.jit"


class Variant(NamedTuple):
    """One specialisation of a function. These are the arguments of `JITFunction._do_compile`."""

    function: Any
    key: str
    signature: Any
    device: int
    constants: Any
    options: Any
    attrs: Any

    @property
    def in_memory(self) -> dict[str, Any]:
        """The function's compiled kernels by key, in which a launch looks."""
        kernels: dict[str, Any] = self.function.device_caches[self.device][0]
        return kernels

    @property
    def target(self) -> Any:
        return self.function.device_caches[self.device][2]

    def compile(self) -> Any:
        """Builds the kernel or reads it from the disk cache, on any thread. No launch will find it yet."""
        source = self.function.ASTSource(self.function, self.signature, self.constants, self.attrs)
        return self.function.compile(source, target=self.target, options=self.options.__dict__)


def can_record() -> bool:
    """Whether this process uses Triton 3.5 or later."""
    return _JIT in sys.modules and hasattr(sys.modules[_JIT].JITFunction, "_do_compile")


def version() -> str:
    return str(sys.modules["triton"].__version__)


def target() -> dict[str, Any]:
    """The GPU's architecture, as Triton's compiler knows it."""
    return dict(vars(sys.modules["triton"].runtime.driver.active.get_current_target()))


def use_device(index: int) -> None:
    """Gives this thread the worker's GPU. A new thread starts with the first one."""
    sys.modules["triton"].runtime.driver.active.set_current_device(index)


def on_compile(callback: Callable[[bool], object]) -> bool:
    """Calls back with whether a kernel was built, rather than read from disk. False if Triton cannot tell."""
    if "triton.knobs" not in sys.modules:
        return False
    knobs = sys.modules["triton.knobs"].compilation
    earlier = knobs.listener

    def listener(**given: Any) -> None:
        callback(not given.get("cache_hit"))
        if earlier:
            earlier(**given)

    knobs.listener = listener
    return True


def cache_folder() -> str:
    return str(sys.modules["triton.knobs"].cache.dir)


def also_look_in(folders: Collection[str]) -> None:
    """Has Triton copy a kernel from one of these cache folders, where it would otherwise build it.

    Without TRITON_CACHE_DIR, vLLM and torch.compile move the cache as they start, to a folder that depends on
    the flags, and on whether they compile the model or load it.
    """
    manager = importlib.import_module("triton.runtime.cache").FileCacheManager
    original = manager.get_group

    def copied(cache: Any, name: str) -> Any:
        other = copy.copy(cache)
        for folder in folders:
            other.cache_dir = str(Path(folder, cache.key))
            if files := original(other, name):
                paths = {each: cache.put(Path(path).read_bytes(), each) for each, path in files.items()}
                cache.put_group(name, paths)
                return paths
        return None

    def get_group(cache: Any, filename: str) -> Any:
        with contextlib.suppress(Exception):
            return original(cache, filename) or copied(cache, filename)
        return original(cache, filename)

    manager.get_group = get_group


def describe(variant: Variant, kernel: Any) -> dict[str, str] | None:
    """Returns what another process needs to compile the same kernel, or None if JSON cannot hold that."""
    function, serialize = variant.function, sys.modules[_JIT].serialize_specialization_data
    known = {**variant._asdict(), "name": function._fn_name, "target": variant.target}
    try:
        # Later versions take the target too. vLLM wraps the function, to return None where it would raise.
        text = serialize(*(known[name] for name in inspect.signature(serialize).parameters))
    except (TypeError, ValueError):
        return None
    # A kernel that is still being compiled on another thread has no hash of its own.
    if not (text and (digest := vars(kernel).get("hash"))):
        return None
    return {"module": function.__module__, "name": function.__qualname__, "hash": digest, "variant": text}


def variant_of(record: dict[str, str]) -> Variant:
    """The reverse of `describe`. It raises if the function is gone, or the record is for another GPU."""
    function: Any = importlib.import_module(record["module"])
    for name in record["name"].split("."):
        function = getattr(function, name)
    while not isinstance(function, sys.modules[_JIT].JITFunction):
        function = function.fn  # An autotuner, or heuristics.
    # `preload` would let launches use the kernel before its hash is checked, so a copy only decodes.
    decoder = copy.copy(function)
    decoder._do_compile = lambda *given, **_: Variant(function, *given[:6])
    variant: Variant = decoder.preload(record["variant"])
    return variant


def load_module(kernel: Any) -> None:
    """Loads the kernel onto the GPU, which its first launch would otherwise do."""
    kernel._init_handles()


def collect_launches(gpu: dict[str, Any]) -> dict[Any, Variant]:
    """Turns every launch in this process into an entry of the returned dict, for a process with no GPU."""
    triton, variants = importlib.import_module("triton"), {}
    gpu_target = importlib.import_module("triton.backends.compiler").GPUTarget(**gpu)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: gpu_target,
        )
    )

    def collect(function: Any, *given: Any) -> None:
        # With no kernel in return, Triton launches nothing.
        variant = Variant(function, *given[:6])
        variants[function._fn_name, variant.key] = variant

    triton.JITFunction._do_compile = collect
    return variants
