"""Each compiler is counted: the real packages on the pretend GPU, and then in a real engine."""

import subprocess
from pathlib import Path

import pytest

from tests.rigs.engine import LLAMA, SMALL, Engine, caches_in
from tests.rigs.paths import REPO, RIGS

pytestmark = pytest.mark.usefixtures("gpu_rig")
HERE = Path(__file__).parent
BUILDS = ["flashinfer", "cute", "tilelang", "inductor", "deep_gemm"]


@pytest.mark.parametrize("case", ["hooks", *(pytest.param(each, marks=pytest.mark.slow) for each in BUILDS)])
def test_compiler_that_is_imported_late_is_counted_once(tmp_path, case):
    (tmp_path / "tmp").mkdir()
    env = caches_in(tmp_path) | {
        "PYTHONPATH": REPO / "runtime",
        "HOME": tmp_path,
        "TMPDIR": tmp_path / "tmp",
        "DG_JIT_CACHE_DIR": tmp_path / "deep_gemm",
    }
    variables = [f"{name}={value}" for name, value in env.items()]
    command = [RIGS / "gpu/run.sh", "env", *variables, "python", HERE / "small_compiles.py", case]
    subprocess.run(command, check=True)


@pytest.mark.slow
def test_flashinfer_build_after_ready_is_counted_and_named(tmp_path):
    args = [*LLAMA, *SMALL, "--max-model-len", "512", "--worker-extension-cls", "late_build.LateBuild"]
    env, workspace = {"PYTHONPATH": str(HERE)}, tmp_path / "flashinfer"
    with Engine(tmp_path, "gpu", args, env=env, warmup={"skip": ["logprob-token-ids"]}) as engine:
        [worker] = engine.wait_phase("Warm")["workers"]
        assert (worker["lateCompileCount"], worker["unseenCompilers"]) == (0, [])
        for _ in range(2):
            engine.post("/collective_rpc", {"method": "build_packbits", "args": [str(workspace)]})
        assert (workspace / "quantization/quantization.so").exists()
        [late] = engine.wait(lambda: engine.status()["workers"][0]["lateCompiles"], "a late compile", 20)
        assert (late["compiler"], late["name"], late["built"]) == ("FlashInfer", "quantization", True)
        assert late["seconds"] > 0
        assert engine.status()["pluginErrors"] == []
