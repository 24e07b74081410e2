"""Builds the sampler's kernels into Triton's disk cache while vLLM is still starting.

A first pod's sweeps would otherwise build some 250 kernels, one after another. This runs in a process of
its own, at low priority and with no GPU, so that it takes neither vLLM's interpreter lock nor its memory.
"""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from glowplug_plugin import host, triton_hooks
from glowplug_plugin.channel import DIR_ENV

MAX_THREADS = 4
# The process takes about 1 GiB. The container must have this much left, since vLLM's own use still grows.
NEEDED_BYTES = 6 << 30


def threads() -> int:
    return min(MAX_THREADS, len(os.sched_getaffinity(0)))


class Builder:
    """Starts and stops the process. It prints a character for each kernel that it builds."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._built = 0

    def start(self, steps: list[str], sampler: dict[str, Any], gpu: dict[str, Any], folder: str) -> None:
        memory = host.sample()["host"]
        if memory and memory["limit_bytes"] and memory["limit_bytes"] - memory["used_bytes"] < NEEDED_BYTES:
            return
        env = {name: value for name, value in os.environ.items() if name != DIR_ENV}
        env |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_PLUGINS": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        env["TRITON_CACHE_DIR"] = folder
        command = [sys.executable, "-m", __name__, json.dumps([steps, sampler, gpu, os.getpid()])]
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(command, env=env, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)

    def built(self) -> int:
        if self._process and self._process.stdout:
            self._built += len(self._process.stdout.read() or b"")
            self._process.poll()
        return self._built

    def stop(self) -> None:
        if self._process:
            self._process.kill()


def build(steps: list[str], sampler: dict[str, Any], gpu: dict[str, Any], parent: int) -> None:
    os.nice(19)
    # vLLM logs to standard output, which is for the count alone.
    counter = os.dup(1)
    os.dup2(2, 1)
    from glowplug_plugin.vllm_rehearsal import REHEARSALS

    variants = triton_hooks.collect_launches(gpu)
    triton_hooks.on_compile(lambda built: built and os.write(counter, b"."))

    def compile_unless_orphaned(variant: triton_hooks.Variant) -> None:
        if os.getppid() == parent:
            variant.compile()

    with ThreadPoolExecutor(threads()) as pool:
        for step in steps:
            # Another vLLM's sampler may differ. Its sweeps then build what they need.
            with contextlib.suppress(Exception):
                REHEARSALS[step](sampler)
            for variant in variants.values():
                pool.submit(compile_unless_orphaned, variant)
            variants.clear()


if __name__ == "__main__":
    build(*json.loads(sys.argv[1]))
