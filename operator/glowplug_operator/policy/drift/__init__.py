"""Decides which verdicts have held long enough to be reported. No I/O, and no clock."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from glowplug_agent.api.status import STALE_SECONDS, Sample, Worker
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.conditions import Claim
from glowplug_operator.api.types import Condition, DriftSpec
from glowplug_operator.policy.drift import verdicts
from glowplug_operator.policy.drift.verdicts import CACHE_VERDICTS
from glowplug_operator.policy.drift.verdicts import Finding as Finding
from glowplug_operator.policy.drift.verdicts import Verdict as Verdict
from glowplug_operator.policy.facts import Pod

# Turns keep to a grid, and one that is a little early must not put a verdict off for a whole interval.
JITTER_SECONDS = 0.5


@dataclass(frozen=True)
class PendingVerdict:
    """An unbroken run of one finding. A pod's suspicion is its worst, a confirmed one before any other."""

    finding: Finding
    boot: str | None
    since: datetime
    confirmed: bool = False
    # What a verdict of the cache was judged against.
    baseline: Sample | None = None
    # The pod's other runs, each with a time of its own.
    lesser: tuple["PendingVerdict", ...] = ()


def _worst_first(suspicion: PendingVerdict) -> tuple[bool, int, datetime]:
    return not suspicion.confirmed, list(Verdict).index(suspicion.finding.verdict), suspicion.since


def _rank(pod: Pod, worker: Worker) -> str:
    return f"Pod {pod.name}, engine {worker.engine}, rank {worker.rank}"


def _container(pod: Pod) -> str:
    return f"Pod {pod.name}, container vllm"


def blind_spot(pod: Pod, report: Report | None) -> Claim | None:
    """Why a Ready pod cannot be judged."""

    def unknown(reason: str, why: str) -> Claim:
        return Claim("Unknown", reason, f"Pod {pod.name} cannot be judged: {why}.")

    if report is None:
        return unknown("NoData", "its agent does not answer. Let the operator reach port 9480 of the pod")
    if not report.workers:
        return unknown("NoData", "the plugin reports no worker")
    for worker in report.workers:
        sample, baseline = worker.sample, worker.baseline
        if sample is None or worker.age_seconds > STALE_SECONDS:
            return unknown("NoData", "a worker has stopped reporting its memory")
        if baseline and bool(baseline.allocator) != bool(sample.allocator):
            return unknown("NoData", "a worker's allocator could not be read. See vLLM's log")
        if not (sample.allocator or (worker.trend and sample.host and sample.host.limit_bytes)):
            return unknown("NoAllocator", "its engine has no CUDA allocator, and no memory limit is known")
        if baseline is None:
            return unknown("NoData", "its warm-up took no baseline")
        if flaw := verdicts.flaw(worker):
            return unknown("BadData", f"on engine {worker.engine}, rank {worker.rank}, {flaw}")
    return None


def _recalled(pod: Pod, report: Report, shown: Condition | None, now: datetime) -> Iterator[PendingVerdict]:
    """A restarted operator does not take back what it has reported. The figures are found again."""
    if shown is None or shown.status != "True" or shown.reason not in list(Verdict):
        return
    subjects = {_rank(pod, worker): worker.baseline for worker in report.workers} | {_container(pod): None}
    for subject, baseline in subjects.items():
        if shown.message.startswith(f"{subject}:"):
            yield PendingVerdict(
                Finding(Verdict(shown.reason), "", subject), report.boot, now, True, baseline
            )


def _follow(
    pod: Pod, report: Report, runs: Sequence[PendingVerdict], policy: DriftSpec, now: datetime
) -> Iterator[PendingVerdict]:
    """The runs that go on in this report, and those that begin."""

    def reported(subject: str) -> set[Verdict]:
        return {run.finding.verdict for run in runs if run.confirmed and run.finding.subject == subject}

    def carried(
        finding: Finding, old: PendingVerdict | None = None, baseline: Sample | None = None
    ) -> PendingVerdict:
        old = old or PendingVerdict(finding, report.boot, now, baseline=baseline)
        # The figures stay as they were first reported, so that a drifting pod causes no more writes.
        if old.confirmed and old.finding.verdict == finding.verdict and old.finding.message:
            return old
        due = (now - old.since).total_seconds() >= policy.for_seconds - JITTER_SECONDS
        return replace(old, finding=finding, confirmed=old.confirmed or due)

    # A Rewarm empties the cache some time before it takes its baseline.
    order, max_growth = report.order, policy.max_growth_bytes
    rewarming = order is not None and (order.action, order.state) == ("Rewarm", "Running")
    by_key = {(run.finding.subject, run.finding.verdict): run for run in runs}
    growth: list[Finding] = []
    for worker in report.workers:
        rank = _rank(pod, worker)
        growth += verdicts.of_device(rank, worker, max_growth, reported(rank))
        earlier = (by_key.get((rank, verdict)) for verdict in CACHE_VERDICTS)
        old = next((run for run in earlier if run and run.baseline == worker.baseline), None)
        if rewarming and old is None:
            continue
        if rewarming and old and old.finding.message:
            yield old
        elif found := verdicts.of_cache(rank, worker, max_growth, reported(rank) if old else set()):
            yield carried(found, old, worker.baseline)
    # Every worker sees the same container.
    if found := verdicts.of_host(_container(pod), report.workers[0], reported(_container(pod)), now):
        growth.append(found)
    yield from (carried(found, by_key.get((found.subject, found.verdict))) for found in growth)


def _new_peaks(pod: Pod, report: Report, policy: DriftSpec) -> Iterator[Claim]:
    # No figure of a sample, which would cause a write each time that it moved.
    what = f"reserved memory rose by over {policy.max_growth} and shows no fault. Nothing needs doing."
    for worker in report.workers:
        if verdicts.reserved_rise(worker) > policy.max_growth_bytes:
            yield Claim("False", "NewPeak", f"{_rank(pod, worker)}: {what}")


def assess(
    pods: Sequence[Pod],
    reports: Mapping[str, Report],
    earlier: Mapping[str, PendingVerdict],
    shown: Condition | None,
    policy: DriftSpec,
    now: datetime,
) -> tuple[Claim, dict[str, PendingVerdict]]:
    """Returns the `Drifting` condition, and the `earlier` of the next call. Both maps are by pod UID."""
    suspicions: dict[str, PendingVerdict] = {}
    confirmed: list[PendingVerdict] = []
    blind: list[Claim] = []
    peaks: list[Claim] = []
    judged = 0
    for pod in pods:
        report, old = reports.get(pod.uid), earlier.get(pod.uid)
        # The agent knows that its engine sleeps or restarts before the kubelet does.
        if not pod.ready or (report and not report.ready):
            continue
        if spot := blind_spot(pod, report):
            blind.append(spot)
            if old:
                suspicions[pod.uid] = old
            continue
        assert report is not None
        judged += 1
        if old is None:
            runs = list(_recalled(pod, report, shown, now))
        else:
            runs = [replace(old, lesser=()), *old.lesser] if old.boot == report.boot else []
        if runs := sorted(_follow(pod, report, runs, policy, now), key=_worst_first):
            suspicions[pod.uid] = replace(runs[0], lesser=tuple(runs[1:]))
            confirmed += runs[:1] if runs[0].confirmed else []
        else:
            peaks += _new_peaks(pod, report, policy)

    if confirmed:
        worst = min(confirmed, key=_worst_first).finding
        others = f" {len(confirmed)} pods are drifting." if len(confirmed) > 1 else ""
        return Claim("True", worst.verdict.value, worst.message + others), suspicions
    if blind:
        return blind[0], suspicions
    if not judged:
        return Claim("Unknown", "NoWarmPod", "No pod is warm and awake."), suspicions
    steady = Claim("False", "Steady", "No pod's memory shows lasting drift.")
    return peaks[0] if peaks else steady, suspicions


def tally(
    pods: Sequence[Pod], reports: Mapping[str, Report], suspicions: Mapping[str, PendingVerdict]
) -> dict[str, int]:
    """How many pods have each verdict, zeros too. `Unknown` is those that cannot be judged."""
    found = Counter(each.finding.verdict for each in suspicions.values() if each.confirmed)
    ready = [(pod, reports.get(pod.uid)) for pod in pods if pod.ready]
    unknown = sum(
        (not report or report.ready) and blind_spot(pod, report) is not None for pod, report in ready
    )
    return {verdict.value: found[verdict] for verdict in Verdict} | {"Unknown": unknown}
