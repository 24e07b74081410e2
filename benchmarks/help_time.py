"""How long `--help` takes, beside an interpreter that does nothing."""

import statistics
import subprocess
import sys
import time

from benchmarks.common import publish
from tests.rigs.engine import GLOWPLUG

ROUNDS = 30
COMMANDS = {
    "`python -c pass`": [sys.executable, "-c", "pass"],
    "`glowplug --help`": [GLOWPLUG, "--help"],
    "`glowplug status --help`": [GLOWPLUG, "status", "--help"],
}


def milliseconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - started) * 1000


def main() -> None:
    # Interleaved, so that the machine's load affects every command equally.
    rounds = [[milliseconds(command) for command in COMMANDS.values()] for _ in range(ROUNDS)]
    columns = {
        name: {"Median": f"{statistics.median(times):.0f}", "Range": f"{min(times):.0f} to {max(times):.0f}"}
        for name, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True)
    }
    publish("help", f"Milliseconds, {ROUNDS} runs", columns)


if __name__ == "__main__":
    main()
