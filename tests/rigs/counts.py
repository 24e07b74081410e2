"""What gpu/plugins/probe.py counts during some traffic."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tests.rigs.engine import Engine

Change = dict[str, Any]

_NUMBERS = ("allocs", "retries")
_NAMES = ("compiles", "loads", "driver_loads", "libraries")
NOTHING: Change = dict.fromkeys(_NUMBERS, 0) | {key: [] for key in _NAMES}


@contextlib.contextmanager
def counting(engine: Engine) -> Iterator[Change]:
    """The change is filled in when the block ends."""
    before = engine.probe()
    change: Change = {}
    yield change
    after = engine.probe()
    change |= {key: after[key] - before[key] for key in _NUMBERS}
    change |= {key: after[key][len(before[key]) :] for key in _NAMES}


def kernels_of(change: Change) -> Counter[str]:
    """Counts a kernel once, although its build, its load and the driver each name it."""
    kernels: Counter[str] = Counter()
    for key in _NAMES:
        kernels |= Counter(change[key])
    return kernels
