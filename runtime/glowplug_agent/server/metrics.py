"""The status as Prometheus metrics. What a device cannot measure is absent, not zero."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Generic, TypeVar

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from glowplug_agent.api.status import STALE_SECONDS, Outcome, Phase, Status, Worker
from glowplug_agent.engine.startup import STAGES

# Some labels hold what the engine said.
MAX_LABEL_CHARACTERS = 63
WORKER_LABELS = ("engine", "rank")
START_STAGES = ("caches", *STAGES)
CACHE_SOURCES = ("Sibling", "Disk", "None", "Pending")
CACHE_REASONS = (
    *("Off", "Standalone", "NoOperator", "NoDonor"),
    *("DonorFailed", "TooSlow", "Refused", "NoSpace", "Dropped", "NoPlugin"),
)

Source = TypeVar("Source", Status, Worker)
# A metric with labels of its own has a value for each combination of them.
Series = Mapping[tuple[str, ...], float]
Reading = Series | float | None


@dataclass(frozen=True)
class Family(Generic[Source]):
    """One metric: its name without `glowplug_`, its help text, and how to read it from the status."""

    name: str
    description: str
    read: Callable[[Source], Reading]
    labels: tuple[str, ...] = ()

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")


def _at(path: str) -> Callable[[object], float | None]:
    """Reads a field such as `sample.allocator.retries`, any part of which may be None."""

    def read(source: object) -> float | None:
        for name in path.split("."):
            if (source := getattr(source, name)) is None:
                return None
        assert isinstance(source, int | float)
        return source

    return read


def _allocator(name: str, description: str) -> Family[Worker]:
    """A metric that is read from the allocator's field of the same name."""
    field = name.removeprefix("allocator_").removesuffix("_total")
    return Family(name, description, _at(f"sample.allocator.{field}"))


def _own(status: Status) -> list[Worker]:
    """Each pod of a group exports its own ranks, so that a series names the pod that has the GPU."""
    return [worker for worker in status.workers if not worker.node]


def _fresh(status: Status) -> list[Worker]:
    return [worker for worker in _own(status) if worker.age_seconds < STALE_SECONDS]


def _of_the_container(path: str) -> Callable[[Status], float | None]:
    """Reads a figure of the container, which every worker reports."""
    read = _at(path)
    return lambda status: max((v for v in map(read, _fresh(status)) if v is not None), default=None)


def _steps(status: Status) -> Series:
    steps = status.warmup.steps if status.warmup else []
    untimed = (Outcome.PENDING, Outcome.RUNNING, Outcome.SKIPPED)
    return {(step.name,): step.seconds for step in steps if step.outcome not in untimed}


def _repairs(status: Status) -> Series:
    # The zeros are there from the start, since Prometheus sees no increase in a counter that is born at 1.
    kinds = product(("Rewarm", "Restart"), ("Succeeded", "Failed"))
    return {kind: status.orders_ended.get("/".join(kind), 0) for kind in kinds}


def _listed(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _bounded(word: str, known: tuple[str, ...]) -> str:
    """Keeps a label to a fixed set of values, since the word may come from vLLM's container."""
    return word if not word or word in known else "Other"


def _stage(status: Status) -> Series:
    return {(_bounded(status.stage, START_STAGES),): 1} if status.stage else {}


def _cache_source(status: Status) -> Series:
    if not (caches := status.caches):
        return {}
    return {(_bounded(caches.source, CACHE_SOURCES), _bounded(caches.reason, CACHE_REASONS)): 1}


def _once_known(field: str) -> Callable[[Status], float | None]:
    """Reads a figure of the caches, which is not final while their source is pending."""
    read = _at(f"caches.{field}")
    return lambda status: read(status) if status.caches and status.caches.source != "Pending" else None


def _offered(status: Status) -> Series:
    offer = status.caches and status.caches.offer
    return {(part,): archive.size_bytes for part, archive in offer or () if archive}


def _kernels(**fields: str) -> Callable[[Worker], Series]:
    """Reads a field of `kernels` for each value of a label."""
    return lambda w: {(value,): getattr(w.kernels, field) for value, field in fields.items() if w.kernels}


def _late_compiles(worker: Worker) -> Series:
    origins = {"built": True, "loaded": False, "unknown": None}
    return {
        (name,): sum(each.built is built for each in worker.late_compiles) for name, built in origins.items()
    }


def _model_compile(worker: Worker) -> Series:
    if not worker.model_compile:
        return {}
    return {(origin,): worker.model_compile.lower() == origin for origin in ("built", "loaded")}


def _split(worker: Worker) -> Series:
    return {(part.removesuffix("_bytes"),): size for part, size in worker.memory or ()}


def _floors(field: str) -> Callable[[Worker], Series]:
    paths = {(memory,): _at(f"trend.{memory}.{field}") for memory in ("live", "outside", "host")}
    return lambda worker: {key: size for key, read in paths.items() if (size := read(worker)) is not None}


PER_POD: list[Family[Status]] = [
    Family("warm", "1 if the engine is warm, otherwise 0.", lambda status: status.phase is Phase.WARM),
    Family("ready", "1 if `/readyz` passes, which it does for some pods that are not warm.", _at("ready")),
    Family(
        "phase",
        f"1 for the present phase, and 0 for the others: {_listed(Phase)}.",
        lambda status: {(phase.value,): status.phase is phase for phase in Phase},
        ("phase",),
    ),
    Family(
        "group_worker",
        "Always 1, and only in a worker pod of a multi-node group, whose leader warms its ranks.",
        lambda status: 1 if status.leader else None,
    ),
    Family(
        "build_info",
        "Always 1. vLLM's version is empty until its warm-up begins.",
        lambda status: {(status.agent_version, status.engine.version if status.engine else ""): 1},
        ("version", "vllm_version"),
    ),
    Family(
        "startup_stage_duration_seconds",
        "How long each stage of vLLM's start took: `imports`, `weights`, `profile`, `capture`, `server`.",
        lambda status: {(stage.name,): stage.seconds for stage in status.startup},
        ("stage",),
    ),
    Family(
        "startup_stage",
        f"Always 1, and only while the pod is `Starting`. The stage that it is in: {_listed(START_STAGES)}.",
        _stage,
        ("stage",),
    ),
    Family(
        "cache_info",
        f"Always 1. Where this start's compile caches came from: {_listed(CACHE_SOURCES)}. If not from a "
        f"sibling, `reason` says why: {_listed(CACHE_REASONS)}.",
        _cache_source,
        ("source", "reason"),
    ),
    Family(
        "cache_size_bytes",
        "Size of those caches, as siblings sent them or on the pod's disk.",
        _once_known("size_bytes"),
    ),
    Family(
        "cache_fetch_duration_seconds",
        "How long the transfer from siblings took.",
        _once_known("fetch_seconds"),
    ),
    Family(
        "cache_wait_duration_seconds",
        "How long vLLM's start was held up for the transfer and for unpacking.",
        _once_known("waited_seconds"),
    ),
    Family(
        "cache_saved_seconds",
        "How much sooner the pod was warm than in the first start of its configuration, weights aside.",
        _at("caches.saved_seconds"),
    ),
    Family(
        "cache_offered_bytes",
        "Size of what the pod offers its siblings: its `base` caches, and what it has `learned` since.",
        _offered,
        ("part",),
    ),
    Family(
        "cache_offer_failed",
        "1 if a problem keeps the pod from offering some or all of its caches. `/status` says which.",
        lambda status: bool(status.caches.offer_problem) if status.caches else None,
    ),
    Family("warmup_duration_seconds", "How long the latest warm-up took.", _at("warmup.seconds")),
    Family("warmup_step_duration_seconds", "How long each step that ran took.", _steps, ("step",)),
    Family(
        "warmup_end_timestamp_seconds",
        "When the latest warm-up ended. A wake moves it, and a Rewarm does not.",
        _at("warmed_at"),
    ),
    Family(
        "speed_probe_duration_seconds",
        "The fastest run of each part of the speed probe, such as `prefill`, `decode` and `batch`.",
        lambda status: {(part.name,): part.seconds for part in status.speed.timings} if status.speed else {},
        ("part",),
    ),
    Family("warmup_warnings", "Things that the warm-up could not do or prove.", lambda s: len(s.warnings)),
    Family("plugin_errors", "Places in the plugin that have had an error.", lambda s: len(s.plugin_errors)),
    Family(
        "repairs_total",
        "Repairs that this pod's agent has carried out: `Rewarm` or `Restart`, `Succeeded` or `Failed`.",
        _repairs,
        ("action", "result"),
    ),
    Family("hangs_total", "Times the engine was restarted because it hung.", _at("hangs")),
    Family(
        "worker_report_age_seconds",
        f"Time since a worker last reported. At {STALE_SECONDS:.0f} s its other metrics go.",
        lambda status: {(str(w.engine), str(w.rank)): w.age_seconds for w in _own(status)},
        WORKER_LABELS,
    ),
    Family(
        "host_used_bytes",
        "Host memory of vLLM's whole container, without the page cache.",
        _of_the_container("sample.host.used_bytes"),
    ),
    Family(
        "host_limit_bytes",
        "The container's memory limit, if it has one.",
        _of_the_container("sample.host.limit_bytes"),
    ),
]

PER_WORKER: list[Family[Worker]] = [
    Family(
        "device_memory_bytes",
        "Where the GPU's memory is: `weights`, `kv_cache`, `graphs`, `other_tensors`, `cached` (free blocks "
        "in torch's cache), `outside_torch` and `free`. The parts add up to the total.",
        _split,
        ("part",),
    ),
    _allocator("device_used_bytes", "GPU memory in use by all processes."),
    _allocator("device_total_bytes", "GPU memory in all."),
    Family(
        "device_process_used_bytes",
        "GPU memory in use by this worker, if the driver tells.",
        _at("sample.allocator.process_used_bytes"),
    ),
    _allocator(
        "allocator_reserved_bytes",
        "GPU memory that torch holds, in use or cached. vLLM's extensible KV cache is not in it.",
    ),
    _allocator("allocator_allocated_bytes", "The part of that in live tensors."),
    _allocator(
        "allocator_allocated_peak_bytes", "The most that was in live tensors since the arena was allocated."
    ),
    Family(
        "allocator_limit_bytes",
        "The most that torch may reserve, under vLLM's cap and within what the GPU has left.",
        _at("limit_bytes"),
    ),
    Family(
        "allocator_arena_bytes",
        "Size of the free block that the warm-up left in torch's cache.",
        _at("arena.size_bytes"),
    ),
    _allocator("allocator_device_allocs_total", "Times torch took memory from the GPU."),
    _allocator("allocator_device_frees_total", "Times torch gave memory back to the GPU."),
    _allocator(
        "allocator_large_segments_total", "Segments that torch took from the GPU for tensors of over 1 MiB."
    ),
    _allocator("allocator_retries_total", "Times torch flushed its cache to find room."),
    _allocator("allocator_ooms_total", "Allocations that failed even after a flush."),
    *(
        Family[Worker](
            f"allocator_baseline_{field}",
            f"{what} at the baseline, which is taken at Ready and after a Rewarm.",
            _at(f"baseline.allocator.{field}"),
        )
        for field, what in {
            "reserved_bytes": "Reserved memory",
            "device_frees": "The count of frees",
            "large_segments": "The count of large segments",
            "retries": "The count of retries",
        }.items()
    ),
    Family(
        "allocator_needed_bytes",
        "How much of a rise in reserved memory since the baseline is explained by tensors.",
        _at("trend.needed_bytes"),
    ),
    *(
        Family(f"floor_{name}", description, _floors(field), ("memory",))
        for name, field, description in [
            (
                "bytes",
                "floor_bytes",
                "The least of the last 30 s: of `live` tensors, the worker's GPU memory `outside` torch, "
                "and the container's `host` memory.",
            ),
            (
                "rise_bytes",
                "risen_bytes",
                "How far the floor has risen since this boot was first Ready. No rise includes vLLM's own "
                "caches, unless they would not fit under the host's limit.",
            ),
            ("recent_rise_bytes", "recent_bytes", "How far it has risen in the last ten minutes."),
            (
                "steady_rise_bytes",
                "steady_bytes",
                "Its largest even rise up to now. 0 after one jump, or once it has levelled off.",
            ),
            ("lasting_rise_bytes", "lasting_bytes", "Its largest even rise of ten minutes or more."),
            ("rise_bytes_per_second", "bytes_per_second", "The pace of its rise, if that is steady."),
        ]
    ),
    Family("watch_duration_seconds", "How long the floors have been followed.", _at("trend.seconds")),
    Family(
        "host_time_to_limit_seconds",
        "When the container will reach its memory limit, if it is rising steadily, with vLLM's caches full.",
        _at("trend.host_seconds_to_limit"),
    ),
    Family("host_rss_bytes", "Resident host memory of the worker's process.", _at("sample.host_rss_bytes")),
    Family(
        "late_compiles_total", "Kernels compiled since the pod first became Ready.", _at("late_compile_count")
    ),
    Family(
        "recent_late_compiles",
        "The latest of those, 16 at most: `built` by the compiler, `loaded` from a disk cache, or `unknown`.",
        _late_compiles,
        ("origin",),
    ),
    Family(
        "kernels_total",
        "Triton kernels since the worker began: `built` by the compiler, or `loaded` from the disk cache.",
        _kernels(built="built", loaded="loaded"),
        ("origin",),
    ),
    Family(
        "kernels_built_ahead_total",
        "Kernels that a helper process built while vLLM started. The worker then counts them as `loaded`.",
        _at("kernels.built_ahead"),
    ),
    Family(
        "kernel_records_total",
        "Kernels on record from earlier starts: `used`, or `dropped` because they did not fit this engine.",
        _kernels(used="recorded", dropped="dropped"),
        ("result",),
    ),
    Family(
        "model_compile",
        "1 for how torch.compile got the model's graphs, `built` or `loaded`, and 0 for the other.",
        _model_compile,
        ("origin",),
    ),
]


def _metric(
    family: Family[Source], labels: tuple[str, ...], sources: Iterable[tuple[tuple[str, ...], Source]]
) -> Metric:
    kind = CounterMetricFamily if family.is_counter else GaugeMetricFamily
    metric = kind(f"glowplug_{family.name}", family.description, labels=labels + family.labels)
    for identity, source in sources:
        if (reading := family.read(source)) is not None:
            for own, value in (reading if isinstance(reading, Mapping) else {(): reading}).items():
                metric.add_metric([text[:MAX_LABEL_CHARACTERS] for text in identity + own], value)
    return metric


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        workers = [((str(worker.engine), str(worker.rank)), worker) for worker in _fresh(self._status)]
        metrics = [_metric(family, (), [((), self._status)]) for family in PER_POD]
        metrics += [_metric(family, WORKER_LABELS, workers) for family in PER_WORKER]
        return (metric for metric in metrics if metric.samples)


def exposition(status: Status) -> bytes:
    return generate_latest(_StatusCollector(status))
