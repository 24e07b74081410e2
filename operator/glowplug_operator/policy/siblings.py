"""Decides what each pod is told about its siblings: its key, who offers it compile caches, and its gate.

A cache is code. So names, addresses and keys come from Kubernetes, and only digests and sizes from an agent.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from pydantic import Field, ValidationError

from glowplug_agent.api.siblings import MAX_DONORS, Donor, Siblings
from glowplug_agent.api.speed import Gate
from glowplug_agent.api.status import Offer, Phase
from glowplug_agent.api.status import Status as Report
from glowplug_operator.policy.facts import Pod

# An agent could send a number with thousands of digits, and overfill its siblings' annotations.
_MAX_SIZE = 1 << 63


class Told(Siblings):
    """The annotation, which is also all that a restarted operator needs to remember."""

    key: str = Field(pattern=r"^[A-Za-z0-9_-]{22,128}$", repr=False)
    # True once the pod has no more use for donors, so that a lost scrape or a restart brings none back.
    settled: bool = False


def _told(pod: Pod) -> Told | None:
    try:
        return Told.model_validate_json(pod.siblings)
    except ValidationError:
        return None


def is_settled(pod: Pod, report: Report | None) -> bool:
    """Whether the pod has taken its caches, or has started without."""
    if report and report.caches:
        # A pod with no readiness probe is Ready before it has fetched anything.
        has_started = report.caches.source != "Pending"
    else:
        has_started = pod.ready or (report is not None and report.phase is not Phase.STARTING)
    return has_started or not pod.takes_siblings or ((told := _told(pod)) is not None and told.settled)


def _is_plausible(offer: Offer) -> bool:
    return all(archive.size_bytes < _MAX_SIZE for archive in (offer.base, offer.learned) if archive)


def _offers(pods: Sequence[Pod], reports: Mapping[str, Report]) -> Iterator[tuple[Pod, Donor]]:
    for pod in pods:
        report = reports.get(pod.uid)
        offer = report.caches.offer if report and report.caches else None
        if offer and _is_plausible(offer) and pod.ip and pod.shares and (told := _told(pod)) and told.share:
            yield pod, Donor(pod=pod.name, address=pod.ip, key=told.key, offer=offer)


def are_siblings(one: Pod, other: Pod) -> bool:
    """Whether two pods of one namespace may run each other's caches."""
    is_known = bool(one.workload and one.image)
    return is_known and one.uid != other.uid and (one.workload, one.image) == (other.workload, other.image)


def _most_useful(ranked: Sequence[Donor]) -> list[Donor]:
    """Keeps the best donor, then one for each different `learned`, then the next best, in their order."""
    first_with = {each.offer.learned.digest: each.pod for each in reversed(ranked) if each.offer.learned}
    needed = {*(each.pod for each in ranked[:1]), *first_with.values()}
    kept = {each.pod for each in sorted(ranked, key=lambda each: each.pod not in needed)[:MAX_DONORS]}
    return [each for each in ranked if each.pod in kept]


def _donors(pod: Pod, offers: Sequence[tuple[Pod, Donor]]) -> list[Donor]:
    def merit(other: Pod) -> tuple[object, ...]:
        # Age comes before nearness: only a newer base holds what siblings that have since left had learned.
        return other.revision == pod.revision, other.placed or other.created, other.node == pod.node

    siblings = (offer for offer in offers if are_siblings(pod, offer[0]))
    return _most_useful([donor for _, donor in sorted(siblings, key=lambda it: merit(it[0]), reverse=True)])


def decide(
    pods: Sequence[Pod],
    reports: Mapping[str, Report],
    key_for: Callable[[Pod], str],
    *,
    share: bool,
    gates: Mapping[str, Gate] | None = None,
) -> dict[str, str]:
    """Returns the new annotation of each pod that needs one, by UID. `pods` are live, and in one namespace.

    `key_for` gives the key of a pod that has none yet, and `gates` are by pod UID. Without them,
    each pod keeps the gate that it has.
    """
    waiting = {pod.uid for pod in pods if not is_settled(pod, reports.get(pod.uid))}
    offers = list(_offers(pods, reports)) if waiting else []
    changes = {}
    for pod in (each for each in pods if each.takes_siblings):
        told, shares = _told(pod), share and pod.shares
        donors = _donors(pod, offers) if shares and pod.uid in waiting else []
        # `settled` alone is not worth a write, and nor is the gate of a pod that has passed it.
        gate = (told and told.gate) if pod.ready or gates is None else gates.get(pod.uid)
        if told is None or (told.share, told.donors, told.gate) != (shares, donors, gate):
            key = told.key if told else key_for(pod)
            new = Told(share=shares, key=key, donors=donors, gate=gate, settled=pod.uid not in waiting)
            changes[pod.uid] = new.model_dump_json(exclude_none=True)
    return changes
