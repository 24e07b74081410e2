import random

import pytest

from glowplug_cli.check.measure import NOISE_REQUESTS
from glowplug_cli.check.verdict import Timing, is_close, judge

QUIET = [160, 150, 155, 170, 152, 158]


def report(*rows, problem=""):
    return judge("http://x", "m", [Timing(f"p{at}", "/", list(row)) for at, row in enumerate(rows)], problem)


@pytest.mark.parametrize(
    ("rows", "verdicts", "overall"),
    [
        pytest.param([QUIET, [11391, *QUIET]], "warm cold", "cold", id="a compile"),
        pytest.param([[380, *QUIET]], "warm", "warm", id="a little slower"),
        pytest.param([[60, 5, 5, 6]], "warm", "warm", id="many times slower, and too little to feel"),
        pytest.param([[500, 42, 40, 45]], "cold", "cold", id="half a second on a quiet server"),
        pytest.param([[1900, 1000, 1100, 1050]], "warm", "warm", id="a slow engine"),
        pytest.param([[9000, 6000, 6100, 6050]], "cold", "cold", id="a compile on a slow engine"),
        pytest.param([[650, *QUIET], [150, 150, 600, 150]], "warm warm", "warm", id="later ones stall too"),
        pytest.param([[1500, *QUIET], [150, 150, 900, 150]], "unknown warm", "unknown", id="near the noise"),
        pytest.param([[11000, *QUIET], [150, 150, 900, 150]], "cold warm", "cold", id="far above the noise"),
        pytest.param([QUIET, [150, 150, 9000, 150]], "warm warm", "warm", id="noise hides no fast first"),
        pytest.param([[9000, 9000, 9000, 9000, 150, 150]], "unknown", "unknown", id="several cold replicas"),
    ],
)
def test_verdicts(rows, verdicts, overall):
    found = report(*rows)
    assert ([path.verdict for path in found.paths], found.verdict) == (verdicts.split(), overall)


def test_a_check_that_stops_early_is_never_warm_and_keeps_what_was_cold():
    assert report(QUIET, problem="Gone.").verdict == "unknown"
    found = report([9000, *QUIET], [], problem="Gone.")
    assert found.verdict == "cold"
    assert found.message.startswith("Cold: p0. ")
    assert found.message.endswith("Gone.")


def test_a_failed_path_is_told_from_a_noisy_one_whatever_its_error_says():
    noisy = report([1500, *QUIET], [150, 150, 900, 150])
    assert noisy.message.startswith("The first request was slow for p0")
    failed = judge("http://x", "m", [Timing("p0", "/", QUIET, failed=noisy.paths[0].detail)])
    assert failed.message.startswith("Requests failed for p0")


NOISES = {
    "jitter": lambda rng: rng.expovariate(1 / 60),
    "queueing": lambda rng: rng.uniform(0, 600),
    "rare long prompts": lambda rng: rng.uniform(300, 700) * (rng.random() < 0.03),
    "heavy tail": lambda rng: 10 * rng.paretovariate(1.5),
}


def simulated(rng, noise, stall):
    timings = [Timing(f"p{at}", "/", [30 + noise(rng) for _ in range(6)]) for at in range(14)]
    timings[7].milliseconds[0] += stall
    if is_close(timings):
        timings[0].milliseconds += [30 + noise(rng) for _ in range(NOISE_REQUESTS)]
    return judge("http://x", "m", timings).verdict


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_seeded_load_seldom_changes_a_verdict(noise):
    rng = random.Random(1)
    warm, cold = ([simulated(rng, noise, stall) for _ in range(300)] for stall in (0, 3000))
    print({verdict: (warm.count(verdict), cold.count(verdict)) for verdict in ("warm", "cold", "unknown")})
    assert warm.count("cold") <= 6
    assert warm.count("warm") >= 285
    assert cold.count("warm") == 0
    assert cold.count("cold") >= 225
