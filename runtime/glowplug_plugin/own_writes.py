"""How much this process has written to files, apart from the writes whose cause the plugin knows.

Linux adds a child's figures to its parent's when the parent waits for it, so a compiler such as nvcc counts.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

# vLLM's threads wake each other all the time, with writes of this size to an eventfd.
SIGNAL_BYTES = 8


def _total() -> int:
    try:
        figures = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(figures["wchar"]) - SIGNAL_BYTES * int(figures["syscw"])
    except (OSError, KeyError, ValueError):
        return 0


class OwnWrites:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open = self._began_at = self._explained = 0

    def unexplained(self) -> int:
        """The bytes since the process began. It stays 0 if the kernel does not count them."""
        with self._lock:
            return (self._began_at if self._open else _total()) - self._explained

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Leaves out whatever the process writes meanwhile. Several threads may be inside at once."""
        with self._lock:
            if not self._open:
                self._began_at = _total()
            self._open += 1
        try:
            yield
        finally:
            with self._lock:
                self._open -= 1
                if not self._open:
                    self._explained += _total() - self._began_at


WRITES = OwnWrites()
