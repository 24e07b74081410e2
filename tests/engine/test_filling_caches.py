"""vLLM's own caches fill as it serves, and that is no leak."""

import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest

from glowplug_agent.api.status import Status
from glowplug_agent.engine.requests import image
from glowplug_agent.memory.trends import WorkerTrends
from glowplug_operator.api.types import DriftSpec
from glowplug_operator.policy import drift
from tests.engine.test_images import write_llava
from tests.rigs.allocator.replay import POD, START
from tests.rigs.engine import Engine
from tests.rigs.paths import REPO, RIGS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu_rig")]
MIB = 1 << 20
IMAGES = 150
# One image's 576 tokens in the encoder cache, and its pixels in the processor cache.
OUTPUT_BYTES, PIXEL_BYTES = 576 * 4096 * 2, 3 * 336 * 336 * 2
# Far stricter than the default, so that a stream of less than two minutes can raise a verdict.
STRICT = DriftSpec.model_validate({"maxGrowth": "64Mi", "forSeconds": 0})


def verdicts(statuses):
    found, pending = set(), {}
    for second, status in statuses:
        claim, pending = drift.assess(
            [POD], {"a": status}, pending, None, STRICT, START + timedelta(0, second)
        )
        found.add(claim.reason)
    return found - {"Steady", "NewPeak"}


def with_no_account(statuses):
    """The same samples, as from a vLLM that does not tell its caches' sizes."""
    first = statuses[0][1].workers[0].baseline.model_copy(update={"accounted": None})
    trends = WorkerTrends(first, first)
    for second, status in statuses:
        [worker] = (status := status.model_copy(deep=True)).workers
        worker.sample.accounted = None
        trends.add(worker.sample, second)
        worker.trend = trends.trend()
        yield second, status


def test_stream_of_new_images_raises_no_verdict(tmp_path):
    args = [write_llava(tmp_path / "llava"), "--load-format", "dummy", "--enforce-eager"]
    args += ["--max-num-seqs", "8", "--max-model-len", "2048", "--encoder-cache-size", str(IMAGES * 600)]
    statuses = []
    with Engine(tmp_path, "gpu", args, warmup={"skip": ["logprob-token-ids"]}) as engine:
        engine.wait_phase("Warm")
        began = time.monotonic()
        for number in range(IMAGES):
            content = image(64, 64, shade=number)
            engine.post(
                "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 2}
            )
            statuses.append((time.monotonic() - began, Status.model_validate(engine.status())))
            time.sleep(0.5)
    blind = list(with_no_account(statuses))
    [worker], [blind_worker] = statuses[-1][1].workers, blind[-1][1].workers
    print(worker.sample.accounted, worker.trend, blind_worker.trend, sep="\n")
    assert (verdicts(statuses), verdicts(blind)) == (set(), {"Leaking"})
    assert worker.trend.live.risen_bytes < 16 * MIB
    assert worker.sample.accounted.device_bytes == pytest.approx(IMAGES * OUTPUT_BYTES, rel=0.1)
    assert worker.sample.accounted.host_bytes == pytest.approx(IMAGES * PIXEL_BYTES, rel=0.2)
    # The processor cache's default, and that of xgrammar, which the warm-up has used.
    assert worker.sample.accounted.host_capacity_bytes == (4096 + 512) * MIB
    assert (statuses[-1][1].plugin_errors, worker.late_compile_count) == ([], 0)


def test_sizes_are_read_from_vllms_own_classes():
    script = Path(__file__).with_name("small_caches.py")
    subprocess.run(
        ["env", f"PYTHONPATH={REPO / 'runtime'}", RIGS / "gpu/run.sh", "python", script], check=True
    )
