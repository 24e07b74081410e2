"""Kernels and allocations after Ready for each model family, stock beside glowplug, on the pretend GPU."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from shutil import rmtree

from benchmarks.common import OUT
from tests.rigs.counts import kernels_of
from tests.rigs.families import FAMILIES, Family

SIDES = ("stock", "glowplug")
HEADER = (
    "| After Ready, pretend GPU | Kernels, stock | Kernels, glowplug "
    "| Allocations, stock | Allocations, glowplug | Warm-up (s) |",
    "|---" + "|--:" * 5 + "|",
)


@dataclass
class Result:
    kernels: Counter[str] = field(default_factory=Counter)
    allocations: int = 0
    warmup_seconds: float = 0
    error: str = ""


def cause(error: BaseException) -> str:
    """An engine's failure comes with the end of its log, where the first exception is the cause."""
    if isinstance(error, BaseExceptionGroup):
        return cause(error.exceptions[0])
    logged = re.search(r"\w+Error: .*", str(error))
    return (logged[0] if logged else str(error).partition("\n")[0] or repr(error))[:300]


def measure(family: Family, side: str, seed: int) -> Result:
    folder = OUT / "models" / f"{family.name}-{side}"
    rmtree(folder, ignore_errors=True)
    try:
        with family.engine(folder, agent="run" if side == "glowplug" else None) as engine:
            engine.wait_ready()
            seconds = engine.status()["warmup"]["seconds"] if side == "glowplug" else 0
            change = family.serve_users(engine, seed)
    except Exception as error:  # One broken row must not cost the others their run.
        return Result(error=f"{cause(error)} (see {folder / 'log'})")
    return Result(kernels_of(change), change["allocs"], seconds)


def row(family: Family, results: Mapping[str, Result]) -> str:
    kernels, allocations = dict.fromkeys(SIDES, ""), dict.fromkeys(SIDES, "")
    for side, result in results.items():
        kernels[side] = "failed" if result.error else str(result.kernels.total())
        allocations[side] = "failed" if result.error else str(result.allocations)
    warm = results.get("glowplug")
    seconds = f"{warm.warmup_seconds:.1f}" if warm and not warm.error else ""
    return f"| {' | '.join([family.title, *kernels.values(), *allocations.values(), seconds])} |"


def faults(family: Family, results: Mapping[str, Result]) -> list[str]:
    found = [f"The {side} run failed: {result.error}" for side, result in results.items() if result.error]
    warm = results.get("glowplug", Result())
    if warm.kernels:
        names = ", ".join(f"`{name}` ({count})" for name, count in warm.kernels.most_common())
        found.append(f"glowplug missed {names}.")
    if warm.allocations:
        found.append(f"glowplug left {warm.allocations} allocations for after Ready.")
    return [f"- {family.title}: {fault}" for fault in found]


def run(families: Sequence[Family], sides: Sequence[str], seed: int) -> bool:
    """Prints each row as it ends, and returns whether glowplug had 0 and 0 in all."""
    lines: list[str] = []
    failures: list[str] = []

    def show(*new: str) -> None:
        lines.extend(new)
        print(*new, sep="\n", flush=True)
        (OUT / "models.md").write_text("\n".join(lines) + "\n")

    OUT.mkdir(parents=True, exist_ok=True)
    show(*HEADER)
    for family in families:
        results = {side: measure(family, side, seed) for side in sides}
        show(row(family, results))
        failures += faults(family, results)
    show("", *failures)
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seed", type=int, default=0, help="of the traffic")
    options = parser.parse_args()
    sys.exit(not run([FAMILIES[name] for name in options.rows], options.sides, options.seed))


if __name__ == "__main__":
    main()
