"""Tracks the floors of each worker's memory, from which the operator tells a leak from load.

Memory jumps up in each step and falls back after it, so one sample says little. The floor is the minimum over
the last 30 s: what stays in use between steps. Load leaves it flat, and a leak raises it steadily. The agent
works it out from a sample each second, so a verdict does not depend on the scrape interval.

A cache that fills slowly raises the floor just as a leak does. So a rise is measured without the caches whose
size vLLM tells.
"""

import collections
import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import count, pairwise, takewhile
from typing import Any, NamedTuple

from glowplug_agent.api.status import LASTING_SECONDS, Accounted, Growth, Point, Sample, Trend

# Long enough that at least one sample falls between two steps.
FLOOR_SECONDS = 30
# A longer gap between samples is a sleep or a stall, and counts as only this long.
MAX_GAP_SECONDS = 10
# Points closer together than this share of their age are merged, so a year takes some hundreds of them.
PRECISION = 1 / 32
THIN_EVERY_SECONDS = 60
# `History` keeps half an hour.
SLOT_SECONDS = 10
SLOTS = 180


class Floor:
    """The floor of one kind of memory, now and in the past.

    `_values[i]` is the minimum of all samples since `_starts[i]`, so both lists ascend. A new sample replaces
    every value that is not below it: memory that was given back no longer counts as a rise.
    """

    def __init__(self, first: int | None) -> None:
        self._first = first
        self._starts: list[float] = []
        self._values: list[int] = []
        self._latest = self._thinned = 0.0

    def __len__(self) -> int:
        return len(self._values)

    def add(self, value: int | None, now: float) -> None:
        if value is None:
            return
        if self._first is None:
            self._first = value
        start, self._latest = self._latest, now
        while self._values and self._values[-1] >= value:
            self._values.pop()
            start = self._starts.pop()
        self._starts.append(start)
        self._values.append(value)
        if now - self._thinned >= THIN_EVERY_SECONDS:
            self._thin(now)

    def _thin(self, now: float) -> None:
        kept = [0]
        for index, end in enumerate([*self._starts[2:], now], 1):
            if index < len(self) and end - self._starts[kept[-1]] > (now - end) * PRECISION:
                kept.append(index)
        self._starts = [self._starts[index] for index in kept]
        self._values = [self._values[index] for index in kept]
        self._thinned = now

    def _before(self, seconds: float) -> int:
        """The floor as it was `seconds` ago, or the lowest since then."""
        return self._values[max(0, bisect_right(self._starts, self._latest - FLOOR_SECONDS - seconds) - 1)]

    def _even_rise(self, span: float) -> int:
        """Four times the rise in the span's flattest quarter: all of a steady leak, and none of one jump."""
        marks = [self._before(span * quarter / 4) for quarter in range(5)]
        return 4 * min(later - earlier for later, earlier in pairwise(marks))

    def level(self, now: float) -> int | None:
        """The present floor, or None if there is no recent sample."""
        return self._before(0) if self._values and now - self._latest <= FLOOR_SECONDS else None

    def growth(self, now: float) -> Growth | None:
        """Sums up the floor's rise, or returns None if there is no recent sample."""
        if (floor := self.level(now)) is None or self._first is None:
            return None
        # A leak may have begun at any time, so try spans from 19 s to the whole past, four per doubling.
        spans = (LASTING_SECONDS * 2 ** (step / 4) for step in count(-20))
        rises = [(self._even_rise(span), span) for span in takewhile(lambda span: span * 3 / 4 < now, spans)]
        steady, span = max(rises, default=(0, 1))
        recent = floor - self._before(LASTING_SECONDS)
        return Growth(
            floor_bytes=floor,
            risen_bytes=max(0, floor - self._first),
            recent_bytes=recent,
            steady_bytes=steady,
            lasting_bytes=max((rise for rise, span in rises if span >= LASTING_SECONDS), default=0),
            bytes_per_second=round(max(steady / span, recent / LASTING_SECONDS)) if steady else 0,
        )


class Levels(NamedTuple):
    """Live tensors, GPU memory outside torch and host memory, and two of them without vLLM's caches."""

    live: int | None
    outside: int | None
    host: int | None
    live_uncached: int | None
    host_uncached: int | None


def _less(level: int | None, cached: int) -> int | None:
    return None if level is None else max(0, level - cached)


def _levels(sample: Sample) -> Levels:
    live = outside = None
    if allocator := sample.allocator:
        live = allocator.allocated_bytes
        # Asleep, torch still counts what it has given back to the device.
        if (used := allocator.process_used_bytes) is not None and used >= allocator.reserved_bytes:
            outside = used - allocator.reserved_bytes
    host, cached = sample.host.used_bytes if sample.host else None, sample.accounted or Accounted()
    return Levels(live, outside, host, _less(live, cached.device_bytes), _less(host, cached.host_bytes))


def _on_floor_of(whole: Growth | None, part: Growth | None) -> Growth | None:
    """The rise of a part of some memory, with the floor of all of it."""
    return part.model_copy(update={"floor_bytes": whole.floor_bytes}) if whole and part else None


def _seconds_to(limit: int, growth: Growth) -> float:
    return (limit - growth.floor_bytes) / growth.bytes_per_second if growth.bytes_per_second else math.inf


class WorkerTrends:
    """One worker's floors and its peak, for one boot or until the agent restarts. It does no I/O."""

    def __init__(self, first: Sample, baseline: Sample) -> None:
        self._floors = tuple(map(Floor, _levels(first)))
        self._live = self._floors[0]
        self._first = first
        self._seconds = 0.0
        self._last: float | None = None
        self._limit: int | None = None
        self._cache_capacity = 0
        self.rebase(baseline)

    def rebase(self, baseline: Sample) -> None:
        """Takes a new baseline. The floors' history is kept, so that a Rewarm cannot hide a leak."""
        known = [each.allocator for each in (self._first, baseline) if each.allocator]
        # A Rewarm resets torch's peak, but its arena still covers the warm-up's peak.
        self._peak = self._base_peak = max((each.allocated_peak_bytes for each in known), default=0)
        # A baseline that is taken under load may be in the middle of a step.
        lows = (_levels(baseline).live, self._live.level(self._seconds))
        self._base_live = min((low for low in lows if low is not None), default=0)

    def add(self, sample: Sample, now: float) -> None:
        """Takes a Ready worker's sample: once a second, and more often while it gets commands."""
        if self._last is not None:
            self._seconds += min(now - self._last, MAX_GAP_SECONDS)
        self._last = now
        for floor, level in zip(self._floors, _levels(sample), strict=True):
            floor.add(level, self._seconds)
        if sample.allocator:
            # Any code in the worker can reset torch's own peak.
            self._peak = max(self._peak, sample.allocator.allocated_peak_bytes)
        if sample.host:
            self._limit = sample.host.limit_bytes
        self._cache_capacity = sample.accounted.host_capacity_bytes if sample.accounted else 0

    def trend(self) -> Trend:
        live, outside, host, live_uncached, host_uncached = (f.growth(self._seconds) for f in self._floors)
        trend = Trend(
            seconds=round(self._seconds, 3), live=_on_floor_of(live, live_uncached), outside=outside
        )
        if live:
            trend.needed_bytes = max(self._peak - self._base_peak, live.floor_bytes - self._base_live)
        if host and host_uncached:
            trend.host, left = self._host_growth(host, host_uncached)
            if left < math.inf:
                # While memory rises, the floor lags behind it by the length of its window.
                trend.host_seconds_to_limit = round(max(0, left - FLOOR_SECONDS))
        return trend

    def _host_growth(self, whole: Growth, uncached: Growth) -> tuple[Growth | None, float]:
        """Returns the growth that counts, and the seconds in which it reaches the limit."""
        if self._limit is None:
            return _on_floor_of(whole, uncached), math.inf
        beside_full_caches = self._limit - self._cache_capacity
        if uncached.floor_bytes >= beside_full_caches:
            # The container would be killed before its caches are full, so their growth is no less a danger.
            return whole, _seconds_to(self._limit, whole)
        return _on_floor_of(whole, uncached), _seconds_to(beside_full_caches, uncached)


class History:
    """The last half hour of reserved memory, for a plot where there is no Prometheus."""

    def __init__(self) -> None:
        self._slots: collections.deque[tuple[int, int]] = collections.deque(maxlen=SLOTS)

    def add(self, reserved: int, now: float) -> None:
        slot = int(now // SLOT_SECONDS)
        if self._slots and self._slots[-1][0] == slot:
            reserved = max(reserved, self._slots.pop()[1])
        self._slots.append((slot, reserved))

    def points(self, now: float) -> list[Point]:
        ages = ((now - slot * SLOT_SECONDS, reserved) for slot, reserved in self._slots)
        recent = (pair for pair in ages if pair[0] <= SLOTS * SLOT_SECONDS)
        return [Point(age_seconds=round(age, 1), reserved_bytes=reserved) for age, reserved in recent]


class MemoryTracker:
    """The trends and the history of every worker, by the id in its reports."""

    def __init__(self) -> None:
        self._trends: dict[str, WorkerTrends] = {}
        self._histories: dict[str, History] = {}

    def set_baselines(self, baselines: Mapping[str, Sample], first: Mapping[str, Sample]) -> None:
        """Takes new baselines. A worker that is known keeps its past."""
        old, self._trends = self._trends, {}
        for worker, baseline in baselines.items():
            if trends := old.get(worker):
                trends.rebase(baseline)
            self._trends[worker] = trends or WorkerTrends(first.get(worker, baseline), baseline)
        self._histories = {worker: self._histories.get(worker) or History() for worker in self._trends}

    def follow(self, record: Any) -> None:
        """`set_baselines`, from a warm-up's record."""
        self.set_baselines(record.baselines, record.first_baselines)

    def add(self, worker: str, sample: Sample, now: float) -> None:
        if trends := self._trends.get(worker):
            trends.add(sample, now)
            if sample.allocator:
                self._histories[worker].add(sample.allocator.reserved_bytes, now)

    def trend(self, worker: str) -> Trend | None:
        return self._trends[worker].trend() if worker in self._trends else None

    def history(self, worker: str, now: float) -> list[Point]:
        return self._histories[worker].points(now) if worker in self._histories else []
