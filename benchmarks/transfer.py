"""`make bench-transfer`: what sending and taking a cache of 1 GiB costs two agents, and the donor's users."""

import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

from benchmarks.common import publish
from tests.rigs.engine import fetch, free_port
from tests.rigs.loopback_pod import LoopbackPod

FILES, FILE_BYTES = 8192, 128 << 10
USERS, TOKENS = 8, 4
LIMIT_MIB = 100


def fill(cache: Path) -> None:
    """Eight files to a folder, as Triton has for a kernel."""
    for number in range(FILES):
        file = cache / f"kernel-{number // 8}" / f"part-{number % 8}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(FILE_BYTES))


def peak_mib(pod: LoopbackPod) -> float:
    """The kernel's own high-water mark of the agent's resident memory, which misses no moment."""
    (peak,) = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pod.agent.pid}/status").read_text())
    return int(peak) / 1024


def stream(pod: LoopbackPod, done: threading.Event) -> list[bool]:
    """Streams without a pause, and returns whether each answer came whole."""
    body, whole = {"prompt": "Hi", "stream": True, "max_tokens": TOKENS}, []
    while not done.is_set():
        try:
            status, text = fetch(f"{pod.engine_url}/v1/completions", body)
        except HTTPException:
            status, text = 0, ""
        whole.append(status == 200 and text.count("data: {}") == TOKENS and text.endswith("[DONE]\n\n"))
    return whole


def probe(pod: LoopbackPod, done: threading.Event) -> list[float]:
    """Returns how long each readiness probe took. One that failed took for ever."""
    seconds = []
    while not done.wait(0.1):
        began = time.monotonic()
        status, _ = fetch(f"http://{pod.address}:{pod.port}/readyz")
        seconds.append(time.monotonic() - began if status == 200 else float("inf"))
    return seconds


def main() -> None:
    port, done = free_port(), threading.Event()
    with (
        tempfile.TemporaryDirectory() as folder,
        LoopbackPod(Path(folder), 2, port) as idle,
        LoopbackPod(Path(folder), 3, port) as donor,
        LoopbackPod(Path(folder), 4, port) as taker,
        ThreadPoolExecutor(USERS + 1) as threads,
    ):
        idle.start()
        fill(donor.triton)
        donor.annotate()
        donor.start_agent()
        donor.start_engine()
        donor.until(lambda: donor.status()["ready"])
        warm_at = time.monotonic()
        users = [threads.submit(stream, donor, done) for _ in range(USERS)]
        probes = threads.submit(probe, donor, done)
        try:
            offer = donor.until(lambda: donor.caches()["offer"])
            packing = time.monotonic() - warm_at
            caches = taker.start(donor)
        finally:
            done.set()
        answers = [whole for user in users for whole in user.result()]
        peaks = [peak_mib(pod) for pod in (idle, donor, taker)]
        taken = sum(file.stat().st_size == FILE_BYTES for file in taker.triton.glob("*/*"))
    memory = [{"Agent's peak RSS": f"{peak:.1f} MiB"} for peak in peaks]
    columns = {
        "Idle": memory[0],
        "Donor": memory[1]
        | {
            "Archive": f"{offer['base']['sizeBytes'] >> 20} MiB",
            "Packing": f"{packing:.1f} s",
            "Streams lost": f"{answers.count(False)} of {len(answers)}",
            "Slowest readiness probe": f"{max(probes.result()) * 1000:.0f} ms",
        },
        "New pod": memory[2]
        | {
            "Archive": f"{caches['sizeBytes'] >> 20} MiB",
            "Fetching": f"{caches['fetchSeconds']:.1f} s",
            "vLLM held up, with unpacking": f"{caches['waitedSeconds']:.1f} s",
        },
    }
    publish("transfer", f"{FILES} files, loopback, simulated engine", columns)
    if taken != FILES:
        sys.exit(f"Only {taken} of {FILES} files arrived. {caches['message']}")
    if max(peaks) >= LIMIT_MIB or not all(answers):
        sys.exit(f"An agent reached {LIMIT_MIB} MiB, or a stream was lost.")


if __name__ == "__main__":
    main()
