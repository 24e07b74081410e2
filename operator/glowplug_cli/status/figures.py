"""Formats the text and figures that the terminal and the HTML page both show."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from glowplug_agent.api.status import (
    LateCompile,
    MemorySplit,
    Outcome,
    Phase,
    Point,
    StepReport,
    WarmupReport,
    Worker,
)
from glowplug_agent.api.status import Status as Report
from glowplug_agent.warmup.messages import size as size
from glowplug_cli.status.model import (
    WORKER_PHASE,
    Drift,
    LastRepair,
    Overview,
    PodView,
    RequestView,
    Workload,
    own_ranks,
)
from glowplug_cli.status.target import names_a_cluster
from glowplug_operator.api.types import Condition

Tone = Literal["good", "warn", "bad", "quiet"]

_TONES: dict[Tone, tuple[str, ...]] = {
    "good": ("Warm", "Observing", WORKER_PHASE, "Passed", "Succeeded"),
    "warn": ("Starting", "Warming", "Draining", "Pending", "ContainerCreating", "Warning", "Terminating"),
    "quiet": ("Asleep", "Running", "Skipped", "Cancelled"),
}
_PARTS = {
    "weights": "weights",
    "kv_cache": "KV cache",
    "graphs": "graphs",
    "other_tensors": "other tensors",
    "cached": "cached",
    "outside_torch": "outside torch",
    "free": "free",
}
# A plot spans at least this much, so that a flat line with a ripple looks flat.
LEAST_SPAN_BYTES = 1 << 30
LATE_SHARED = "New pods get its Triton kernels. For a first pod, add such a request to `warmup.requests`."
LATE_UNSHARED = "To spare the next pod, add such a request to `warmup.requests`."


def tone(word: str) -> Tone:
    """Returns the colour class of a phase, a step's outcome or a repair's state."""
    return next((name for name, words in _TONES.items() if word in words), "bad")


def drift_tone(drift: Drift) -> Tone:
    return "bad" if drift.status == "True" else "good" if drift.status == "False" else "quiet"


def seconds(count: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if count >= 2 * length:
            return f"{count / length:.0f} {unit}"
    return f"{count:.1f} s" if 0 < count < 10 else f"{max(0, count):.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def nothing_found(overview: Overview) -> str:
    where = f"namespace {overview.namespace}. Try -n or -A" if overview.namespace else "any namespace"
    return f"No VLLMDeployment and no injected pod in {where}."


def serving_replicas(pods: Sequence[PodView]) -> int:
    """Counts the Ready pods, and each group by its leader."""
    return sum(pod.ready and not pod.leader for pod in pods)


def workload_facts(workload: Workload) -> list[str]:
    count, noun = len({pod.replica for pod in workload.pods}), "group" if workload.has_groups else "pod"
    ready = f"{serving_replicas(workload.pods)} of {counted(count, noun)} ready"
    wanted = f", {workload.replicas} wanted" if workload.replicas not in (None, count) else ""
    phases = ((pod, pod.agent.phase) for pod in workload.pods if pod.ready and pod.has_server and pod.agent)
    cold = len(
        {pod.replica for pod, phase in phases if phase in (Phase.STARTING, Phase.WARMING, Phase.FAILED)}
    )
    return [
        workload.kind,
        *filter(None, [workload.model, f"{cold} serving cold" if cold else None]),
        ready + wanted,
    ]


def troubles(workload: Workload) -> list[Condition]:
    """Returns the conditions that differ from a settled resource's. Drift is shown with its pod instead."""
    odd = [each for each in workload.conditions if (each.status == "True") != (each.type == "Ready")]
    # Ready repeats the message of whatever holds it up.
    odd.sort(key=lambda each: each.type != "Ready")
    return list({each.message: each for each in odd if each.type != "Drifting"}.values())


def condition_name(condition: Condition) -> str:
    return condition.type if condition.status == "True" else f"Not {condition.type}"


def pod_facts(pod: PodView, now: datetime) -> list[str]:
    engine = pod.agent and pod.agent.engine
    facts = [
        pod.leader and f"worker of {pod.leader}",
        # A worker needs no probes, so its being Ready says nothing of its group.
        ("ready" if pod.has_server else None) if pod.ready else "not ready",
        pod.created_at and f"{seconds((now - pod.created_at).total_seconds())} old",
        counted(pod.restarts, "restart") if pod.restarts else None,
        engine and f"vLLM {engine.version}",
        pod.node and f"on {pod.node}",
    ]
    return [fact for fact in facts if fact]


def warmup_summary(report: WarmupReport) -> str:
    steps = report.steps
    outcomes = [f"{n} {each.lower()}" for each in Outcome if (n := sum(s.outcome == each for s in steps))]
    work = [
        counted(sum(s.requests for s in steps), "request"),
        counted(sum(s.compiles for s in steps), "compile"),
    ]
    return f"{seconds(report.seconds)}, {', '.join(work)}. Steps: {', '.join(outcomes) or 'none yet'}."


def notable_steps(report: WarmupReport) -> list[StepReport]:
    """Returns the three slowest steps, `verify`, and any that did not pass."""
    slowest = sorted((step for step in report.steps if step.seconds >= 1), key=lambda step: -step.seconds)[:3]
    odd = (Outcome.RUNNING, Outcome.WARNING, Outcome.FAILED)
    proved = [step for step in report.steps if step.name == "verify" and step.outcome == Outcome.PASSED]
    return [step for step in report.steps if step in slowest + proved or step.outcome in odd]


def _late_name(late: LateCompile) -> str:
    """An older agent names no compiler, and torch.compile's is in the name already."""
    return late.name if late.name.startswith(late.compiler) else f"{late.compiler}: {late.name}"


def _late_origins(worker: Worker) -> str:
    """Tells late builds from late loads. The agent lists only the latest, and an older one cannot tell."""
    origins = [each.built for each in worker.late_compiles if each.built is not None]
    if not origins:
        return ""
    which = "them" if len(origins) == worker.late_compile_count else f"the last {len(origins)}"
    return f" Of {which}, {origins.count(True)} built and {origins.count(False)} loaded from disk."


def problems(report: Report) -> list[str]:
    """Lists plugin errors, hangs and late compiles."""
    found = [f"The plugin failed: {error}" for error in report.plugin_errors]
    if report.hangs:
        found.append(f"The engine hung, and was restarted {counted(report.hangs, 'time')}.")
    for worker in own_ranks(report):
        if worker.late_compile_count:
            names = ", ".join(dict.fromkeys(map(_late_name, worker.late_compiles[-3:])))
            late, where = counted(worker.late_compile_count, "compile"), worker_name(worker, report)
            found.append(f"{late} since Ready on {where}{names and f' ({names})'}.{_late_origins(worker)}")
    was_warmed = report.leader or report.phase is not Phase.OBSERVING
    if was_warmed and any(worker.late_compile_count for worker in own_ranks(report)):
        found[-1] += f" {LATE_SHARED if report.caches and report.caches.offer else LATE_UNSHARED}"
    return found


def drift_message(pod: PodView) -> str:
    """Returns the drift message without the pod's name, which is shown above it."""
    rest = pod.drift.message.removeprefix(f"Pod {pod.name}").lstrip(", ") if pod.drift else ""
    return rest[:1].upper() + rest[1:]


def next_command(command: str | None, *shown: str) -> str:
    """Returns the command, unless a message that is shown already gives one of its kind."""
    if command is None:
        return ""
    # The operator's commands lack the user's options, and would go to the default cluster.
    if names_a_cluster(command):
        return command
    kind = " ".join(command.split()[:2])
    return "" if any(f"`{kind} " in message for message in shown) else command


def drift_command(pod: PodView) -> str:
    """Returns the repair command for a drifting pod, unless it is shown elsewhere or under way."""
    if pod.drift is None or (pod.last_repair and pod.last_repair.state == "Running"):
        return ""
    return next_command(pod.drift.command, pod.drift.message)


def rollback_facts(workload: Workload, now: datetime) -> str:
    """Describes a rollback, without what its condition says above it."""
    if (rollback := workload.rollback) is None:
        return ""
    shown = [each.message for each in troubles(workload)]
    state = "Complete" if rollback.state == "RolledBack" else "Under way"
    ago = seconds((now - rollback.started_at).total_seconds())
    sentences = [
        f"{state}, begun {ago} ago ({rollback.cause}).",
        "" if any(rollback.message in each for each in shown) else rollback.message,
        "To make it last, apply the previous spec.",
    ]
    if command := next_command(rollback.command, *shown):
        sentences.append(f"To try the present one again, run `{command}`.")
    return " ".join(filter(None, sentences))


def request_facts(request: RequestView) -> str:
    state, undo = ("waits", "withdraw") if request.state == "Waiting" else ("was refused", "clear")
    asked = f"{request.annotation}={request.text}"
    return f"{asked} {state}. {request.message} To {undo} it, run `{request.command}`."


def repair_facts(repair: LastRepair, now: datetime) -> str:
    when = f" {seconds((now - repair.time).total_seconds())} ago" if repair.time else ""
    cause = f" ({repair.cause})" if repair.cause else ""
    state = f"running{when and ' since'}" if repair.state == "Running" else repair.state.lower()
    return f"{repair.action}{cause} {state}{when}. {repair.message}".strip()


def worker_name(worker: Worker, report: Report) -> str:
    engine = f"engine {worker.engine}, " if any(each.engine for each in report.workers) else ""
    return f"{engine}rank {worker.rank}" if len(report.workers) > 1 or report.leader else worker.device


def memory_summary(worker: Worker) -> str:
    if allocator := worker.sample and worker.sample.allocator:
        return f"{size(allocator.device_used_bytes)} of {size(allocator.device_total_bytes)} in use"
    return f"{size(worker.sample.host_rss_bytes)} resident" if worker.sample else "not measured yet"


def host_summary(report: Report) -> str:
    sample = next((worker.sample for worker in own_ranks(report)), None)
    if not (sample and sample.host):
        return ""
    limit = sample.host.limit_bytes
    return f"{size(sample.host.used_bytes)} in use, " + (
        f"of a limit of {size(limit)}" if limit else "no limit"
    )


@dataclass(frozen=True)
class Part:
    key: str
    label: str
    bytes: int
    share: float


def parts(memory: MemorySplit) -> list[Part]:
    sizes = {key: max(0, getattr(memory, f"{key}_bytes")) for key in _PARTS}
    total = sum(sizes.values()) or 1
    return [Part(key, label, sizes[key], sizes[key] / total) for key, label in _PARTS.items()]


@dataclass(frozen=True)
class Course:
    """A worker's reserved memory over time. The points are oldest first, and the last is the present."""

    points: list[Point]
    baseline: int | None
    limit: int | None

    @property
    def now(self) -> int:
        return self.points[-1].reserved_bytes

    @property
    def seconds(self) -> float:
        return self.points[0].age_seconds

    @property
    def range(self) -> tuple[float, float]:
        values = [point.reserved_bytes for point in self.points] + [self.baseline or self.now]
        pad = max(0, LEAST_SPAN_BYTES - (max(values) - min(values))) / 2
        low = max(0, min(values) - pad)
        return low, max(max(values) + pad, low + LEAST_SPAN_BYTES)

    @property
    def summary(self) -> str:
        if self.baseline is None:
            return f"{size(self.now)}, no baseline"
        if abs(rise := self.now - self.baseline) < 1 << 20:
            return f"{size(self.now)}, at its baseline"
        side = "over" if rise > 0 else "under"
        return f"{size(self.now)}, {size(abs(rise))} {side} its baseline of {size(self.baseline)}"


def worker_summary(worker: Worker, report: Report) -> str:
    """Sums up a worker in one line. It is for the ranks after the first, which seldom differ from it."""
    reserved = f"; reserved {found.summary}" if (found := course(worker)) else ""
    return f"{worker_name(worker, report)}: {memory_summary(worker)}{reserved}"


def course(worker: Worker) -> Course | None:
    if not (now := worker.sample and worker.sample.allocator):
        return None
    then = worker.baseline and worker.baseline.allocator
    past = sorted(
        (each for each in worker.history if each.age_seconds > 0), key=lambda each: -each.age_seconds
    )
    points = [*past, Point(age_seconds=0, reserved_bytes=now.reserved_bytes)]
    return Course(points, then.reserved_bytes if then else None, worker.limit_bytes)
