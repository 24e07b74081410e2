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
from pathlib import Path
from typing import Any

from glowplug_plugin import host, triton_hooks
from glowplug_plugin.channel import DIR_ENV

MAX_THREADS = 4
# The process takes about 1 GiB. The container must have this much left, since vLLM's own use still grows.
NEEDED_BYTES = 6 << 30
# In the folder that is shared with the agent.
STARTED_FILE = "builder-started"


def threads() -> int:
    """How many threads the builder may have. With 0 it does not run."""
    memory, limit = host.sample()["host"], host.cpu_limit()
    if memory and memory["limit_bytes"] and memory["limit_bytes"] - memory["used_bytes"] < NEEDED_BYTES:
        return 0
    # A CPU limit throttles the whole container, whatever the priorities, so a core of it is left to vLLM.
    return min(MAX_THREADS, len(os.sched_getaffinity(0)) if limit is None else max(0, int(limit) - 1))


class Builder:
    """Starts and stops the process, which prints a character for each kernel that it builds."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._built = 0

    def start(self, steps: list[str], sampler: dict[str, Any], folder: str) -> None:
        """Builds the kernels of these warm-up steps in `folder`, unless the pod has had a builder."""
        if not (count := threads()):
            return
        try:
            # One for all ranks, and none after a restart, in case it used up the container's memory.
            Path(os.environ[DIR_ENV], STARTED_FILE).touch(exist_ok=False)
        except OSError:
            return
        env = {name: value for name, value in os.environ.items() if name != DIR_ENV}
        env |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_PLUGINS": "", "TRITON_CACHE_DIR": folder}
        env["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-m", __name__, json.dumps([steps, sampler, count, os.getpid()])]
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(command, env=env, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
        os.setpriority(os.PRIO_PROCESS, self._process.pid, 19)
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)

    def built(self) -> int:
        if self._process and self._process.stdout:
            self._built += len(self._process.stdout.read() or b"")
            self._process.poll()
        return self._built

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if self._process:
            self._process.kill()


def build(steps: list[str], sampler: dict[str, Any], count: int, parent: int) -> None:
    # vLLM logs to standard output, which is for the count alone.
    counter = os.dup(1)
    os.dup2(2, 1)
    from glowplug_plugin.vllm_rehearsal import REHEARSALS

    variants = triton_hooks.collect_launches(sampler["capability"])
    triton_hooks.on_compile(lambda built: built and os.write(counter, b"."))

    def compile_unless_orphaned(variant: triton_hooks.Variant) -> None:
        if os.getppid() == parent:
            variant.compile()

    with ThreadPoolExecutor(count) as pool:
        for step in steps:
            # Another vLLM's sampler may differ. Its sweeps then build what they need.
            with contextlib.suppress(Exception):
                REHEARSALS[step](sampler)
            for variant in variants.values():
                pool.submit(compile_unless_orphaned, variant)
            variants.clear()


if __name__ == "__main__":
    build(*json.loads(sys.argv[1]))
