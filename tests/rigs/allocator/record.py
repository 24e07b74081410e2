"""Records runs on the pretend GPU. It reads lines of `[case, seed, file]`, in JSON.

The arena and the samples are the plugin's own. The host's memory and NVML's list of processes are made up.
"""

import collections
import ctypes
import json
import lzma
import multiprocessing
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from glowplug_plugin.allocator import Allocator
from glowplug_plugin.arena import Arena
from tests.rigs.allocator import cases, loads
from tests.rigs.allocator.model import DEVICE, MIB, Model, block

HOST_BASE, HOST_ROOM = 6000, 8000


class Foreign:
    """Device memory that torch does not know of."""

    mib = 0

    def grow_to(self, mib):
        if (more := int(mib - self.mib) // 2 * 2) > 0:
            if ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(more * MIB)):
                raise torch.OutOfMemoryError
            self.mib += more


def pretend_nvml(pids, neighbour):
    def processes(_):
        free, total = torch.cuda.mem_get_info()
        own, other = total - free - neighbour.mib * MIB, neighbour.mib * MIB
        listed = {"host": {5_000_001: own, 5_000_002: other}, "container": {os.getpid(): own}, "none": {}}
        return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in listed[pids].items()]

    sys.modules["pynvml"] = SimpleNamespace(
        nvmlInit=lambda: None, nvmlDeviceGetHandleByUUID=str, nvmlDeviceGetComputeRunningProcesses=processes
    )


class Run:
    def __init__(self, name, seed):
        self.rng = rng = random.Random(f"{name} {seed}")
        self.plan = plan = cases.ALL[name](rng)
        self.onset = rng.randint(1, 240) if plan.onset is None else plan.onset
        self.outside, self.neighbour = Foreign(), Foreign()
        self.leaked, self.leaked_mib, self.cache, self.cache_mib = [], 0, collections.deque(), 0
        self.model = Model(plan.free)
        pretend_nvml(plan.pids, self.neighbour)
        self.allocator = Allocator(DEVICE)
        self.arena = Arena(self.allocator, 0)
        self.arena.prepare()
        list(self.model.step(plan.warm_up))
        if plan.arena:
            self.arena.lay(0)
            list(self.model.step(plan.warm_up))

    def keep_tensors(self, age):
        """In the middle of a step if there is one, where they split the arena."""
        if (more := int(self.plan.leaked(age) - self.leaked_mib)) > 0:
            self.leaked.append(block(more))
            self.leaked_mib += more
        if size := self.plan.cached(age):
            # One more item than fits, and the oldest make room.
            while self.cache_mib <= size:
                self.cache.append(block(self.rng.randint(2, 32)))
                self.cache_mib += len(self.cache[-1]) // MIB
            while self.cache_mib > size:
                self.cache_mib -= len(self.cache.popleft()) // MIB

    def sample(self, age, steps):
        requests = steps[-1].seqs * self.rng.uniform(0.2, 0.4) if steps else 0
        cached = HOST_ROOM * self.plan.host_cached(age)
        used = (
            int(HOST_BASE + HOST_ROOM * self.plan.host(age) + cached + requests + self.rng.uniform(0, 20))
            * MIB
        )
        limit = (HOST_BASE + HOST_ROOM) * MIB if self.plan.host_limit else None
        if limit and used >= limit:
            raise MemoryError
        host = {"used_bytes": used, "limit_bytes": limit}
        sample = {"host_rss_bytes": 0, "host": host, "allocator": self.allocator.read()}
        if self.plan.accounted:
            sample["accounted"] = {
                "device_bytes": self.cache_mib * MIB,
                "host_bytes": int(cached * MIB),
                "host_capacity_bytes": int(HOST_ROOM * self.plan.host_capacity * MIB),
            }
        return sample

    def second(self, age, steps):
        """Returns its sample. While there are steps, four in five land in the middle of one."""
        self.outside.grow_to(self.plan.outside(age))
        self.neighbour.grow_to(self.plan.neighbour(age))
        if not steps:
            self.keep_tensors(age)
        sample, lands = None, self.rng.randrange(5)
        for number, step in enumerate(steps, 1):
            for place, _ in enumerate(self.model.step(step)):
                if (number, place) == (1, 0):
                    self.keep_tensors(age)
                if (number, place) == (len(steps), lands):
                    sample = self.sample(age, steps)
        return sample or self.sample(age, steps)

    def record(self):
        """It ends early if the engine would have died."""
        plan, samples, baselines = self.plan, [self.sample(0, [])], [0]
        for second, steps in zip(range(1, cases.SECONDS + 1), plan.load(self.rng), strict=False):
            if plan.flush and second == self.onset:
                torch.cuda.empty_cache()
            if plan.rewarm_every and second % plan.rewarm_every == 0:
                self.arena.lay(0)
                baselines.append(second)
                steps = steps or [loads.Step(1, 1)]
            try:
                samples.append(self.second(max(0, second - self.onset), steps))
            except (torch.OutOfMemoryError, MemoryError):
                break
        return {"onset": self.onset, "baselines": baselines, "samples": samples}


def write(name, seed, path):
    with torch.inference_mode():
        run = Run(name, seed).record()
    draft = Path(f"{path}.new")
    draft.write_bytes(lzma.compress(json.dumps(run).encode(), preset=2))
    draft.replace(path)


if __name__ == "__main__":
    # Each run needs a new allocator, and so a new process.
    for job in map(json.loads, sys.stdin.read().splitlines()):
        process = multiprocessing.get_context("fork").Process(target=write, args=job)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The run {job} failed.")
