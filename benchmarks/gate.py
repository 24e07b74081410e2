"""Whether identical versions pass the speed gate on real CPU vLLM, and a slower one is refused."""

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import OUT, publish
from glowplug_agent.api.config import Step
from glowplug_agent.api.names import SIBLINGS_FILE_ENV
from tests.rigs.engine import FLOAT32, SMALL, Engine, steps_of
from tests.rigs.paths import MODELS

LIMIT_PERCENT = 30
# A CPU limit works in periods of this length.
PERIOD_SECONDS = 0.1
# For a short start: the worker runs in the engine core's process, and the warm-up has only its plain steps.
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
WARMUP = {"skip": sorted({*Step} - {Step.COMPLETIONS, Step.LONG_PROMPT, Step.FULL_BATCH, Step.SPEED})}


@contextlib.contextmanager
def throttled(engine: Engine, cores: float) -> Iterator[None]:
    """Stops vLLM's processes for a part of each period, as a CPU limit below one core would."""
    root = psutil.Process(engine.process.pid)
    family, done = [root, *root.children(recursive=True)], threading.Event()

    def throttle() -> None:
        while not done.is_set():
            for act, share in ((psutil.Process.suspend, 1 - cores), (psutil.Process.resume, cores)):
                for process in family:
                    with contextlib.suppress(psutil.Error):
                        act(process)
                time.sleep(PERIOD_SECONDS * share)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def start(folder: Path, model: str, gate: dict[str, Any] | None, cores: float = 1) -> dict[str, Any]:
    """Starts an agent and a fresh engine as a pod would, and returns what became of its first warm-up."""
    folder.mkdir()
    siblings = folder / "siblings.json"
    siblings.write_text(json.dumps({"share": False, "gate": gate}))
    args = [str(MODELS / model), "--served-model-name", model, *SMALL, *FLOAT32, "--max-model-len", "256"]
    env = ONE_PROCESS | {SIBLINGS_FILE_ENV: str(siblings)}
    with Engine(folder, "cpu", args, agent="sidecar", env=env, warmup=WARMUP) as engine:
        engine.wait_phase("Warming")
        with throttled(engine, cores) if cores < 1 else contextlib.nullcontext():
            status = engine.wait_phase("Warm", "Failed")
    step, speed = steps_of(status)["speed"], status["speed"]
    if not (speed and len(speed["timings"]) == 3):
        sys.exit(f"The probe did not time every part: {status['message']} {step['detail']}")
    again = re.search(r"again in (\d+) round", step["detail"])
    result: dict[str, Any] = speed | {
        "ready": status["ready"],
        "rounds": int(again[1]) if again else 0,
        "seconds": step["seconds"],
        "load": os.getloadavg()[0],
    }
    verdict = "Ready" if status["ready"] else "refused"
    print(f"{folder.name}: {verdict} in {step['seconds']:.1f} s, load {result['load']:.1f}. {step['detail']}")
    return result


def column(runs: list[dict[str, Any]]) -> dict[str, str]:
    def span(values: list[float], form: str) -> str:
        return " to ".join(dict.fromkeys(f"{value:{form}}" for value in (min(values), max(values))))

    rows = {"Ready": f"{sum(run['ready'] for run in runs)} of {len(runs)}"}
    rows["Measured again"] = str(sum(run["rounds"] > 0 for run in runs))
    for place, timing in enumerate(runs[0]["timings"]):
        name = timing["name"]
        rows[f"`{name}` (ms)"] = span([1000 * run["timings"][place]["seconds"] for run in runs], ".0f")
        percents = [run["slowdowns"][name] for run in runs if run["slowdowns"]]
        rows[f"`{name}` slower by (%)"] = span(percents, "+.0f") if percents else ""
    return rows | {
        "The step's time (s)": span([run["seconds"] for run in runs], ".1f"),
        "Load average": span([run["load"] for run in runs], ".1f"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="of the identical version")
    parser.add_argument("--model", choices=["smol", "tiny"], default="smol", help="one of the CPU rig's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        serving = start(Path(scratch, "serving"), options.model, None)
        figures = {"device": serving["device"], "timings": serving["timings"]}
        gate = {"speeds": [figures], "maxSlowdownPercent": LIMIT_PERCENT}
        same = [start(Path(scratch, f"same-{run + 1}"), options.model, gate) for run in range(options.runs)]
        half = start(Path(scratch, "half"), options.model, gate, cores=1 / 2)
        slower = start(Path(scratch, "quarter"), options.model, gate, cores=1 / 4)
    runs = {"Serving": [serving], "Identical": same, "Half a core": [half], "A quarter of a core": [slower]}
    title = f"{serving['device']}, {options.model}, a limit of {LIMIT_PERCENT}%"
    publish("gate", title, {name: column(each) for name, each in runs.items()})
    (OUT / "gate.json").write_text(json.dumps(runs))
    if not all(run["ready"] and len(run["slowdowns"]) == 3 for run in same):
        sys.exit("An identical version was refused, or was not compared.")
    # Half a core proves nothing if other work slowed the serving version as much when it was timed.
    if slower["ready"] or not slower["tooSlow"]:
        sys.exit("The version with a quarter of a core was not refused as too slow.")


if __name__ == "__main__":
    main()
