"""Twenty minutes of healthy traffic on the official vLLM and the pretend GPU. No verdict may appear."""

import argparse
import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import publish
from glowplug_agent.api.status import Status
from tests.rigs import traffic
from tests.rigs.allocator.replay import Judge
from tests.rigs.engine import LLAMA, Engine

SCRAPE_INTERVALS = (1, 15, 60)
MIB = 1 << 20


def send(url: str, end: float) -> int:
    """Sends intervals of each kind of traffic, with idle ones between. Returns how many there were."""
    for number in itertools.count():
        if time.monotonic() >= end:
            break
        if number % 6 == 2:
            traffic.ramp(url, "heavy")
        elif number % 2:
            traffic.fuzz(url, seed=number, waves=6)
        else:
            traffic.one_shape(url, seconds=20, users=1 + number % 16)
        time.sleep(max(0, min(120 if number % 8 == 7 else 30, end - time.monotonic())))
    return number


def figures(reports: list[Status]) -> dict[str, str]:
    workers = [report.workers[0] for report in reports]
    counters = [each.sample.allocator for each in workers if each.sample and each.sample.allocator]
    trends = [each.trend for each in workers if each.trend]
    live, host = [each.live for each in trends if each.live], [each.host for each in trends if each.host]
    # The pretend driver lists no processes, but the worker is alone on it.
    outside = [each.device_used_bytes - each.reserved_bytes for each in counters]
    first, last = counters[0], counters[-1]
    rises = {
        "reserved memory": (each.reserved_bytes - first.reserved_bytes for each in counters),
        "the live floor": (each.risen_bytes for each in live),
        "memory outside torch": (each - outside[0] for each in outside),
        "the host floor": (each.risen_bytes for each in host),
        "the steady part of it": (each.steady_bytes for each in host),
    }
    return {
        "Device allocations": str(last.device_allocs - first.device_allocs),
        "Device frees": str(last.device_frees - first.device_frees),
        "Retries": str(last.retries - first.retries),
    } | {f"Most that {name} rose": f"{max(rise, default=0) / MIB:.0f} MiB" for name, rise in rises.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    judges = {interval: Judge() for interval in SCRAPE_INTERVALS}
    reports: list[Status] = []
    suspected = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor() as pool,
        Engine(Path(folder), "gpu", LLAMA) as engine,
    ):
        engine.wait_ready()
        start = time.monotonic()
        sending = pool.submit(send, engine.url, start + seconds)
        while not sending.done():
            report = Status.model_validate(engine.status())
            for interval, judge in judges.items():
                if len(reports) % interval == 0:
                    judge.scrape(report, time.monotonic() - start)
            reports.append(report)
            suspected += judges[1].suspects
            time.sleep(max(0, start + len(reports) - time.monotonic()))
        sent = sending.result()

    verdicts = [change for judge in judges.values() for change in judge.changes]
    rows = {
        "Seconds": str(len(reports)),
        "Intervals of traffic": str(sent),
        "Verdicts": str(len(verdicts)),
    }
    rows["Seconds in which any rule held"] = str(suspected)
    publish("soak", "Soak", {"Pretend GPU": rows | figures(reports)})
    sys.exit(f"Healthy traffic got verdicts: {verdicts}" if verdicts else None)


if __name__ == "__main__":
    main()
