"""Judges a pod's speed against the version that it replaces. It does no I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from glowplug_agent.api.speed import Gate, Speed, SpeedReport, Timing, describe, seconds_for, slowdowns

# A part that lost less than this is never too slow. Scheduling alone moves a request's time by that much.
NOISE_SECONDS = 0.005
FIELD = "`spec.rollout.maxSlowdownPercent`"


@dataclass(frozen=True)
class Judgement:
    report: SpeedReport
    # Under a limit: the parts that are over it, and those that have to be compared and have no figure.
    slow: tuple[str, ...] = ()
    untimed: tuple[str, ...] = ()
    # Why the slow parts keep the pod unready, with the remedy.
    refusal: str = ""


def _serving(gate: Gate | None, device: str) -> Speed | None:
    return next((each for each in gate.speeds if each.device == device), None) if gate and device else None


def binds(gate: Gate | None, device: str) -> bool:
    """Whether a pod on this device must meet a limit before it becomes Ready."""
    if gate is None or gate.max_slowdown_percent is None or device in gate.passed:
        return False
    return bool((serving := _serving(gate, device)) and serving.timings)


def judge(own: Speed, planned: Collection[tuple[str, int]], gate: Gate | None) -> Judgement:
    """`planned` has the name and the size of each part that the probe tried to time."""
    report, serving = SpeedReport(device=own.device, timings=own.timings), _serving(gate, own.device)
    if gate is None:
        return Judgement(report)
    if serving is None:
        report.comparison = f"Not compared: {_why_not(own.device, gate)}."
        return Judgement(report)
    report.slowdowns = percents = slowdowns(own, serving)
    theirs = {part: seconds for part in planned if (seconds := seconds_for(serving, *part))}
    ours = {each.name: each for each in own.timings}
    untimed = tuple(name for name, size in planned if name not in ours and (name, size) in theirs)
    unlike = [name for name, size in planned if (name, size) not in theirs]
    said = [f"Against the serving version: {describe(percents)}."] if percents else []
    if unlike:
        said.append(f"Not compared: {', '.join(unlike)}, which the serving version did not run at this size.")
    if untimed:
        said.append(f"Not compared: {', '.join(untimed)}, which could not be timed.")
    report.comparison = " ".join(said)
    if (limit := gate.max_slowdown_percent) is None or not binds(gate, own.device):
        return Judgement(report)
    times = {name: (ours[name].seconds, theirs[name, ours[name].size]) for name in percents}
    slow = {
        name: f"{name} took {_time(new)} against {_time(old)} ({percents[name]:.0f}% slower)"
        + _about_size(ours[name], serving)
        for name, (new, old) in times.items()
        if percents[name] > limit and new - old > NOISE_SECONDS
    }
    report.too_slow = bool(slow)
    refusal = (
        f"This version is more than {limit}% slower than the serving one, on a repeated measurement: "
        f"{', '.join(slow.values())}. Revert the change, or raise {FIELD}."
    )
    return Judgement(report, tuple(slow), untimed, refusal if slow else "")


def _about_size(own: Timing, serving: Speed) -> str:
    size = next(each.size for each in serving.timings if each.name == own.name)
    return "" if size == own.size else f" at the rate of {size} sequences in place of {own.size}"


def _why_not(device: str, gate: Gate) -> str:
    if not device:
        return "the plugin does not tell this pod's GPU model"
    if others := ", ".join(each.device for each in gate.speeds if each.device):
        return f"this pod has {device}, and the serving version has figures only for {others}"
    return "the serving version has no figures for any GPU model"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def summary(speed: Speed) -> str:
    """The figures as a sentence, such as "Fastest runs: prefill 31 ms, decode 112 ms."."""
    times = ", ".join(f"{each.name} {_time(each.seconds)}" for each in speed.timings)
    return f"Fastest runs: {times}." if times else ""
