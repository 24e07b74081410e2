"""The drift rules: each takes one worker's report, and returns what it shows to be wrong.

`subject` starts the message. `reported` holds the verdicts already in the status, which clear at `RELEASE`.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

from glowplug_agent.api.status import LASTING_SECONDS, Allocator, Growth, Trend, Worker

# One unusually large step takes one or two new segments. Fragmentation takes one for each larger batch.
MIN_SEGMENTS = 8
# A cache that is filling looks like a leak. So a leak must last, or outgrow `maxGrowth` this many times.
BEYOND_A_CACHE = 4
# Host memory that would take longer than this to reach its limit may still level off.
HOST_HORIZON_SECONDS = 3600
# Hysteresis: a reported verdict clears only when its figure falls below this share of its threshold.
RELEASE = 0.5
_COUNTERS = ("device_allocs", "device_frees", "large_segments", "retries", "ooms")


class Verdict(StrEnum):
    """The kinds of drift, from the most severe to the least."""

    HOST_GROWTH = "HostGrowth"
    LEAKING = "Leaking"
    OUTSIDE_TORCH = "OutsideTorch"
    THRASHING = "Thrashing"
    FLUSHED = "Flushed"
    FRAGMENTING = "Fragmenting"


# Every verdict that `of_cache` returns. They share one timer, and a Rewarm fixes only these.
CACHE_VERDICTS = frozenset({Verdict.THRASHING, Verdict.FLUSHED, Verdict.FRAGMENTING})

_REMEDIES = {
    Verdict.HOST_GROWTH: "Restart the pod before it is killed. If a cache is still filling, make that "
    "smaller or raise the container's memory limit.",
    Verdict.LEAKING: "Restart the pod, and look for what keeps tensors. If a cache is still filling, raise "
    "spec.drift.maxGrowth.",
    Verdict.OUTSIDE_TORCH: "Restart the pod, and look for a library that allocates for itself, such as NCCL "
    "or a KV connector.",
    Verdict.THRASHING: "Rewarm the pod. Add such traffic to spec.warmup.requests, or lower "
    "--gpu-memory-utilization.",
    Verdict.FLUSHED: "Rewarm the pod, and look for what calls torch.cuda.empty_cache().",
    Verdict.FRAGMENTING: "Rewarm the pod, and add such traffic to spec.warmup.requests.",
}


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    message: str
    # The start of the message, which names the pod and its rank or container.
    subject: str = ""


def _finding(verdict: Verdict, subject: str, what: str) -> Finding:
    return Finding(verdict, f"{subject}: {what}. {_REMEDIES[verdict]}", subject)


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _pace(growth: Growth) -> str:
    a_minute = growth.bytes_per_second * 60
    return f"{_mib(a_minute)} a minute" if a_minute >= 10 << 20 else f"{_mib(a_minute * 60)} an hour"


def _allocators(worker: Worker) -> tuple[Allocator, Allocator] | None:
    before = worker.baseline and worker.baseline.allocator
    after = worker.sample and worker.sample.allocator
    return (before, after) if before and after else None


def _impossible(document: dict[str, Any]) -> Iterator[str]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _impossible(value))
        elif value is not None and not 0 <= value < 1 << 63:
            yield name


def flaw(worker: Worker) -> str | None:
    """Returns what is impossible in a worker's figures, or None."""
    figures = worker.model_dump(include={"age_seconds", "sample", "baseline", "trend"})
    if name := next(_impossible(figures), None):
        return f"{name} is out of range"
    if pair := _allocators(worker):
        for name in _COUNTERS:
            if getattr(pair[1], name) < getattr(pair[0], name):
                return f"the count of {name.replace('_', ' ')} is below its baseline"
    return None


def reserved_rise(worker: Worker) -> int:
    pair = _allocators(worker)
    return pair[1].reserved_bytes - pair[0].reserved_bytes if pair else 0


def of_cache(subject: str, worker: Worker, max_growth: int, reported: Set[Verdict]) -> Finding | None:
    """Finds `Thrashing`, `Flushed` or `Fragmenting`, from the allocator's counters since the baseline."""
    if (pair := _allocators(worker)) is None:
        return None
    baseline, now = pair
    reserved = f"reserved memory went from {_mib(baseline.reserved_bytes)} to {_mib(now.reserved_bytes)}"
    if (retries := now.retries - baseline.retries) > 0:
        what = f"the allocator ran out of room and flushed its cache (retries: {retries}), and {reserved}"
        return _finding(Verdict.THRASHING, subject, what)
    if (frees := now.device_frees - baseline.device_frees) > 0:
        what = f"something emptied the allocator's cache (segments freed: {frees}), and {reserved}"
        return _finding(Verdict.FLUSHED, subject, what)
    segments = now.large_segments - baseline.large_segments
    needed = worker.trend.needed_bytes if worker.trend else None
    if needed is None:  # The agent is of an earlier release.
        needed = max(0, now.allocated_peak_bytes - baseline.allocated_peak_bytes)
    waste = reserved_rise(worker) - needed
    if segments >= MIN_SEGMENTS and waste > max_growth * (RELEASE if Verdict.FRAGMENTING in reported else 1):
        what = f"{reserved} in {segments} new segments, {_mib(waste)} more than its tensors explain"
        return _finding(Verdict.FRAGMENTING, subject, what)
    return None


def _persists(trend: Trend, growth: Growth, threshold: float) -> bool:
    """Whether reported growth still holds. Neither a lull in traffic nor an agent restart clears it."""
    lately = growth.risen_bytes if trend.seconds < LASTING_SECONDS else growth.recent_bytes
    return lately > threshold * RELEASE


def of_device(subject: str, worker: Worker, max_growth: int, reported: Set[Verdict]) -> Iterator[Finding]:
    """Finds `Leaking` and `OutsideTorch`: GPU memory whose lowest level keeps rising."""
    if (trend := worker.trend) is None:
        return
    for verdict, growth, kind in (
        (Verdict.LEAKING, trend.live, "memory in live tensors"),
        (Verdict.OUTSIDE_TORCH, trend.outside, "the worker's GPU memory outside torch"),
    ):
        if growth is None:
            continue
        rise = max(growth.lasting_bytes, growth.steady_bytes / BEYOND_A_CACHE)
        persists = verdict in reported and (
            rise > max_growth * RELEASE or _persists(trend, growth, max_growth)
        )
        if rise > max_growth or persists:
            what = f"{kind} has risen by {_mib(growth.risen_bytes)} since the warm-up"
            pace = f", and grows by {_pace(growth)}" if growth.bytes_per_second else ""
            yield _finding(verdict, subject, what + pace)


def of_host(subject: str, worker: Worker, reported: Set[Verdict], now: datetime) -> Finding | None:
    """Finds `HostGrowth`: host memory that is rising towards the container's limit."""
    trend, host = worker.trend, worker.sample and worker.sample.host
    if not (trend and trend.host and host and host.limit_bytes):
        return None
    growth, left = trend.host, trend.host_seconds_to_limit
    room = host.limit_bytes - growth.floor_bytes
    ease = RELEASE if Verdict.HOST_GROWTH in reported else 1
    # The limit must be near in time, and no further away than memory has already risen.
    near = left is not None and left * ease < HOST_HORIZON_SECONDS
    heading = near and growth.steady_bytes > room * ease
    if not (heading or (Verdict.HOST_GROWTH in reported and _persists(trend, growth, room))):
        return None
    what = f"host memory is at {_mib(host.used_bytes)} of its limit of {_mib(host.limit_bytes)}"
    if near and left is not None:
        # With a clock time, since the message stays as it is while the time runs out.
        time = f"{left:.0f} s" if left < 120 else f"{left / 60:.0f} minutes"
        end = now.astimezone(UTC) + timedelta(seconds=left)
        what += f" and grows by {_pace(growth)}, which leaves {time}: until about {end:%Y-%m-%d %H:%M} UTC"
    return _finding(Verdict.HOST_GROWTH, subject, what)
