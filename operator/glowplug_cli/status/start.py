"""Describes a pod's start: its stages, its compile caches and its kernels. An older agent gives fewer."""

from dataclasses import dataclass

from glowplug_agent.api.status import Caches, Offer, Worker
from glowplug_agent.api.status import Status as Report
from glowplug_cli.status.figures import counted, seconds, size, worker_name
from glowplug_cli.status.model import own_ranks

LEAST_SECONDS = 0.05
# The reasons for which a pod went without caches that a sibling may have had. The others are normal.
FAULTS = ("DonorFailed", "TooSlow", "Refused", "NoSpace", "Dropped", "NoPlugin")


@dataclass(frozen=True)
class Line:
    label: str
    text: str
    is_warning: bool = False


def _sentences(*parts: str | None) -> str:
    return " ".join(filter(None, parts))


def _size(count: int) -> str:
    """A few late kernels take less than the MiB in which memory is shown."""
    return size(count) if count >= 1 << 20 else f"{count >> 10} KiB"


def _stages(report: Report) -> str:
    ended = [f"{each.name} {seconds(each.seconds)}" for each in report.startup if each.name != report.stage]
    return ", ".join([*ended, f"now in {report.stage}"] if report.stage else ended)


def _caches(caches: Caches) -> str:
    """The figures, and then the agent's own account, which names the donors or the remedy."""
    figures = [
        caches.source + (f" ({caches.reason})" if caches.reason else ""),
        caches.size_bytes and _size(caches.size_bytes),
        caches.fetch_seconds >= LEAST_SECONDS and f"fetched in {seconds(caches.fetch_seconds)}",
        caches.waited_seconds >= LEAST_SECONDS and f"vLLM waited {seconds(caches.waited_seconds)}",
        caches.saved_seconds is not None and f"{seconds(caches.saved_seconds)} saved",
    ]
    return _sentences(f"{', '.join(each for each in figures if isinstance(each, str))}.", caches.message)


def _offer(offer: Offer) -> str:
    learned = f", and {_size(offer.learned.size_bytes)} learned since it was warm" if offer.learned else ""
    return f"{_size(offer.base.size_bytes)}{learned}."


def _kernels(worker: Worker) -> str:
    graphs = worker.model_compile and f"torch.compile's graphs were {worker.model_compile.lower()}."
    if not (kernels := worker.kernels):
        return graphs
    ahead = f" ({kernels.built_ahead:,} of them built ahead)" if kernels.built_ahead else ""
    return _sentences(
        f"{kernels.built:,} built, {kernels.loaded:,} loaded{ahead}.",
        f"{counted(kernels.recorded, 'record')} used." if kernels.recorded else None,
        f"{counted(kernels.dropped, 'record')} did not fit." if kernels.dropped else None,
        graphs,
    )


def _kernels_of_ranks(report: Report) -> str:
    """Names the ranks only if they differ."""
    each = {worker_name(worker, report): _kernels(worker) for worker in own_ranks(report)}
    if len(set(each.values())) == 1:
        return next(iter(each.values()))
    return _sentences(*(f"{name}: {text}" for name, text in each.items() if text))


def lines(report: Report) -> list[Line]:
    found = [Line("Start", _stages(report))]
    if caches := report.caches:
        found.append(Line("Caches", _caches(caches), is_warning=caches.reason in FAULTS))
        offer = _sentences(_offer(caches.offer) if caches.offer else None, caches.offer_problem)
        found.append(Line("Offers", offer, is_warning=bool(caches.offer_problem)))
    found.append(Line("Kernels", _kernels_of_ranks(report)))
    return [line for line in found if line.text]
