"""The table of compilers, and where each can be seen to build a kernel or to load one from disk.

A hook's function must run only after a miss in the compiler's memory, never for each launch.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

TRITON = "Triton"


class Hook(NamedTuple):
    compiler: str
    module: str
    # The function or the method within the module.
    path: str
    # Names the kernel, given the call's arguments.
    name: Callable[..., str]
    # Whether the call builds or loads. If it may do either: the file that only a build writes.
    built: bool | Callable[..., Path] | None = None
    # For a version that lacks this function.
    otherwise: "Hook | None" = None


def _triton(
    function: Any, _key: Any, _signature: Any, _device: Any, constants: Any, *_: Any, **__: Any
) -> str:
    """Names a kernel with its constants, which tell what kind of request needs this variant."""
    given = ((function.arg_names[path[0]], value) for path, value in constants.items() if value is not None)
    # Triton's own constants, such as a stride of 1, go last, since a long name is cut.
    values = (f"{name}={value}" for name, value in sorted(given, key=lambda each: not each[0].isupper()))
    return f"{function.__name__}({', '.join(values)})"


def _inductor(tuner: Any, *_: Any, **__: Any) -> str:
    return str(tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__)


def _cute(_dsl: Any, _module: Any, _hash: Any, mangled: str, *_: Any, **named: Any) -> str:
    """A kernel is often the `__call__` of a class, which only the qualified name shows."""
    return str(getattr(named.get("funcBody"), "__qualname__", mangled))


def _tilelang(kernel: Any, *_: Any, **__: Any) -> str:
    return str(kernel.prim_func.attrs["global_symbol"])


_TUNER = "torch._inductor.runtime.triton_heuristics"
TRITON_HOOK = Hook(
    TRITON,
    "triton.runtime.jit",
    "JITFunction._do_compile",
    _triton,
    # Up to Triton 3.4 there is only the finished kernel to see, and so no time.
    otherwise=Hook(
        TRITON, "triton.compiler.compiler", "CompiledKernel.__init__", lambda made, *_, **__: str(made.name)
    ),
)
HOOKS = (
    TRITON_HOOK,
    Hook(
        "torch.compile",
        "torch._dynamo.convert_frame",
        "_compile",
        lambda code, *_, **__: f"torch.compile of {code.co_name}",
    ),
    # vLLM calls Inductor without dynamo too, and a compiled graph tunes its kernels at their first launch.
    Hook("Inductor", "torch._inductor.compile_fx", "compile_fx", lambda *_, **__: "a graph"),
    Hook("Inductor", _TUNER, "CachingAutotuner.precompile", _inductor),
    Hook("Inductor", _TUNER, "CachingAutotuner._precompile_config", _inductor),
    Hook(
        "Inductor",
        _TUNER,
        "CachingAutotuner.autotune_to_one_config",
        lambda tuner, *_, **__: f"autotuning of {_inductor(tuner)}",
    ),
    Hook(
        "FlashInfer",
        "flashinfer.jit.core",
        "JitSpec.build_and_load",
        lambda spec, *_, **__: str(spec.name),
        built=lambda spec, *_, **__: Path(spec.get_library_path()),
    ),
    Hook("CuTe DSL", "cutlass.base_dsl.dsl", "BaseDSL.compile_and_cache", _cute),
    Hook(
        "CuTe DSL",
        "cutlass.base_dsl.export.external_binary_module",
        "ExternalBinaryModule.__init__",
        lambda _module, file_path, *_, **__: Path(file_path).name,
        built=False,
    ),
    Hook("TileLang", "tilelang.jit.kernel", "JITKernel._compile_and_create_adapter", _tilelang, built=True),
    Hook(
        "TileLang", "tilelang.jit.kernel", "JITKernel._create_adapter_from_database", _tilelang, built=False
    ),
)

# The compiler that fills each cache of `cache_folders`. Any other cache stands for itself.
COMPILER_OF = {
    "triton": TRITON,
    "torch-compile": "torch.compile",
    "inductor": "Inductor",
    "inductor-headers": "Inductor",
    "flashinfer": "FlashInfer",
    "flash-attention": "CuTe DSL",
    "cute-dsl": "CuTe DSL",
    "quack": "CuTe DSL",
    "tilelang": "TileLang",
    "deep-gemm": "DeepGEMM",
    "humming": "Humming",
    "cuda": "CUDA driver",
}
HOOKED_CACHES = {cache for cache, name in COMPILER_OF.items() if any(hook.compiler == name for hook in HOOKS)}
# These have no hook, so a build shows only as new files, and a load not at all. DeepGEMM does both in C++,
# inside the call that launches the kernel. By their caches: the modules that they are imported as.
UNHOOKED = {"deep-gemm": ("deep_gemm", "vllm.third_party.deep_gemm"), "humming": ("humming.jit.runtime",)}
