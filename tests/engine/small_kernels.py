"""Run by test_triton_hooks.py in the rig's own Python."""

import os
import sys

import torch
import triton
import triton.language as tl
from triton.runtime.cache import FileCacheManager

from glowplug_plugin import triton_hooks
from glowplug_plugin.compiles import Compiles


@triton.jit
def store(out, mode: tl.constexpr):
    tl.store(out, 1 if mode == "fp16" else 2)


def made_at_run_time():
    @triton.jit
    def inner(out):
        tl.store(out, 3)

    return inner


compiles, records, out = Compiles(), [], torch.empty(1, dtype=torch.int32, device="cuda")
compiles.count_sources()
compiles.watch()
compiles.on_compile = records.append
store[(1,)](out, "plain")
# Triton would decode this constant as a dtype, and build the other branch under the same hash.
store[(1,)](out, "fp16")
made_at_run_time()[(1,)](out)
assert [record is not None for record in records] == [True, False, False], records
assert compiles.sources == {"built": 3, "loaded": 0}
FileCacheManager("key").put("timings", "tuned.json")

triton_hooks.also_look_in(["/nowhere", triton_hooks.cache_folder()])
os.environ["TRITON_CACHE_DIR"] = moved = f"{sys.argv[1]}/moved"
kernel = triton_hooks.variant_of(records[0]).compile()
assert (kernel.hash, compiles.sources) == (records[0]["hash"], {"built": 3, "loaded": 1})
assert all(path.startswith(moved) for path in kernel.metadata_group.values())
assert FileCacheManager("key").get_file("tuned.json").startswith(moved)
assert FileCacheManager("key").get_file("other.json") is None
