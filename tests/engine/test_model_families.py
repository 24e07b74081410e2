"""Each model family on the pretend GPU, under traffic that shares no shape with the warm-up."""

from dataclasses import replace

import pytest

from tests.rigs.counts import NOTHING
from tests.rigs.engine import steps_of
from tests.rigs.families import FAMILIES

pytestmark = pytest.mark.usefixtures("gpu_rig")
ROWS = [pytest.param(name, marks=[] if name == "moe" else [pytest.mark.slow]) for name in FAMILIES]


@pytest.mark.parametrize("name", ROWS)
def test_first_pod_builds_loads_and_allocates_nothing_after_ready(name, tmp_path):
    """`serve_users` also checks that the tuned table, or whatever else marks the family, is in use."""
    with FAMILIES[name].engine(tmp_path) as engine:
        engine.wait_ready()
        assert FAMILIES[name].serve_users(engine) == NOTHING


@pytest.mark.slow
def test_verify_finds_a_moes_cold_kernels_by_itself_and_the_next_start_loads_them(tmp_path):
    with FAMILIES["moe"].engine(tmp_path, warmup={"skip": ["prefill-sizes"]}) as engine:
        verify = steps_of(engine.wait_phase("Warm"))["verify"]
        assert (verify["outcome"], verify["compiles"] > 0) == ("Passed", True)
        assert "fused_moe_kernel" in verify["detail"]
        assert FAMILIES["moe"].serve_users(engine) == NOTHING
        engine.stop()
        engine.start()
        verify = steps_of(engine.wait_phase("Warm"))["verify"]
        assert (verify["compiles"], verify["detail"][:27]) == (0, "An earlier warm-up explored")
        assert FAMILIES["moe"].serve_users(engine, seed=1) == NOTHING


@pytest.mark.slow
@pytest.mark.parametrize(("skip", "is_warm"), [([], True), (["lora"], False)])
def test_adapters_that_come_later_find_their_kernels_warm_with_no_graph_capture(tmp_path, skip, is_warm):
    """Graph capture would build these kernels too. In eager mode only glowplug does."""
    family = FAMILIES["lora-later"]
    family = replace(family, flags=[*family.flags, "--enforce-eager"])
    with family.engine(tmp_path, warmup={"skip": skip}) as engine:
        engine.wait_ready()
        assert (family.serve_users(engine) == NOTHING) == is_warm
