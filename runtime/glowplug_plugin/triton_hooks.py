"""Every use of Triton's internals for recording kernels, and for compiling them without a launch.

Triton compiles a function once for each specialisation: its argument types, constants and options.
"""

import contextlib
import copy
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

_JIT = "triton.runtime.jit"
# The functions that were compiled since `on_compile`, by id: hashing one would parse its source.
_compiled: dict[int, Any] = {}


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
        function = getattr(given.get("src"), "fn", None)
        _compiled[id(function)] = function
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
    get_group, get_file = manager.get_group, manager.get_file

    def elsewhere(cache: Any) -> Iterator[Any]:
        for folder in folders:
            other = copy.copy(cache)
            other.cache_dir = str(Path(folder, cache.key))
            yield other

    def copy_kernel(cache: Any, name: str) -> None:
        if files := next(filter(None, (get_group(other, name) for other in elsewhere(cache))), None):
            cache.put_group(
                name, {each: cache.put(Path(at).read_bytes(), each) for each, at in files.items()}
            )

    def copy_file(cache: Any, name: str) -> None:
        """An autotuner's result, without which it would time all its kernels again."""
        if path := next(filter(None, (get_file(other, name) for other in elsewhere(cache))), None):
            cache.put(Path(path).read_bytes(), name)

    def or_copied(get: Any, copy_in: Callable[[Any, str], None]) -> Any:
        def getter(cache: Any, filename: str) -> Any:
            if found := get(cache, filename):
                return found
            with contextlib.suppress(Exception):
                copy_in(cache, filename)
            return get(cache, filename)

        return getter

    manager.get_group, manager.get_file = or_copied(get_group, copy_kernel), or_copied(get_file, copy_file)


def describe(variant: Variant, kernel: Any) -> dict[str, str] | None:
    """Returns what another process needs to compile the same kernel, or None if a record cannot hold that."""
    function, serialize = variant.function, sys.modules[_JIT].serialize_specialization_data
    known = {**variant._asdict(), "name": function._fn_name, "target": variant.target}
    try:
        record = {
            "module": function.__module__,
            "name": function.__qualname__,
            # A kernel that is still being compiled on another thread has no hash of its own.
            "hash": vars(kernel)["hash"],
            # Later versions take the target too.
            "variant": serialize(*(known[name] for name in inspect.signature(serialize).parameters)),
        }
        decoded = variant_of(record)
    except Exception:
        return None
    # The hash does not tell the constant "fp16" from the dtype that it is decoded as, although the code may.
    is_same = decoded.function is function and repr(decoded.constants) == repr(variant.constants)
    return record if is_same else None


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


def load_unlaunched(device: int) -> None:
    """Loads onto the GPU every kernel that is compiled, and that no launch has tried to load.

    vLLM compiles many variants as it starts, such as one for each range of context lengths, and launches few.
    """
    for function in list(_compiled.values()):
        in_memory, *_ = getattr(function, "device_caches", {}).get(device) or [{}]
        for key, kernel in list(in_memory.items()):
            # A kernel that is still being compiled on another thread has no `_run` of its own.
            if vars(kernel).get("_run", "absent") is None:
                try:
                    load_module(kernel)
                except Exception:
                    # It may not fit the GPU. A launch then meets that anew.
                    in_memory.pop(key, None)


def collect_launches(capability: int) -> dict[Any, Variant]:
    """Turns every launch in this process into an entry of the returned dict, so that it needs no GPU.

    `capability` is that of the NVIDIA GPU to compile for, such as 90.
    """
    triton, variants = importlib.import_module("triton"), {}
    gpu_target = importlib.import_module("triton.backends.compiler").GPUTarget("cuda", capability, 32)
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
