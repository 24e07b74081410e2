"""Decides the `Drifting` condition. `verdicts` has the rules, and this module waits until one has lasted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from glowplug_agent.api.status import STALE_SECONDS, Sample, Worker
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.conditions import Claim
from glowplug_operator.api.types import Condition, DriftSpec, Subject
from glowplug_operator.policy.drift import verdicts
from glowplug_operator.policy.drift.verdicts import CACHE_VERDICTS
from glowplug_operator.policy.drift.verdicts import Finding as Finding
from glowplug_operator.policy.drift.verdicts import Verdict as Verdict
from glowplug_operator.policy.facts import Pod

# A periodic reconcile that comes a little early must not delay a verdict by a whole interval.
JITTER_SECONDS = 0.5


@dataclass(frozen=True)
class PendingVerdict:
    """A verdict that has held in every report since `since`. It is pending until it is `confirmed`."""

    finding: Finding
    boot: str | None
    since: datetime
    # True once it has held for `drift.forSeconds`. Only then is it reported or repaired.
    confirmed: bool = False
    # What a cache verdict was judged against.
    baseline: Sample | None = None
    # The pod's other pending verdicts, which are less severe or not confirmed.
    lesser: tuple["PendingVerdict", ...] = ()
    subject: Subject | None = None


def _worst_first(each: PendingVerdict) -> tuple[bool, int, datetime]:
    return not each.confirmed, list(Verdict).index(each.finding.verdict), each.since


def _rank(pod: Pod, worker: Worker) -> Subject:
    return Subject(pod=pod.name_at(worker.node), engine=worker.engine, rank=worker.rank)


def _containers(pod: Pod, report: Report) -> dict[Subject, Worker]:
    """Returns the first worker of each node. All the workers of a node see the same container."""
    return {Subject(pod=pod.name_at(worker.node)): worker for worker in reversed(report.workers)}


def blind_spot(pod: Pod, report: Report | None) -> Claim | None:
    """Returns why a Ready pod's memory cannot be judged, or None if it can."""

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
    """Yields the verdict that the stored condition reports, so that an operator restart does not clear it."""
    if shown is None or shown.status != "True" or shown.reason not in list(Verdict):
        return
    baselines = {_rank(pod, each): each.baseline for each in report.workers}
    baselines |= dict.fromkeys(_containers(pod, report))
    if (subject := shown.subject) and subject in baselines:
        # With no message, so that the next report fills in the figures.
        finding = Finding(Verdict(shown.reason), "", str(subject))
        yield PendingVerdict(finding, report.boot, now, True, baselines[subject], subject=subject)


def _update(
    pod: Pod, report: Report, earlier: Sequence[PendingVerdict], policy: DriftSpec, now: datetime
) -> Iterator[PendingVerdict]:
    """Applies the rules to one report. Yields the earlier verdicts that still hold, and the new ones."""
    by_key = {(each.subject, each.finding.verdict): each for each in earlier}

    def reported(subject: Subject) -> set[Verdict]:
        return {each.finding.verdict for each in earlier if each.confirmed and each.subject == subject}

    def continued(
        subject: Subject, finding: Finding, old: PendingVerdict | None, baseline: Sample | None = None
    ) -> PendingVerdict:
        old = old or PendingVerdict(finding, report.boot, now, baseline=baseline, subject=subject)
        # The figures stay as they were first reported, so that a drifting pod causes no more writes.
        if old.confirmed and old.finding.verdict == finding.verdict and old.finding.message:
            return old
        due = (now - old.since).total_seconds() >= policy.for_seconds - JITTER_SECONDS
        return replace(old, finding=finding, confirmed=old.confirmed or due)

    # A Rewarm empties the cache some time before it takes its baseline, which would look like a flush.
    order, max_growth = report.order, policy.max_growth_bytes
    rewarming = order is not None and (order.action, order.state) == ("Rewarm", "Running")
    growth: list[tuple[Subject, Finding]] = []
    for worker in report.workers:
        rank = _rank(pod, worker)
        growth += ((rank, each) for each in verdicts.of_device(str(rank), worker, max_growth, reported(rank)))
        # One cache verdict turns into another, and keeps its start time until the baseline changes.
        of_cache = (by_key.get((rank, verdict)) for verdict in CACHE_VERDICTS)
        old = next((each for each in of_cache if each and each.baseline == worker.baseline), None)
        if rewarming and old is None:
            continue
        if rewarming and old and old.finding.message:
            yield old
        elif found := verdicts.of_cache(str(rank), worker, max_growth, reported(rank) if old else set()):
            yield continued(rank, found, old, worker.baseline)
    for container, worker in _containers(pod, report).items():
        if found := verdicts.of_host(str(container), worker, reported(container), now):
            growth.append((container, found))
    yield from (continued(where, found, by_key.get((where, found.verdict))) for where, found in growth)


def _new_peaks(pod: Pod, report: Report, policy: DriftSpec) -> Iterator[Claim]:
    # The message holds no sampled figure, since each change of it would be a status write.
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
    """Returns the `Drifting` condition, and each pod's worst pending verdict by its UID.

    Pass those back as `earlier` next time. `shown` is the condition that the status holds now.
    """
    pending: dict[str, PendingVerdict] = {}
    confirmed: list[tuple[PendingVerdict, Pod]] = []
    unknown: list[Claim] = []
    peaks: list[Claim] = []
    judged = 0
    for pod in pods:
        report, old = reports.get(pod.uid), earlier.get(pod.uid)
        # The agent knows that its engine sleeps or restarts before the kubelet does.
        if not pod.ready or (report and not report.ready):
            continue
        if reason := blind_spot(pod, report):
            unknown.append(reason)
            if old:
                pending[pod.uid] = old
            continue
        assert report is not None
        judged += 1
        if old is None:
            found = list(_recalled(pod, report, shown, now))
        else:
            found = [replace(old, lesser=()), *old.lesser] if old.boot == report.boot else []
        if found := sorted(_update(pod, report, found, policy, now), key=_worst_first):
            pending[pod.uid] = replace(found[0], lesser=tuple(found[1:]))
            confirmed += [(found[0], pod)] if found[0].confirmed else []
        else:
            peaks += _new_peaks(pod, report, policy)

    if confirmed:
        worst, pod = min(confirmed, key=lambda each: _worst_first(each[0]))
        others = f" {len(confirmed)} pods are drifting." if len(confirmed) > 1 else ""
        message = worst.finding.message + others + pod.repair_advice("To repair it now, run")
        return Claim("True", worst.finding.verdict.value, message, worst.subject), pending
    if unknown:
        return unknown[0], pending
    if not judged:
        return Claim("Unknown", "NoWarmPod", "No pod is warm and awake."), pending
    steady = Claim("False", "Steady", "No pod's memory shows lasting drift.")
    return peaks[0] if peaks else steady, pending


def tally(
    pods: Sequence[Pod], reports: Mapping[str, Report], suspicions: Mapping[str, PendingVerdict]
) -> dict[str, int]:
    """Counts the pods that have each verdict, zeros too. `Unknown` is those that cannot be judged."""
    found = Counter(each.finding.verdict for each in suspicions.values() if each.confirmed)
    ready = [(pod, reports.get(pod.uid)) for pod in pods if pod.ready]
    unknown = sum(
        (not report or report.ready) and blind_spot(pod, report) is not None for pod, report in ready
    )
    return {verdict.value: found[verdict] for verdict in Verdict} | {"Unknown": unknown}
