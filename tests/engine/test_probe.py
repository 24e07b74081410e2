"""The probe, on which every claim of "nothing after Ready" rests."""

import subprocess
from pathlib import Path

import pytest

from tests.rigs.paths import RIGS


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_rig")
def test_probe_sees_a_kernel_of_each_compiler(tmp_path):
    script = Path(__file__).with_name("probed_compilers.py")
    env = [f"TILELANG_CACHE_DIR={tmp_path}/tilelang", f"DG_JIT_CACHE_DIR={tmp_path}/deep_gemm"]
    subprocess.run(["env", *env, RIGS / "gpu/run.sh", "python", script], check=True)
