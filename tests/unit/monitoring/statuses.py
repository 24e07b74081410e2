"""What an agent reports, with every field there."""

from glowplug_agent.api.speed import SpeedReport, Timing
from glowplug_agent.api.status import (
    Allocator,
    Archive,
    Arena,
    Caches,
    EngineSummary,
    Growth,
    Host,
    Kernels,
    MemorySplit,
    Offer,
    Phase,
    Sample,
    Stage,
    Status,
    StepReport,
    Trend,
    WarmupReport,
    Worker,
)

MIB, GIB = 1 << 20, 1 << 30


def _sample():
    allocator = Allocator(
        reserved_bytes=20 * GIB,
        allocated_bytes=17 * GIB,
        allocated_peak_bytes=19 * GIB,
        device_allocs=300,
        # A start frees and retries too, so only a rise from the baseline means anything.
        device_frees=40,
        large_segments=200,
        retries=1,
        ooms=0,
        device_used_bytes=75 * GIB,
        device_total_bytes=80 * GIB,
        process_used_bytes=74 * GIB,
    )
    return Sample(
        host_rss_bytes=GIB, host=Host(used_bytes=4 * GIB, limit_bytes=10 * GIB), allocator=allocator
    )


def _worker(rank):
    return Worker(
        engine=0,
        rank=rank,
        device="cuda",
        sample=_sample(),
        baseline=_sample(),
        trend=Trend(needed_bytes=0, live=Growth(), outside=Growth(), host=Growth(floor_bytes=4 * GIB)),
        arena=Arena(size_bytes=2 * GIB, peak_bytes=GIB),
        memory=MemorySplit(**dict.fromkeys(MemorySplit.model_fields, GIB)),
        limit_bytes=22 * GIB,
        kernels=Kernels(built=1, loaded=300, built_ahead=2, recorded=280, dropped=3),
        model_compile="Loaded",
    )


def from_a_sibling(**changes):
    base, learned = (Archive(digest="0" * 64, size_bytes=size) for size in (60 * MIB, MIB // 4))
    usual = {"source": "Sibling", "donors": ["llama-z"], "size_bytes": 58 * MIB}
    times = {"fetch_seconds": 0.8, "waited_seconds": 0.3, "saved_seconds": 71}
    return Caches(**usual | times | {"offer": Offer(base=base, learned=learned)} | changes)


def warm(**changes):
    """Of two ranks. A keyword is a path, with `__` for the dot, in the status or else in rank 1."""
    status = Status(
        agent_version="1",
        phase=Phase.WARM,
        ready=True,
        message="",
        engine=EngineSummary(version="0.35.0", models=["m"], tasks=[], max_model_len=8, plugin=True),
        startup=[Stage(name="weights", seconds=3)],
        warmup=WarmupReport(seconds=9, steps=[StepReport(name="arena", outcome="Passed", seconds=1)]),
        warmed_at=1000,
        caches=from_a_sibling(),
        workers=[_worker(0), _worker(1)],
    )
    for path, value in changes.items():
        *parents, name = path.split("__")
        target = status if path in Status.model_fields else status.workers[1]
        for parent in parents:
            target = getattr(target, parent)
        setattr(target, name, value)
    return status


def with_every_metric():
    """No real pod has them all at once."""
    speed = SpeedReport(device="H100", timings=[Timing(name="decode", size=16, seconds=0.11)])
    return warm(trend__host_seconds_to_limit=1, stage="weights", speed=speed, leader="llama-0")


def group_worker(status):
    """The same ranks in a worker pod of a group."""
    role = {"phase": Phase.OBSERVING, "ready": True, "leader": "llama-0"}
    return status.model_copy(update=role | dict.fromkeys(("engine", "warmup", "warmed_at")))


def cold(phase, **fields):
    return Status(agent_version="1", phase=Phase(phase), ready=False, message="", **fields)
