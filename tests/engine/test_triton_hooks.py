"""Records of small kernels with the real Triton, on the pretend GPU and with no vLLM."""

import subprocess
from pathlib import Path

import pytest

from tests.rigs.paths import REPO, RIGS


@pytest.mark.usefixtures("gpu_rig")
def test_only_exact_records_are_made_and_a_moved_cache_is_still_found(tmp_path):
    script = Path(__file__).with_name("small_kernels.py")
    env = [f"PYTHONPATH={REPO / 'runtime'}", f"TRITON_CACHE_DIR={tmp_path}/first"]
    subprocess.run(["env", *env, RIGS / "gpu/run.sh", "python", script, tmp_path], check=True)
