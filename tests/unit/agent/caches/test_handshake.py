"""vLLM's container starts as soon as the plugin is installed, which may be long before the agent runs."""

import fcntl
import os
import subprocess
import tempfile
from pathlib import Path

from glowplug_agent.api import names
from glowplug_plugin import cache_files
from tests.rigs.engine import GLOWPLUG, free_port


def test_vllm_waits_for_an_agent_that_is_slow_to_start_and_no_longer():
    with tempfile.TemporaryDirectory() as name:
        shared = Path(name)
        # The agent stays at its config file until that is written.
        os.mkfifo(config := shared / "config.json")
        command = [GLOWPLUG, "agent", "--config", config, "--host=127.0.0.1", f"--port={free_port()}"]
        env = os.environ | {names.DIR_ENV: name, names.ENGINE_URL_ENV: f"http://127.0.0.1:{free_port()}"}
        with subprocess.Popen(command, env=env) as agent:
            try:
                with config.open("w") as writing:
                    assert (shared / names.PLUGIN_SUBDIR).exists()
                    lock = os.open(shared / cache_files.SUBDIR / cache_files.FETCHING_LOCK, os.O_RDONLY)
                    assert not cache_files.try_lock(lock, fcntl.LOCK_SH)
                    writing.write("{}")
                fcntl.flock(lock, fcntl.LOCK_SH)
                os.close(lock)
                assert agent.poll() is None
            finally:
                agent.kill()
