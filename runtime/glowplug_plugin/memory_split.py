"""Splits the device's memory by what holds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from glowplug_plugin import vllm_hooks
from glowplug_plugin.vllm_hooks import Holdings

if TYPE_CHECKING:
    from glowplug_plugin.allocator import Allocator


@dataclass(frozen=True)
class Graphs:
    """The bytes that CUDA graph capture took: in all, reserved by torch, and in tensors."""

    total: int = 0
    reserved: int = 0
    allocated: int = 0


def split(counters: Mapping[str, int], held: Holdings, graphs: Graphs) -> dict[str, int] | None:
    """Returns the bytes of each part, or None if they do not add up, as in the middle of a sleep."""
    reserved, allocated = counters["reserved_bytes"], counters["allocated_bytes"]
    used = counters["device_used_bytes"]
    named = held.weights + held.kv_cache * held.kv_cache_in_torch + graphs.allocated
    other = max(0, allocated - named)
    parts = {
        "weights": held.weights,
        "kv_cache": held.kv_cache,
        "graphs": graphs.total,
        "other_tensors": other,
        "cached": max(0, reserved - named - other - (graphs.reserved - graphs.allocated)),
    }
    # torch still counts a sleeping pool. Take it off its own part first, then off the unnamed parts.
    for tag, gone in held.asleep.items():
        own = "graphs" if "graph" in tag else tag
        for name in filter(parts.__contains__, (own, "other_tensors", "cached")):
            taken = min(gone, parts[name])
            parts[name], gone = parts[name] - taken, gone - taken
    if (outside := used - sum(parts.values())) < 0:
        return None
    parts |= {"outside_torch": outside, "free": counters["device_total_bytes"] - used}
    return {f"{name}_bytes": size for name, size in parts.items()}


class MemoryBreakdown:
    """Measures one worker's graph capture, and from then on reports its `split`."""

    def __init__(self, worker: Any, allocator: "Allocator") -> None:
        self._worker, self._allocator = worker, allocator
        self._graphs = Graphs()
        self._before = (0, 0)
        vllm_hooks.on_graphs(worker, self._capture_begins, self._capture_ended)

    def _kept(self) -> tuple[int, int]:
        """Reserved and allocated bytes, as they would be with the cache emptied."""
        counters, segments = self._allocator.read(), self._allocator.segments()
        return counters["reserved_bytes"] - sum(s.releasable for s in segments), counters["allocated_bytes"]

    def _capture_begins(self) -> None:
        self._before = self._kept()

    def _capture_ended(self, total: int) -> None:
        reserved, allocated = (now - then for now, then in zip(self._kept(), self._before, strict=True))
        total = max(0, total)
        reserved = min(max(0, reserved), total)
        self._graphs = Graphs(total, reserved, min(max(0, allocated), reserved))

    def report(self, counters: Mapping[str, int]) -> dict[str, Any]:
        held, total = vllm_hooks.holdings(self._worker), counters["device_total_bytes"]
        reachable = counters["reserved_bytes"] + total - counters["device_used_bytes"]
        return {
            "memory": split(counters, held, self._graphs),
            "limit_bytes": min(int(total * self._allocator.allowed_fraction()), reachable),
        }
