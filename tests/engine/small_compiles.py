"""Run by test_compilers.py in the rig's own Python. Each function has one real compiler build something."""

import importlib
import os
import sys
import time
from pathlib import Path

# The rig sets this one to its own folder.
os.environ["FLASHINFER_WORKSPACE_BASE"] = os.environ["HOME"]

import torch

from glowplug_plugin import cache_folders, compiler_hooks, safe_hooks
from glowplug_plugin.cache_watch import CacheWatch
from glowplug_plugin.compiles import Compiles

compiles = Compiles()
watch = CacheWatch(cache_folders.resolve(os.environ, [])[0], compiles)
# Before any compiler is imported.
compiles.watch()
watch.begin(time.time())


def counted(work):
    """What the hooks and the caches' watch count while `work` runs."""
    compiles.recent.clear()
    work()
    watch.check(time.time(), fresh=True)
    return [(each["compiler"], each["name"], each["built"]) for each in compiles.recent]


def expect(work, *wanted):
    assert (found := counted(work)) == list(wanted), found


def hooks():
    for hook in compiler_hooks.HOOKS:
        found = importlib.import_module(hook.module)
        for name in hook.path.split("."):
            found = getattr(found, name)
        assert found.__code__.co_name == "counting", hook
    assert compiles.unseen == set()


def flashinfer():
    from flashinfer.jit.core import gen_jit_spec

    source = Path.home() / "empty.cu"
    source.write_text("__global__ void empty() {}")
    expect(gen_jit_spec("empty", [source]).build_and_load, ("FlashInfer", "empty", True))
    expect(gen_jit_spec("empty", [source]).build_and_load, ("FlashInfer", "empty", False))


def cute():
    from cutlass import cute

    class Empty:
        @cute.kernel
        def kernel(self):
            pass

        @cute.jit
        def __call__(self):
            self.kernel().launch(grid=(1, 1, 1), block=(1, 1, 1))

    made, file = [], str(Path.home() / "empty.o")
    name = "cute.<locals>.Empty.__call__"
    expect(lambda: made.append(cute.compile(Empty(), options="--enable-tvm-ffi")), ("CuTe DSL", name, None))
    made[0].export_to_c(file, function_name="empty")
    expect(lambda: cute.runtime.load_module(file, enable_tvm_ffi=True), ("CuTe DSL", "empty.o", False))


def tilelang():
    import tilelang.language as tl
    from tilelang import jit
    from tilelang.cache import _dispatch_map

    def ones():
        @tl.prim_func
        def fill(out: tl.Tensor((32,), "float32")):
            with tl.Kernel(1, threads=32):
                for index in tl.Parallel(32):
                    out[index] = 1

        return fill

    kernel = jit(ones)
    expect(kernel, ("TileLang", "fill", True))
    expect(kernel)
    for cache in _dispatch_map.values():
        cache._memory_cache.clear()
    expect(jit(ones), ("TileLang", "fill", False))


def inductor():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.fx.experimental.proxy_tensor import make_fx

    def wave(values):
        return values.sin() + 1

    values, made = torch.empty(1 << 16, device="cuda"), []
    # The pretend GPU has no clock.
    CachingAutotuner.bench = lambda *_, **__: 1.0
    graph = make_fx(wave)(values)
    expect(lambda: made.append(torch._inductor.compile(graph, [values])), ("Inductor", "a graph", None))
    expect(lambda: made[0](values), ("Inductor", "autotuning of triton_poi_fused_add_sin_0", None))
    expect(lambda: made[0](values))
    # Here dynamo calls Inductor.
    compiled = torch.compile(wave)
    expect(lambda: compiled(values[:8]), ("torch.compile", "torch.compile of wave", None))
    expect(lambda: compiled(values[:8]))


def deep_gemm():
    from vllm.third_party import deep_gemm

    expect(lambda: None)
    assert compiles.unseen == set()
    scales = torch.empty(64, 8, device="cuda")
    [(compiler, name, built)] = counted(lambda: deep_gemm.get_mn_major_tma_aligned_tensor(scales))
    assert (compiler, built, compiles.unseen) == ("DeepGEMM", True, {"DeepGEMM"})
    assert name.startswith("deep-gemm/cache/transpose_fp32"), name
    expect(lambda: deep_gemm.get_mn_major_tma_aligned_tensor(scales))


globals()[sys.argv[1]]()
assert safe_hooks.errors == {}, safe_hooks.errors
