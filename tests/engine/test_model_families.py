"""Each model family on the pretend GPU, under traffic that shares no shape with the warm-up."""

import pytest

from tests.rigs.counts import NOTHING
from tests.rigs.families import FAMILIES

pytestmark = pytest.mark.usefixtures("gpu_rig")
ROWS = [pytest.param(name, marks=[] if name == "moe" else [pytest.mark.slow]) for name in FAMILIES]


@pytest.mark.parametrize("name", ROWS)
def test_first_pod_builds_loads_and_allocates_nothing_after_ready(name, tmp_path):
    """`serve_users` also checks that the tuned table, or whatever else marks the family, is in use."""
    with FAMILIES[name].engine(tmp_path) as engine:
        engine.wait_ready()
        assert FAMILIES[name].serve_users(engine) == NOTHING
