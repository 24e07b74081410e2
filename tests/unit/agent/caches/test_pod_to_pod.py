"""The whole path, with real agent processes and the real plugin's files in the simulated engine."""

import shutil
import tempfile
from pathlib import Path

from tests.rigs.engine import fetch, free_port
from tests.rigs.loopback_pod import LoopbackPod


def test_caches_and_late_kernels_reach_the_next_pod_and_outlive_its_restart():
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        LoopbackPod(Path(folder), 2, port) as first,
        LoopbackPod(Path(folder), 3, port) as second,
    ):
        caches = first.start()
        assert (caches["source"], caches["reason"]) == ("None", "NoDonor")
        fetch(f"{first.engine_url}/fault", {"kind": "compile"})
        first.until(lambda: first.caches()["offer"]["learned"])
        kernels = {file.name: file.stat().st_mtime_ns for file in first.triton.iterdir()}
        assert len(kernels) == 2

        caches = second.start(first)
        assert (caches["source"], caches["reason"], caches["donors"]) == ("Sibling", "", [first.name])
        assert {file.name: file.stat().st_mtime_ns for file in second.triton.iterdir()} == kernels
        assert not list(second.shared.glob("caches/fetched-*"))
        assert second.log.count("Caches: Took") == 1

        second.engine.kill()
        second.engine.wait()
        shutil.rmtree(second.triton)
        second.start_engine()
        second.until(lambda: second.caches()["source"] == "Disk" and second.status()["ready"])
        assert {file.name: file.stat().st_mtime_ns for file in second.triton.iterdir()} == kernels
        assert "key-of" not in first.log + second.log + str(first.status()) + str(second.status())
