"""Run by test_triton_hooks.py in the rig's own Python."""

import torch
import triton
import triton.language as tl

from glowplug_plugin import triton_hooks


@triton.jit
def store(out, value: tl.constexpr):
    tl.store(out, value)


loads, out = [], torch.empty(1, dtype=torch.int32, device="cuda")
triton.knobs.runtime.kernel_load_end_hook.add(lambda *given: loads.append(given))
assert triton_hooks.on_compile(lambda _: None)
store[(1,)](out, 1)
store.warmup(out, 2, grid=(1,))
too_large = store.warmup(out, 3, grid=(1,))
too_large.metadata = too_large.metadata._replace(shared=1 << 30)
assert len(loads) == 1

triton_hooks.load_unlaunched(0)
assert len(loads) == 2
store[(1,)](out, 2)
assert len(loads) == 2
# The kernel that could not be loaded is left to its launch, which reads it from the disk again.
store[(1,)](out, 3)
assert len(loads) == 3
