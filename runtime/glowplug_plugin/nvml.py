"""Asks NVML how much GPU memory this process uses, so that another's is never blamed on it."""

import contextlib
import importlib
import os
from collections.abc import Mapping
from typing import Any


class Processes:
    """The processes on one GPU. In a container many drivers list host pids, so ours is found by size."""

    def __init__(self, uuid: str) -> None:
        self._handle: Any = None
        self._candidates: set[int] = set()
        # It fails on ROCm and on a MIG slice. That is no fault.
        with contextlib.suppress(Exception):
            self._nvml = importlib.import_module("pynvml")
            self._nvml.nvmlInit()
            # Not by index, since CUDA_VISIBLE_DEVICES renumbers torch's devices and not NVML's.
            self._handle = self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def used(self) -> dict[int, int]:
        """Bytes by pid. Empty if the driver does not tell."""
        if self._handle is not None:
            with contextlib.suppress(Exception):
                listed = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
                return {each.pid: each.usedGpuMemory for each in listed if each.usedGpuMemory}
        return {}

    def own(self, used: Mapping[int, int], reserved: int) -> int | None:
        """Returns this process's bytes in `used`, or None if in doubt. `reserved` is torch's figure."""
        # Choose only once: while it sleeps, this process uses less than torch has reserved.
        if not self._candidates:
            large = {pid for pid, size in used.items() if size >= reserved}
            self._candidates = {os.getpid()} & large or large
        present = self._candidates & used.keys()
        return used[present.pop()] if len(present) == 1 else None
