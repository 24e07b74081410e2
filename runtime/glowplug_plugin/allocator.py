"""torch's CUDA caching allocator, on one device."""

from dataclasses import dataclass
from typing import Any

import torch

from glowplug_plugin.nvml import Processes

MIB = 1 << 20
# Left to what torch does not allocate: kernels that load late, NCCL, cuBLAS. vLLM leaves as much.
OUTSIDE_TORCH_BYTES = 512 * MIB
# NVML takes a lock in the driver, and what it shows here moves slowly.
ASK_NVML_EVERY = 5


@dataclass(frozen=True)
class Segment:
    """One piece of memory that torch took from the device, and splits into blocks."""

    address: int
    size: int
    free_blocks: list[int]
    expandable: bool

    @property
    def releasable(self) -> int:
        """The bytes that emptying the cache gives back. An ordinary segment goes whole, or not at all."""
        free = sum(self.free_blocks)
        return free if self.expandable or free == self.size else 0


class Allocator:
    """Reads and fills one device's cache. Every call names the device: a new thread's default is 0."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._processes = Processes(str(getattr(torch.cuda.get_device_properties(device), "uuid", "")))
        self._outside: int | None = None
        self._reads = 0

    def _stats(self) -> Any:
        return torch.cuda.memory_stats_as_nested_dict(self._device)

    def _process_used(self, stats: Any) -> int | None:
        reserved: int = stats["reserved_bytes"]["all"]["current"]
        if self._reads % ASK_NVML_EVERY == 0:
            used, after = self._processes.used(), self._stats()
            # A segment that came or went between the two readings would pass for memory outside torch.
            if all(after[count] == stats[count] for count in ("num_device_alloc", "num_device_free")):
                own = self._processes.own(used, reserved)
                self._outside = None if own is None else own - reserved
        self._reads += 1
        return None if self._outside is None else max(0, reserved + self._outside)

    def read(self) -> dict[str, Any]:
        # Without this, the driver call below could make a context on the first GPU.
        torch.cuda.set_device(self._device)
        stats = self._stats()
        free, total = torch.cuda.mem_get_info(self._device)
        return {
            "reserved_bytes": stats["reserved_bytes"]["all"]["current"],
            "allocated_bytes": stats["allocated_bytes"]["all"]["current"],
            "allocated_peak_bytes": stats["allocated_bytes"]["all"]["peak"],
            "device_allocs": stats["num_device_alloc"],
            "device_frees": stats["num_device_free"],
            "large_segments": stats["segment"]["large_pool"]["allocated"],
            "retries": stats["num_alloc_retries"],
            "ooms": stats["num_ooms"],
            "device_used_bytes": total - free,
            "device_total_bytes": total,
            "process_used_bytes": self._process_used(stats),
        }

    def transient_peak(self) -> int:
        """The most bytes that were allocated on top of the live tensors, since the peak was reset."""
        allocated = self._stats()["allocated_bytes"]["all"]
        return int(allocated["peak"] - allocated["current"])

    def allowed_fraction(self) -> float:
        """The share of the device that torch may reserve. vLLM can lower it."""
        return float(getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self._device))

    def room(self, spare_below_cap: int = 0) -> int:
        """What a step may allocate: what is free or only cached, under the cap that vLLM may have set."""
        cached = sum(segment.releasable for segment in self.segments())
        free, total = torch.cuda.mem_get_info(self._device)
        below_cap = int(total * self.allowed_fraction()) - self._stats()["reserved_bytes"]["all"]["current"]
        return int(max(0, cached + min(free - OUTSIDE_TORCH_BYTES, below_cap - spare_below_cap)))

    def obstacle(self) -> str:
        """Names the user's allocator setting that rules out an arena, or returns nothing."""
        if torch.cuda.get_allocator_backend() != "native":
            return "backend:cudaMallocAsync"
        return "max_split_size_mb" if self._stats()["max_split_size"] >= 0 else ""

    def segments(self) -> list[Segment]:
        """The segments that steps allocate from. CUDA graphs and sleep mode have pools of their own."""
        found = []
        for segment in torch.cuda.memory_snapshot():
            if segment["device"] == self._device.index and not any(segment["segment_pool_id"]):
                free = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
                expandable = segment["is_expandable"]
                found.append(Segment(segment["address"], segment["total_size"], free, expandable))
        return found

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def cache(self, sizes: list[int]) -> int:
        """Leaves free blocks in the current stream's cache. Returns the address of the first."""
        blocks = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]
        return int(blocks[0].data_ptr())

    def cache_on(self, stream: Any, sizes: list[int]) -> None:
        # Not torch.cuda.stream(): vLLM patches that, and would take the change for its own.
        serving = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(stream)
        try:
            self.cache(sizes)
        finally:
            torch.accelerator.set_stream(serving)
