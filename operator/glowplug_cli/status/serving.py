"""Describes how a pod serves: its queue, its KV cache and its speed probe. An older agent gives none."""

from glowplug_agent.api.speed import SpeedReport, Timing, describe
from glowplug_agent.api.status import Load
from glowplug_agent.api.status import Status as Report
from glowplug_cli.status.figures import counted
from glowplug_cli.status.start import Line


def queue(load: Load | None) -> str:
    counts = {"running": load.running, "waiting": load.waiting} if load else {}
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count is not None)


def kv_cache(load: Load | None) -> str:
    if load is None:
        return ""
    size = "" if load.kv_cache_tokens is None else counted(load.kv_cache_tokens, "token")
    use = "" if load.kv_cache_usage is None else f"{load.kv_cache_usage:.0%} in use"
    return ", ".join(filter(None, [size, use]))


def _timing(timing: Timing) -> str:
    took = f"{timing.seconds:.2f} s" if timing.seconds >= 1 else f"{timing.seconds * 1000:.0f} ms"
    return f"{timing.name} {took} ({counted(timing.size, 'sequence' if timing.name == 'batch' else 'token')})"


def _comparison(speed: SpeedReport) -> str:
    if speed.comparison or not speed.slowdowns:
        return speed.comparison
    return f"Against the serving version: {describe(speed.slowdowns)}."


def lines(report: Report) -> list[Line]:
    found = [Line("Queue", queue(report.load)), Line("KV cache", kv_cache(report.load))]
    if speed := report.speed:
        found.append(Line("Speed", ", ".join(map(_timing, speed.timings))))
        found.append(Line("Compared", _comparison(speed), is_warning=speed.too_slow))
    return [line for line in found if line.text]
