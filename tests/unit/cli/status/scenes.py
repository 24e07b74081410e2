"""Agents' reports and Kubernetes objects, with the figures of an 80 GiB GPU."""

from glowplug_agent.api.status import (
    Allocator,
    Arena,
    EngineSummary,
    Growth,
    Host,
    MemorySplit,
    Point,
    Sample,
    StepReport,
    Trend,
    WarmupReport,
    Worker,
)
from glowplug_operator.api import names, owners
from tests.unit.operator import fleet

MIB, GIB = 1 << 20, 1 << 30
ROLLBACK = {"failed": "bad", "to": "good", "cause": "WarmupFailed", "message": "It answered wrongly."}
ROLLBACK |= {"startedAt": "2026-01-01T00:00:00Z", "specHash": "s"}


def gpu(kv=59, cached=2.25, outside=1, peak=1.75, problem="", rank=0, counts=None, host=None, **fields):
    """In GiB. `counts` are the allocator's counters that have moved since the baseline."""
    sizes = {"weights": 15, "kv_cache": kv, "graphs": 0.75, "other_tensors": 0.25}
    sizes |= {"cached": cached, "outside_torch": outside}
    sizes["free"] = 80 - sum(sizes.values())
    reserved = int((16 + cached) * GIB)
    baseline = Allocator(
        **dict.fromkeys(("device_allocs", "device_frees", "large_segments", "retries", "ooms"), 0),
        reserved_bytes=reserved,
        allocated_bytes=16 * GIB,
        allocated_peak_bytes=int((16 + peak) * GIB),
        device_used_bytes=int((80 - sizes["free"]) * GIB),
        device_total_bytes=80 * GIB,
    )
    usual = {
        "sample": Sample(host_rss_bytes=GIB, allocator=baseline.model_copy(update=counts)),
        "baseline": Sample(host_rss_bytes=GIB, allocator=baseline),
        "memory": MemorySplit(**{f"{name}_bytes": int(size * GIB) for name, size in sizes.items()}),
        "limit_bytes": reserved + int(sizes["free"] * GIB),
        "arena": Arena(size_bytes=int(cached * GIB), peak_bytes=int(peak * GIB), problem=problem),
        "largest_batch": 1024,
        "history": [Point(age_seconds=age, reserved_bytes=reserved) for age in range(300, 0, -10)],
    }
    usual["arena"].short_of_memory = fields.pop("short_of_memory", False)
    if host:
        usual["sample"].host = Host(used_bytes=int(host * GIB), limit_bytes=16 * GIB)
        usual["trend"] = Trend(host=Growth(floor_bytes=int(host * GIB)))
    return Worker(engine=0, rank=rank, device=f"cuda:{rank}", **usual | fields)


def report(*workers, outcome="Passed", detail="", short_of_memory=False, **fields):
    steps = [
        StepReport(name="chat", outcome="Passed", seconds=0.1, requests=1),
        StepReport(name="full-batch", outcome=outcome, seconds=2.5, requests=5, detail=detail),
    ]
    steps[-1].short_of_memory = short_of_memory
    engine = EngineSummary(
        version="0.35.0", models=["m"], tasks=["generate"], max_model_len=512, max_num_seqs=1024, plugin=True
    )
    usual = {
        "engine": engine,
        "warmup": WarmupReport(seconds=2.6, steps=steps),
        "workers": workers or [gpu()],
    }
    return fleet.report(**usual | fields)


def pod(name, owner="llama", namespace="prod", label=names.NAME_LABEL, **status):
    usual = {"phase": "Running", "podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
    metadata = {"name": name, "namespace": namespace, "uid": f"uid-{name}", "labels": {label: owner}}
    return {"metadata": metadata, "spec": {"nodeName": "node"}, "status": usual | status}


def group(index=0, size=2, owner="llama", **fields):
    """The pods of one group of a LeaderWorkerSet, leader first."""
    leader, pods = f"{owner}-{index}", []
    for at in range(size):
        pods.append(pod(f"{leader}-{at}" if at else leader, owner, **fields))
        metadata = pods[-1]["metadata"]
        metadata["labels"] |= {owners.GROUP_LABEL: owner, owners.GROUP_INDEX_LABEL: str(index)}
        metadata["labels"][owners.WORKER_INDEX_LABEL] = str(at)
        metadata["ownerReferences"] = [
            {"kind": "StatefulSet", "name": leader if at else owner, "controller": True}
        ]
    return pods


def group_reports(leader, *ranks, **fields):
    """By pod, the reports of a group with one rank in each pod. `fields` are the leader's."""
    found = {
        leader: report(*(rank.model_copy(update={"node": at}) for at, rank in enumerate(ranks)), **fields)
    }
    for at, rank in enumerate(ranks[1:], 1):
        found[f"{leader}-{at}"] = report(
            rank, phase="Observing", ready=True, leader=leader, engine=None, warmup=None, message=""
        )
    return found


def resource(name="llama", namespace="prod", spec=None, **status):
    spec = {"model": "acme/llama", "replicas": 1} | (spec or {})
    return {"metadata": {"name": name, "namespace": namespace}, "spec": spec, "status": status}


def condition(kind, status, reason, message):
    when = {"lastTransitionTime": "2026-01-01T00:00:00Z", "observedGeneration": 1}
    return {"type": kind, "status": status, "reason": reason, "message": message} | when
