"""What glowplug adds to a step and to a request, and what its agent takes."""

import itertools
import logging
import statistics
import tempfile
import threading
import time
import timeit
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from benchmarks.common import OUT, Gpu, publish
from glowplug_plugin import vllm_hooks
from glowplug_plugin.worker_reporter import Worker
from tests.rigs import traffic
from tests.rigs.engine import Engine, fetch

WINDOWS, WINDOW_SECONDS = 5, 8
SCRAPE_SECONDS = 1


def step_microseconds(*, hooked: bool) -> float:
    """Times one step of a worker that does nothing, with or without the plugin's real hooks."""
    worker: Any = SimpleNamespace(
        **dict.fromkeys(vllm_hooks.STARTING, lambda: None),
        execute_model=lambda _: None,
        sample_tokens=lambda _: None,
        model_runner=SimpleNamespace(device=SimpleNamespace(type="cpu")),
    )
    if hooked:
        # This worker has no config and no agent, which the plugin would log.
        logging.getLogger("vllm.glowplug").disabled = True
        instrumented = Worker(worker)
        vllm_hooks.on_step(worker, instrumented._before_step, instrumented._step_failed)
    batch = SimpleNamespace(num_scheduled_tokens=dict.fromkeys(range(1024), 1))

    def step() -> None:
        worker.execute_model(batch)
        worker.sample_tokens(None)

    return min(timeit.repeat(step, number=100_000, repeat=5)) * 10


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def plugin_seconds(processes: list[psutil.Process]) -> float:
    """CPU time of the plugin's threads, which the kernel counts in nanoseconds."""
    tasks = (task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir())
    ours = (task for task in tasks if (task / "comm").read_text().startswith("glowplug"))
    return sum(int((task / "schedstat").read_text().split()[0]) for task in ours) / 1e9


def counter(engine: Engine, name: str) -> float:
    lines = fetch(f"{engine.url}/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def under_load(engine: Engine, glowplug: bool, hook_seconds: float) -> dict[str, str]:
    root = psutil.Process(engine.process.pid)
    vllm = root.children(recursive=True) + ([] if glowplug else [root])
    done = threading.Event()

    def scrape() -> None:
        while glowplug and not done.wait(SCRAPE_SECONDS):
            for route in ("/readyz", "/status", "/metrics"):
                engine.agent_get(route)

    def read() -> list[float]:
        names = ("vllm:request_success_total", "vllm:iteration_tokens_total_count")
        counts = [counter(engine, name) for name in names]
        return [time.monotonic(), cpu_seconds(vllm), cpu_seconds([root]), plugin_seconds(vllm), *counts]

    # So that the stock engine's own first-use costs are not in its figure.
    traffic.one_shape(engine.url, 3, users=8)
    threading.Thread(target=scrape, daemon=True).start()
    readings = [read()]
    for _window in range(WINDOWS):
        traffic.one_shape(engine.url, WINDOW_SECONDS, users=8)
        readings.append(read())
    done.set()
    each = sorted((b[1] - a[1]) / (b[4] - a[4]) * 1000 for a, b in itertools.pairwise(readings))
    wall, engine_cpu, agent_cpu, threads, _, steps = (
        b - a for a, b in zip(readings[0], readings[-1], strict=True)
    )
    spread = f"{statistics.median(each):.1f} ({each[0]:.1f} to {each[-1]:.1f})"
    column = {"vLLM's CPU time for a request (ms)": spread}
    if glowplug:
        peak = next(
            line for line in Path(f"/proc/{root.pid}/status").read_text().splitlines() if "VmHWM" in line
        )
        column["of which the plugin's threads and hooks"] = (
            f"{(threads + steps * hook_seconds) / engine_cpu:.2%}"
        )
        column["Agent's share of a core"] = f"{agent_cpu / wall:.2%}"
        column["Agent's peak memory (MiB)"] = f"{int(peak.split()[1]) / 1024:.0f}"
    return column


def measure(gpu: Gpu, folder: Path, glowplug: bool) -> dict[str, str]:
    step = statistics.median(step_microseconds(hooked=glowplug) for _ in range(3))
    with gpu.engine(folder, glowplug=glowplug, triton=OUT / "triton") as engine:
        engine.wait_ready()
        column = {"An empty step (µs)": f"{step:.2f}"}
        return column | under_load(engine, glowplug, step / 1e6)


def main() -> None:
    gpu = Gpu(__doc__, pretend_layers=32)
    with tempfile.TemporaryDirectory() as scratch:
        with gpu.engine(Path(scratch, "fill"), glowplug=True, triton=OUT / "triton") as engine:
            engine.wait_ready()
        columns = {
            name: measure(gpu, Path(scratch, name), name == "glowplug") for name in ("glowplug", "stock")
        }
    publish("cost", gpu.label, columns)


if __name__ == "__main__":
    main()
