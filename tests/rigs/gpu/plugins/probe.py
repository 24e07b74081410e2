"""Reads torch's allocator and counts compiles, sharing no code with glowplug, so that it can check it.

Start vLLM with `--worker-extension-cls probe.Probe` and VLLM_SERVER_DEV_MODE=1, then POST
`{"method": "probe_read"}` to /collective_rpc. It works on a real GPU too.
"""

import torch
import triton

MIB = 1 << 20
compiles = []
loads = []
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


class Probe:
    def probe_read(self):
        stats = torch.cuda.memory_stats_as_nested_dict()
        return {
            "reserved": stats["reserved_bytes"]["all"]["current"] // MIB,
            "allocated": stats["allocated_bytes"]["all"]["current"] // MIB,
            "allocated_peak": stats["allocated_bytes"]["all"]["peak"] // MIB,
            "device_free": torch.cuda.mem_get_info()[0] // MIB,
            "allocs": stats["num_device_alloc"],
            "retries": stats["num_alloc_retries"],
            "ooms": stats["num_ooms"],
            "compiles": compiles + ["torch.compile"] * torch._dynamo.utils.counters["frames"]["total"],
            "loads": loads,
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
