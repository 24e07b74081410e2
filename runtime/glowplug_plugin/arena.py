"""The arena: one large free block in torch's CUDA cache, from which every step's tensors are cut.

torch keeps freed GPU memory in a cache, but cannot join blocks that it took from the device separately. As
batches grow it takes ever larger ones, until the GPU is full and it must flush the cache in the middle of a
step. So the warm-up measures the most that a step needs, allocates one tensor a little larger, and frees it
at once. The block stays cached, and torch splits and rejoins it without calling the driver.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glowplug_plugin.allocator import Allocator

MIB = 1 << 20
# Tensors do not pack perfectly, so the block is larger than the peak.
MARGIN = 1.10
# Tensors of up to 1 MiB come from a pool of their own, which the block cannot serve.
SMALL_BLOCKS = [MIB] * 32
# Each stream has its own cache too.
SIDE_BLOCKS = [MIB] * 4
# torch takes large blocks from the device in multiples of this.
PAGE = 2 * MIB
# In the middle of a step torch cannot give the arena back, and another stream may need a segment then.
SPARE_BELOW_CAP = 256 * MIB
# An expandable segment grows by 20 MiB at a time, so it can take that much more than is asked for.
SLACK = 20 * MIB


class Arena:
    """One worker's arena. `engine_peak` is vLLM's own measure of the bytes that a step needs."""

    def __init__(self, allocator: "Allocator", engine_peak: int, side_streams: Sequence[Any] = ()) -> None:
        self._side_streams = side_streams
        self._allocator = allocator
        self._peak = engine_peak
        self._extra = 0
        # The address and size of the last arena.
        self._block = (0, 0)

    def prepare(self) -> None:
        """Empties the cache as a warm-up begins, while the requests are still small.

        vLLM makes some lasting buffers on first use. One that is cut from a large cached block pins it: torch
        can then neither free the block nor use it whole.
        """
        self._allocator.empty_cache()
        self._allocator.reset_peak()

    def needed(self) -> int:
        """The size that the steps so far call for."""
        return int(max(self._peak, self._allocator.transient_peak()) * MARGIN + self._extra)

    def lay(self, extra: int, at_least: int = 0) -> dict[str, Any]:
        """Allocates the arena, between two steps.

        `extra` is how many bytes the last one lacked, and `at_least` what an earlier start needed.
        """
        allocator = self._allocator
        self._peak = max(self._peak, allocator.transient_peak())
        self._extra += extra
        wanted = -(-max(self.needed(), at_least) // PAGE) * PAGE
        result = {"size_bytes": 0, "peak_bytes": self._peak, "wanted_bytes": wanted}
        if setting := allocator.obstacle():
            return result | {"setting": setting}

        # Without this the arena would stack on top of the blocks that it is to replace.
        allocator.empty_cache()
        left = (s for s in allocator.segments() if not s.expandable and (s.address, s.size) == self._block)
        old, room = next(left, None), allocator.room(SPARE_BELOW_CAP)
        if room >= (small := sum(SMALL_BLOCKS) + sum(SIDE_BLOCKS) * len(self._side_streams)):
            room -= small
            allocator.cache(SMALL_BLOCKS)
            for stream in self._side_streams:
                allocator.cache_on(stream, SIDE_BLOCKS)
        if old is not None:
            # A live tensor keeps the old arena. A second one would double the memory held.
            result |= {"size_bytes": max(old.free_blocks, default=0), "pinned": True}
        elif (size := min(wanted, (room - SLACK) // PAGE * PAGE)) > 0:
            self._block = (allocator.cache([size]), size)
            result["size_bytes"] = size
        # The arena's own tensor raised torch's peak, which would be taken for a step's next time.
        allocator.reset_peak()
        return result
