"""Pods and agents' reports for the tables."""

from datetime import UTC, datetime, timedelta

from glowplug_agent.api.status import Allocator, Archive, Caches, Offer, Phase, Sample, Status, Worker
from glowplug_operator.policy.facts import Container, Pod

MIB = 1 << 20
BASELINE = Allocator(
    reserved_bytes=8000 * MIB,
    allocated_bytes=4000 * MIB,
    allocated_peak_bytes=7000 * MIB,
    device_allocs=90,
    device_frees=30,
    large_segments=50,
    retries=2,
    ooms=0,
    device_used_bytes=9000 * MIB,
    device_total_bytes=80000 * MIB,
)


def at(seconds):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def risen(**by):
    return BASELINE.model_copy(update={name: getattr(BASELINE, name) + rise for name, rise in by.items()})


def worker(now=BASELINE, rank=0, **fields):
    samples = {
        "sample": Sample(host_rss_bytes=1, allocator=now),
        "baseline": Sample(host_rss_bytes=1, allocator=now and BASELINE),
    }
    return Worker(engine=0, rank=rank, device="cuda:0", **samples | fields)


def report(phase=Phase.WARM, **fields):
    usual = {"ready": phase is Phase.WARM, "message": "", "boot": "first", "workers": [worker()]}
    return Status(agent_version="0", phase=phase, **usual | fields)


def offering(learned=0, size=1, **fields):
    """A warm pod's report. Each number in `learned` stands for another archive, and 0 for none."""
    base, later = (Archive(digest=f"{number:064x}", size_bytes=size) for number in (0, learned))
    offer = Offer(base=base, learned=later if learned else None)
    return report(caches=Caches(source="None", offer=offer), **fields)


def pod(name="a", ready=True, engine=None, **fields):
    usual = {"template_hash": "new", "containers": (Container("vllm", **engine or {"running": True}),)}
    return Pod(name=name, uid=name, ready=ready, **usual | fields)
