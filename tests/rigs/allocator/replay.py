"""Plays a recorded run to the agent's `WorkerTrends`, and lets the operator's `assess` scrape that."""

import json
import lzma
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from glowplug_agent.api.status import Phase, Sample, Status, Worker
from glowplug_agent.memory.trends import WorkerTrends
from glowplug_operator.api.conditions import Claim
from glowplug_operator.api.types import DriftSpec
from glowplug_operator.policy import drift
from glowplug_operator.policy.facts import Pod
from tests.rigs.paths import REPO, RIGS

POD = Pod(name="a", uid="a", ready=True)
START = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass
class Judge:
    """The operator, with the default policy and one pod."""

    # Each change of the reported verdict, with its second. None is the end of one.
    changes: list[tuple[float, str | None]] = field(default_factory=list)
    _pending: dict[str, drift.PendingVerdict] = field(default_factory=dict)

    @property
    def verdict(self) -> str | None:
        return self.changes[-1][1] if self.changes else None

    @property
    def suspects(self) -> bool:
        return bool(self._pending)

    def scrape(self, report: Status, second: float) -> Claim:
        now = START + timedelta(seconds=second)
        claim, self._pending = drift.assess([POD], {"a": report}, self._pending, None, DriftSpec(), now)
        if claim.status == "Unknown":
            raise RuntimeError(f"At {second:.0f} s: {claim.message}")
        if (verdict := claim.reason if claim.status == "True" else None) != self.verdict:
            self.changes.append((second, verdict))
        return claim


def path_of(folder: Path, case: str, seed: int) -> Path:
    return folder / f"{re.sub('[^a-z0-9]+', '-', case.lower())}-{seed}.json.xz"


def record(folder: Path, runs: Iterable[tuple[str, int]]) -> None:
    """Those that the folder lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [json.dumps([*run, str(path)]) for run in runs if not (path := path_of(folder, *run)).exists()]
    if jobs:
        command = [str(RIGS / "gpu/run.sh"), "python", "-m", "tests.rigs.allocator.record"]
        # torch warns of each retry, which is what some runs are for.
        env = os.environ | {"PYTHONPATH": f"{REPO}:{REPO / 'runtime'}", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        subprocess.run(command, input="\n".join(jobs), text=True, env=env, check=True)


def replay(path: Path, intervals: Sequence[int]) -> dict[int, Judge]:
    """Times are from the run's onset."""
    run = json.loads(lzma.decompress(path.read_bytes()))
    samples = [Sample.model_validate(sample) for sample in run["samples"]]
    baseline, watch = samples[0], WorkerTrends(samples[0], samples[0])
    judges = {interval: Judge() for interval in intervals}
    for second, sample in enumerate(samples):
        if second in run["baselines"]:
            watch.rebase(baseline := sample)
        watch.add(sample, second)
        if due := [judge for interval, judge in judges.items() if second % interval == 0]:
            worker = Worker(
                engine=0, rank=0, device="cuda:0", sample=sample, baseline=baseline, trend=watch.trend()
            )
            report = Status(agent_version="", phase=Phase.WARM, ready=True, message="", workers=[worker])
            for judge in due:
                judge.scrape(report, second - run["onset"])
    return judges
