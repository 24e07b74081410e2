"""vLLM as a child process of `glowplug run`."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from glowplug_agent.api import flags, names
from glowplug_agent.api.errors import InputError

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
OTHER = (signal.SIGUSR1, signal.SIGUSR2)
ORPHAN_SECONDS = 30


def environment(given: Mapping[str, str], shared: Path) -> dict[str, str]:
    """Returns the child's environment, with the plugin added to the user's path and plugins."""
    path = os.pathsep.join(filter(None, [str(shared / names.PLUGIN_SUBDIR), given.get("PYTHONPATH")]))
    env = {**given, names.DIR_ENV: str(shared), "PYTHONPATH": path}
    if "VLLM_PLUGINS" in given:
        env["VLLM_PLUGINS"] = ",".join(filter(None, [given["VLLM_PLUGINS"], names.PLUGIN_NAME]))
    return env


def flag_value(command: Sequence[str], flag: str) -> str:
    """Returns a flag's value, also from inside an `sh -c` script. Used only if the plugin never loads."""
    return flags.last_value(" ".join(command).split(), flag.replace("_", "-"))


async def is_listening(url: str) -> bool:
    with contextlib.suppress(OSError, ValueError, OverflowError):
        parts = urlsplit(url)
        async with asyncio.timeout(1):
            _, writer = await asyncio.open_connection(parts.hostname, parts.port or parts.scheme)
        writer.close()
        return True
    return False


async def run(command: Sequence[str], env: Mapping[str, str], stopping: Callable[[], None]) -> int:
    """Runs the command, forwards signals to it, and returns its exit code as a shell would."""

    def forward(number: signal.Signals) -> None:
        if number in STOPPING:
            stopping()
        for pid in _recipients(process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    # The handlers come first, so that no signal ends us and leaves the child behind. They run only
    # at the next `await`, when there is a child.
    for number in (*STOPPING, *OTHER):
        asyncio.get_running_loop().add_signal_handler(number, forward, number)
    try:
        # In a session of its own, so that a terminal's Ctrl-C reaches it once, through us.
        process = subprocess.Popen(command, env=env, start_new_session=True)  # noqa: ASYNC220
    except OSError as error:
        raise InputError(
            f"Cannot run {command[0]}: {error.strerror}. Is it installed, and on PATH?"
        ) from None
    code = await asyncio.to_thread(process.wait)
    stopping()
    await _end_orphans(process.pid)
    return code if code >= 0 else 128 - code


def _recipients(pid: int) -> list[int]:
    """Returns the processes to signal: the child, or a shell's children, since a shell forwards nothing.

    Never the whole group: vLLM's workers must outlive its draining API server.
    """
    with contextlib.suppress(OSError):
        if Path(f"/proc/{pid}/exe").resolve().name in ("sh", "dash", "bash", "zsh", "busybox"):
            children = _processes(lambda parent, _: parent == pid)
            return [each for child in children for each in _recipients(child)] or [pid]
    return [pid]


def _processes(wanted: Callable[[int, int], bool]) -> list[int]:
    """Returns the live processes for which `wanted(parent, process_group)` is true."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent, group = path.read_text().rpartition(")")[2].split()[:3]
            if state != "Z" and wanted(int(parent), int(group)):
                found.append(int(path.parent.name))
    return found


async def _end_orphans(leader: int) -> None:
    """Ends what is left of the child's process group, since orphaned workers would keep the GPU."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGTERM)
        for _ in range(ORPHAN_SECONDS * 10):
            if not _processes(lambda _, group: group == leader):
                return
            await asyncio.sleep(0.1)
        os.killpg(leader, signal.SIGKILL)
