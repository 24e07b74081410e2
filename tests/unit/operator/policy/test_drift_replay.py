"""Recorded runs of torch's own allocator. Delete a recording, and it is made again on the pretend GPU."""

import pytest

from tests.rigs.allocator import cases
from tests.rigs.allocator.replay import path_of, record, replay
from tests.rigs.paths import RIGS

RECORDED, SEED = RIGS / "allocator/recorded", 2


@pytest.mark.parametrize(
    "case",
    [
        "A cache fills and levels off",
        "A neighbour grows on the GPU",
        "Host memory levels off",
        "Rewarms under load",
        "No warm-up, room to spare",
        "No warm-up, a full device",
        "The cache is emptied",
        "Leak that comes and goes",
        "Leak, and a Rewarm every 2 minutes",
        "1 to 16 MiB/s outside torch",
        "Host limit in 8 to 25 minutes",
    ],
)
def test_run_gets_its_verdict_once_and_no_other_at_any_scrape_interval(case):
    record(RECORDED, [(case, SEED)])
    expected = [cases.VERDICTS[case]] if case in cases.VERDICTS else []
    for judge in replay(path_of(RECORDED, case, SEED), (1, 15, 60)).values():
        assert [verdict for _, verdict in judge.changes] == expected
