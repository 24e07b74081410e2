"""Says where a start's compile caches came from, or why there were none."""

from dataclasses import dataclass, field

from glowplug_agent.api.status import Caches
from glowplug_agent.caches.fetcher import LATE
from glowplug_agent.engine.plugin_reports import WorkerReport
from glowplug_plugin.cache_files import Failure, Fetched, Start, mib

# How many donors a message names.
MAX_NAMED = 3

_WHY = {
    "Standalone": "This agent has no siblings to take caches from.",
    "Off": "Sharing caches is off for this pod.",
    "NoOperator": "The operator named no siblings in time. Check that it runs, and watches this namespace.",
    "NoDonor": "No warm sibling with the same image offered its caches.",
    "Dropped": "vLLM stopped before it was warm, so the caches that it had been given were removed. "
    "See the log of its previous container.",
    "NoPlugin": "No caches were unpacked, since glowplug's plugin did not run in vLLM, or could not write to "
    "the agent's folder.",
}
_REMEDY = {
    "DonorFailed": "Check that these pods may reach each other's agents.",
    "TooSlow": "Check the network between the nodes, and their disks.",
    "Refused": "Replace that pod if this happens again.",
    "NoSpace": "Give the pod more room on a disk that it can write.",
}
MISFIT = (
    "The torch.compile cache did not fit, so the model was compiled again: the flags, the VLLM_* variables "
    "or the GPU differ from those that filled it."
)


@dataclass(frozen=True)
class Facts:
    fetched: Fetched
    start: Start
    workers: list[WorkerReport] = field(default_factory=list)
    # `Standalone` or `Off`, if the agent shares nothing whatever the operator says.
    alone: str = ""
    # Why the agent cannot use the shared folder.
    folder_problem: str = ""
    # This start's time without the weights, once it is warm.
    seconds_to_warm: float | None = None
    disk_bytes: int = 0


def caches_of(facts: Facts) -> Caches:
    fetched, start, workers = facts.fetched, facts.start, facts.workers
    # On a full disk the plugin may fail to say that it is done.
    if not fetched.closed or (start.state not in ("", "done") and not workers):
        return Caches(message="It is not yet known where the compile caches come from.")
    caches = Caches(source="None", waited_seconds=start.seconds)
    gifts = [gift for gift in fetched.archives if gift["digest"] in start.accepted]
    firsts = [w.records.first_start_seconds for w in workers if w.records.first_start_seconds is not None]
    has_records = bool(workers) and len(firsts) == len(workers)
    story = []
    if gifts and start.files and start.taken_by == start.id:
        caches.source, caches.fetch_seconds = "Sibling", fetched.seconds
        caches.donors = list(dict.fromkeys(gift["pod"] for gift in gifts))
        caches.size_bytes = sum(gift["size_bytes"] for gift in gifts)
        others = f" and {len(caches.donors) - 1} more" if caches.donors[1:] else ""
        story.append(f"Took {mib(caches.size_bytes)} of compile caches from {caches.donors[0]}{others}.")
        if missed := _learned_failures(fetched, start):
            story.append(f"What some siblings compiled late is missing. {_listed(missed)}")
    elif has_records or start.used:
        caches.source, caches.size_bytes = "Disk", facts.disk_bytes
        story.append("The compile caches were on this pod's disk already.")
    if start.dropped or not gifts:
        caches.reason, why = _why_not(facts)
        story.append(why)
    elif not story:
        story.append("The compile caches were lost when vLLM restarted.")
    if start.unwritable and start.used:
        story.append(
            f"The caches for {', '.join(start.unwritable)} are left out, since vLLM cannot write there."
        )
    if caches.source != "None" and any(worker.model_compile == "Built" for worker in workers):
        story.append(MISFIT)
    story += sorted({worker.records.problem for worker in workers} - {""})
    if has_records and facts.seconds_to_warm is not None:
        caches.saved_seconds = round(max(0, max(firsts) - facts.seconds_to_warm), 1)
    caches.message = " ".join(story)
    return caches


def _why_not(facts: Facts) -> tuple[str, str]:
    """The reason that no sibling's caches are in use, and its sentences."""
    fetched, start = facts.fetched, facts.start
    failures = fetched.base_failures
    if fetched.archives:
        base = fetched.archives[0]
        failures = {base["pod"]: start.failures.get(base["digest"], LATE)}
    if facts.alone or fetched.share is False:
        reason = facts.alone or "Off"
    elif facts.folder_problem:
        return "NoSpace", f"{facts.folder_problem} {_REMEDY['NoSpace']}"
    elif start.dropped:
        reason = "Dropped"
    elif not start.id and all(failure["reason"] != "NoSpace" for failure in failures.values()):
        reason = "NoPlugin"
    elif failures:
        reason = next(iter(failures.values()))["reason"]
        return reason, f"No sibling's caches could be used. {_listed(failures)} {_REMEDY[reason]}"
    else:
        reason = "NoDonor" if fetched.share else "NoOperator"
    return reason, _WHY[reason]


def _learned_failures(fetched: Fetched, start: Start) -> dict[str, Failure]:
    unused = (gift for gift in fetched.archives if gift["digest"] not in start.accepted)
    return fetched.learned_failures | {
        gift["pod"]: start.failures.get(gift["digest"], LATE) for gift in unused
    }


def _listed(failures: dict[str, Failure]) -> str:
    named = [f"From {pod}: {failure['detail']}." for pod, failure in list(failures.items())[:MAX_NAMED]]
    rest = len(failures) - len(named)
    return " ".join([*named, f"{rest} more failed too."] if rest else named)
