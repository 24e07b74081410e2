"""The document at `/status`. Within one `version`, fields are only ever added."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from glowplug_agent.api.model import Model as Model
from glowplug_agent.api.speed import SpeedReport

# Workers report once a second.
STALE_SECONDS = 10.0
# The span of `Growth.recent_bytes`, and the shortest of `Growth.lasting_bytes`.
LASTING_SECONDS = 600

# Off is by the user's choice, or on a device that has no CUDA graphs.
Graphs = Literal["Captured", "Off", "Missing"]


def _says_short(text: str) -> bool:
    """Derives `short_of_memory` for an agent that does not send it. The text must match that agent's."""
    return "Lower `--max-num-seqs` or `--gpu-memory-utilization`." in text


class Allocator(Model):
    """torch's CUDA caching allocator. The counts only rise during one boot."""

    reserved_bytes: int
    allocated_bytes: int
    # The highest `allocated_bytes` since the arena was allocated.
    allocated_peak_bytes: int
    device_allocs: int
    device_frees: int
    # Segments that the large pool has ever taken from the device.
    large_segments: int
    retries: int
    ooms: int
    device_used_bytes: int
    device_total_bytes: int
    # The worker's own part of `device_used_bytes`. None if the driver does not tell.
    process_used_bytes: int | None = None


class Host(Model):
    """The engine's container, all its processes together."""

    # Without the page cache, which the kernel can take back.
    used_bytes: int
    limit_bytes: int | None = None


class Accounted(Model):
    """What vLLM holds in caches whose size it tells. Each counts only up to its capacity."""

    # The worker's encoder cache, which is a part of `Allocator.allocated_bytes`.
    device_bytes: int = 0
    # The caches of all the container's processes, which are a part of `Host.used_bytes`.
    host_bytes: int = 0
    # What those of them that are in use hold once they are full.
    host_capacity_bytes: int = 0


class Sample(Model):
    host_rss_bytes: int
    # None where the control group cannot be read.
    host: Host | None = None
    # None on a device that has no CUDA allocator.
    allocator: Allocator | None = None
    # None while those caches are empty.
    accounted: Accounted | None = None


class Growth(Model):
    """How the floor of one kind of memory has risen. The floor is its minimum over the last 30 s.

    A rise counts only as far as the memory has not fallen again since. It leaves out `Sample.accounted`,
    unless the host's caches would not fit under its limit. `floor_bytes` never does.
    """

    floor_bytes: int = 0
    # Since the boot's first baseline, and in the last ten minutes.
    risen_bytes: int = 0
    recent_bytes: int = 0
    # The largest even rise up to now: four times what the floor rose in the weakest quarter of a span.
    # One jump gives 0, and so does growth that has levelled off.
    steady_bytes: int = 0
    # The same, but only over spans of ten minutes or more.
    lasting_bytes: int = 0
    # The rate of `steady_bytes`, or of `recent_bytes` if that is faster. 0 with no steady rise.
    bytes_per_second: float = 0


class Trend(Model):
    """What the agent works out from a worker's samples. The operator applies thresholds to it."""

    # How long the worker has been watched. It starts again with the agent.
    seconds: float = 0
    # How much of a rise in reserved memory since the baseline is explained by tensors.
    needed_bytes: int | None = None
    # torch's allocated bytes. This and the next two are None where they cannot be measured.
    live: Growth | None = None
    # The worker's own GPU memory, less torch's reserved bytes.
    outside: Growth | None = None
    # The container's `Host.used_bytes`.
    host: Growth | None = None
    # None if there is no limit, or no steady rise.
    host_seconds_to_limit: float | None = None


class Phase(StrEnum):
    """Where the pod's engine is in its life."""

    STARTING = "Starting"
    WARMING = "Warming"
    WARM = "Warm"
    ASLEEP = "Asleep"
    DRAINING = "Draining"
    FAILED = "Failed"
    # Not warmed by this agent: by the user's choice, or since the pod has no API server.
    OBSERVING = "Observing"


class Outcome(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    PASSED = "Passed"
    SKIPPED = "Skipped"
    WARNING = "Warning"
    FAILED = "Failed"


class StepReport(Model):
    name: str
    outcome: Outcome = Outcome.PENDING
    seconds: float = 0
    requests: int = 0
    tokens: int = 0
    compiles: int = 0
    detail: str = ""
    # Only `full-batch` sets it: the batch was cut down to fit in GPU memory.
    short_of_memory: bool = Field(
        default_factory=lambda old: old.get("name") == "full-batch" and _says_short(old.get("detail", ""))
    )


class WarmupReport(Model):
    seconds: float = 0
    steps: list[StepReport] = Field(default_factory=list)


class Arena(Model):
    """The free block that the warm-up left in a worker's CUDA cache."""

    size_bytes: int
    # The most that a step was seen to need.
    peak_bytes: int
    # What is wrong with the arena, with the remedy. Empty if nothing is.
    problem: str = ""
    # Whether that problem is a lack of GPU memory.
    short_of_memory: bool = Field(default_factory=lambda old: _says_short(old.get("problem", "")))


class MemorySplit(Model):
    """Where the device's memory is. The parts add up to its total, and none is negative."""

    weights_bytes: int
    kv_cache_bytes: int
    graphs_bytes: int
    other_tensors_bytes: int
    # Free blocks in torch's cache, the arena among them.
    cached_bytes: int
    # The CUDA context, libraries and other processes.
    outside_torch_bytes: int
    free_bytes: int


class Stage(Model):
    """A part of the engine's start: `imports`, `weights`, `profile`, `capture` or `server`."""

    name: str
    seconds: float


class Order(Model):
    """A repair that is asked of the agent. It is carried out once, and only on the boot that it names."""

    id: str = Field(max_length=128)
    boot: str
    action: Literal["Rewarm", "Restart"]


class Receipt(Order):
    """An order with its result. A Restart is Running until the next boot is Ready or has failed."""

    state: Literal["Running", "Succeeded", "Failed"]
    message: str = ""


class LateCompile(Model):
    """A kernel that was compiled after the pod became Ready."""

    name: str
    seconds: float
    # True if the compiler ran, false if the kernel came from a disk cache. None if that is not known.
    built: bool | None = None
    # Such as `Triton` or `FlashInfer`. One that was found by its file has that as its name, and 0 seconds.
    compiler: str = ""


class Kernels(Model):
    """Where a worker's Triton kernels came from, since its process began."""

    # By the compiler, and from Triton's disk cache.
    built: int = 0
    loaded: int = 0
    # Built by a helper process while vLLM started. The worker then counts them as loaded.
    built_ahead: int = 0
    # The records of earlier starts whose kernels were loaded directly, and those that did not fit.
    recorded: int = 0
    dropped: int = 0


class Archive(Model):
    """A tar file of compile caches, named by its SHA-256."""

    digest: str = Field(pattern=r"^[0-9a-f]{64}$")
    size_bytes: int = Field(ge=0)


class Offer(Model):
    """What a pod offers its siblings: its caches as they were when it became warm, and what came later."""

    base: Archive
    learned: Archive | None = None


class Caches(Model):
    """Where the compile caches of this start came from."""

    # `Sibling`, `Disk` (a volume, the image or an earlier start), `None`, or `Pending` until it is known.
    source: str = "Pending"
    # Why no sibling's caches are used, as one word, and the whole story as a sentence or two.
    reason: str = ""
    message: str = ""
    # The pods that gave something, the base's first.
    donors: list[str] = Field(default_factory=list)
    size_bytes: int = 0
    # How long the transfer took, and how long vLLM's start was held up for it and for unpacking.
    fetch_seconds: float = 0
    waited_seconds: float = 0
    # Against the first start of this configuration, leaving out the weights. None if there was none.
    saved_seconds: float | None = None
    offer: Offer | None = None
    # Why a warm pod offers nothing, with the remedy.
    offer_problem: str = ""


class Point(Model):
    age_seconds: float
    reserved_bytes: int


class Worker(Model):
    """One vLLM worker, which has one device. `engine` is its data-parallel index."""

    engine: int
    rank: int
    device: str
    # In a group's leader, the index of the node that has it. 0 is the agent's own pod.
    node: int = 0
    age_seconds: float = 0
    graphs: Graphs = "Off"
    largest_batch: int = 0
    sample: Sample | None = None
    # Taken when the pod became Ready. None unless it is Ready.
    baseline: Sample | None = None
    # The first of this boot, which no repair replaces.
    first_baseline: Sample | None = None
    trend: Trend | None = None
    # Only at /status?history=1: the most reserved in each 10 s of the last 30 minutes, oldest first.
    history: list[Point] = Field(default_factory=list)
    arena: Arena | None = None
    memory: MemorySplit | None = None
    # The most that torch may reserve: under vLLM's cap, and within what the device has left.
    limit_bytes: int | None = None
    # How many kernels were compiled since the pod first became Ready, and the latest of them.
    late_compile_count: int = 0
    late_compiles: list[LateCompile] = Field(default_factory=list)
    # Compilers that are in use, and whose builds or loads cannot all be seen.
    unseen_compilers: list[str] = Field(default_factory=list)
    # None without Triton, or if its version does not tell a build from a load.
    kernels: Kernels | None = None
    # How torch.compile got the model's graphs: `Built` or `Loaded`. Empty if it is off.
    model_compile: str = ""


class EngineSummary(Model):
    """What the running vLLM serves."""

    version: str
    models: list[str]
    tasks: list[str]
    max_model_len: int
    max_num_seqs: int | None = None
    port: int | None = None
    # False if the warm-up had to go by requests alone.
    plugin: bool


class Load(Model):
    """What vLLM's own metrics say of its requests and its KV cache, over all its engine cores."""

    running: int | None = None
    waiting: int | None = None
    kv_cache_tokens: int | None = None
    # From 0 to 1.
    kv_cache_usage: float | None = None


class Status(Model):
    version: int = 1
    agent_version: str
    pod_uid: str | None = None
    phase: Phase
    # What /readyz answers. It is true in the phase Failed under `onFailure: Serve`.
    ready: bool
    # One or two sentences for a person: the running step, or the failure and its remedy.
    message: str
    # Changes whenever the engine restarts.
    boot: str | None = None
    # Only in a worker pod of a group: the host of the leader, whose agent warms and judges its ranks.
    leader: str | None = None
    # What a Ready pod's warm-up could not do or prove.
    warnings: list[str] = Field(default_factory=list)
    plugin_errors: list[str] = Field(default_factory=list)
    engine: EngineSummary | None = None
    # In the phase Starting: `caches`, or the name of the `Stage` that vLLM is in.
    stage: str | None = None
    startup: list[Stage] = Field(default_factory=list)
    caches: Caches | None = None
    warmup: WarmupReport | None = None
    speed: SpeedReport | None = None
    # Only at /status?load=1, since it costs vLLM a request for its metrics.
    load: Load | None = None
    # When this boot's latest warm-up ended, in Unix time. Its requests are in vLLM's own metrics.
    warmed_at: float | None = None
    # The latest order, and how many have ended, as "Rewarm/Succeeded" and the like.
    order: Receipt | None = None
    orders_ended: dict[str, int] = Field(default_factory=dict)
    # How often this pod's engine was restarted because it hung.
    hangs: int = 0
    workers: list[Worker] = Field(default_factory=list)
