"""Records of small kernels with the real Triton, on the pretend GPU and with no vLLM."""

import subprocess
from pathlib import Path

import pytest

from tests.rigs.paths import REPO, RIGS

pytestmark = pytest.mark.usefixtures("gpu_rig")


def run(name, folder):
    env = [f"PYTHONPATH={REPO / 'runtime'}", f"TRITON_CACHE_DIR={folder}/first"]
    subprocess.run(
        ["env", *env, RIGS / "gpu/run.sh", "python", Path(__file__).with_name(name), folder], check=True
    )


def test_only_exact_records_are_made_and_a_moved_cache_is_still_found(tmp_path):
    run("small_kernels.py", tmp_path)


def test_kernel_that_was_compiled_with_no_launch_is_loaded_before_its_first(tmp_path):
    run("unlaunched_kernels.py", tmp_path)
