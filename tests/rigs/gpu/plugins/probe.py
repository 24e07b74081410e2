"""Reads torch's allocator and counts compiles, sharing no code with glowplug, so that it can check it.

Start vLLM with `--worker-extension-cls probe.Probe` and VLLM_SERVER_DEV_MODE=1, then POST
`{"method": "probe_read"}` to /collective_rpc. It works on a real GPU too.

Only Triton and CuTe DSL are hooked. The work of other compilers is seen where it ends up: as a kernel in
the pretend driver, or as a library in this process.
"""

import ctypes
import sys
from pathlib import Path

import torch
import triton

MIB = 1 << 20
compiles = []
loads = []
libraries = {}
held = []


def _count_compiles():
    # Every kernel that Triton builds, or loads from its disk cache, goes through here once.
    init = triton.compiler.CompiledKernel.__init__

    def counted(self, *args, **kwargs):
        init(self, *args, **kwargs)
        compiles.append(self.name)

    triton.compiler.CompiledKernel.__init__ = counted
    # A kernel that is in memory is still put on the GPU at its first launch.
    triton.knobs.runtime.kernel_load_end_hook.add(lambda _module, _function, name, *_: loads.append(name))


_count_compiles()


def _count_cute_compiles():
    """CuTe DSL loads its kernels past the pretend driver, so its MLIR passes are counted."""
    module = sys.modules.get("cutlass.base_dsl.compiler")
    if module is None or hasattr(module, "probed"):
        return
    module.probed, compile_ = True, module.Compiler.compile

    def counted(*args, **kwargs):
        compiles.append("CuTe DSL")
        return compile_(*args, **kwargs)

    module.Compiler.compile = counted
    # It was imported since the last reading, and may have compiled unseen.
    compiles.append("CuTe DSL")


def _driver_loads():
    """The kernels that anybody has put on the pretend GPU. A real driver keeps no such list."""
    names = getattr(ctypes.CDLL(None), "fakecuda_kernel_names", None)
    if names is None:
        return []
    names.restype = ctypes.c_char_p
    return names().decode().splitlines()


def _built_libraries():
    """The mapped code that was not installed, in the order first seen. FlashInfer's modules are such."""
    installed = (sys.prefix, sys.base_prefix, "/usr/", "/lib")
    for line in Path("/proc/self/maps").read_text().splitlines():
        _, permissions, *_, path = line.split(maxsplit=5)
        if "x" in permissions and ".so" in path and ("jit_cache" in path or not path.startswith(installed)):
            libraries[path.removesuffix(" (deleted)")] = None
    return [Path(path).name for path in libraries]


class Probe:
    def probe_read(self):
        _count_cute_compiles()
        frames = torch._dynamo.utils.counters["frames"]["total"]
        compiles.extend(["torch.compile"] * (frames - compiles.count("torch.compile")))
        stats = torch.cuda.memory_stats_as_nested_dict()
        return {
            "reserved": stats["reserved_bytes"]["all"]["current"] // MIB,
            "allocated": stats["allocated_bytes"]["all"]["current"] // MIB,
            "allocated_peak": stats["allocated_bytes"]["all"]["peak"] // MIB,
            "device_free": torch.cuda.mem_get_info()[0] // MIB,
            "allocs": stats["num_device_alloc"],
            "retries": stats["num_alloc_retries"],
            "ooms": stats["num_ooms"],
            "compiles": compiles,
            "loads": loads,
            "driver_loads": _driver_loads(),
            "libraries": _built_libraries(),
        }

    def probe_flush(self):
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def probe_sampler(self):
        """vLLM's own last warm-up step, which its extensible KV cache undoes."""
        runner = self.model_runner
        _, hidden = runner._dummy_run(num_tokens=self.scheduler_config.max_num_seqs, skip_eplb=True)
        runner._dummy_sampler_run(hidden_states=hidden)

    def probe_hold(self, mib):
        """Keeps a live tensor, as a leak would."""
        held.append(torch.empty(int(mib) * MIB, dtype=torch.uint8, device="cuda"))

    def probe_release(self):
        held.clear()
