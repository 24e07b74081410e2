"""Keeps the record of the templates whose pods were all warm, and says what a new one is compared with."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime

from glowplug_agent.api.speed import MAX_DEVICES, Gate, Speed, Timing
from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_agent.api.text import sanitise
from glowplug_operator.api.status import Release
from glowplug_operator.policy.facts import Pod
from glowplug_operator.policy.rollout import Progress

# The one to roll back to, and the one before it for when the latest is warm and bad all the same.
KEPT = 2
# A pod runs its user's code, so what it reports is cut to size before it reaches the status.
_MAX_TIMINGS, _MAX_NAME_BYTES = 8, 128


def _is_warm(pod: Pod, report: Report | None) -> bool:
    """An agent that the operator cannot reach has passed its pod's readiness probe all the same."""
    return pod.ready and (report is None or report.phase in (Phase.WARM, Phase.OBSERVING))


def _proved(progress: Progress, warm: Sequence[Pod], now: datetime) -> bool:
    """Whether the Deployment's template has all its pods warm, or all that the cluster has room for."""
    if progress.is_rolling_out or not warm:
        return False
    is_full = progress.starved_since is not None and not progress.is_freeing_room(now)
    placed = sum(pod.placed is not None for pod in progress.pods)
    return len(warm) >= (placed if is_full else progress.rollout.desired)


def _inherited(progress: Progress, warm: Sequence[Pod]) -> str | None:
    """Returns the template that serves in a rollout which began before there was a record."""
    older = {pod.release for pod in warm} - {progress.rollout.release, ""}
    return older.pop() if len(older) == 1 else None


def _name(text: str) -> str:
    return sanitise(text, max_bytes=_MAX_NAME_BYTES)


def _figures(pods: Iterable[Pod], reports: Mapping[str, Report]) -> list[Speed]:
    """Returns the median of the pods' timings, for each GPU model."""
    found: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    for pod in pods:
        if (report := reports.get(pod.uid)) and (speed := report.speed) and speed.device:
            for each in speed.timings[:_MAX_TIMINGS]:
                if 0 < each.seconds < math.inf and 0 < each.size < 1 << 31:
                    found[_name(speed.device)][_name(each.name), each.size].append(each.seconds)
    return [
        Speed(
            device=device,
            timings=[
                Timing(name=name, size=size, seconds=round(statistics.median_high(times), 6))
                for (name, size), times in parts.items()
            ][:_MAX_TIMINGS],
        )
        for device, parts in found.items()
    ]


def track(
    before: Sequence[Release],
    progress: Progress,
    reports: Mapping[str, Report],
    unheard: Collection[str],
    now: datetime,
) -> list[Release]:
    """Returns the new `status.releases`."""
    warm = [pod for pod in progress.pods if pod.uid not in unheard and _is_warm(pod, reports.get(pod.uid))]
    releases = list(before)
    if _proved(progress, warm, now):
        current = progress.rollout.release
        if not before or before[-1].template_hash != current:
            releases = [each for each in before if each.template_hash != current]
            releases.append(Release(template_hash=current, spec_hash=progress.rollout.spec_hash))
    elif not before and (serving := _inherited(progress, warm)):
        releases = [Release(template_hash=serving)]
    if releases:
        # A GPU model's first figures stay, so that pods that come and go cause no writes.
        latest = releases[-1]
        known = {speed.device for speed in latest.speeds}
        measured = _figures((pod for pod in warm if pod.release == latest.template_hash), reports)
        speeds = [*latest.speeds, *(speed for speed in measured if speed.device not in known)]
        releases[-1] = latest.model_copy(update={"speeds": speeds[:MAX_DEVICES]})
    return releases[-KEPT:]


def gates(
    releases: Sequence[Release], progress: Progress, reports: Mapping[str, Report], limit: int | None
) -> dict[str, Gate]:
    """Returns, by pod UID, what each starting pod of another template than the latest is compared with."""
    if not releases:
        return {}
    *earlier, serving = releases
    pods, rollout = progress.pods, progress.rollout
    # A return to the version before is never refused: the one that serves may be faster because it is wrong.
    proved = {each.template_hash for each in earlier}
    if any(each.spec_hash and each.spec_hash == rollout.spec_hash for each in earlier):
        proved.add(rollout.release)
    found: dict[str, Gate] = {}
    for release in {pod.release for pod in pods} - {serving.template_hash}:
        own = [pod for pod in pods if pod.release == release]
        passed = sorted(speed.device for speed in _figures((pod for pod in own if pod.ready), reports))
        gate = Gate(
            speeds=serving.speeds,
            max_slowdown_percent=None if release in proved else limit,
            passed=passed[:MAX_DEVICES],
        )
        found |= {pod.uid: gate for pod in own if not pod.ready}
    return found
