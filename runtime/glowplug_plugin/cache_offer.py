"""Packs the compile caches for the pod's siblings, in a child process of a worker."""

import contextlib
import fcntl
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from glowplug_plugin import cache_archive, cache_files, cache_folders
from glowplug_plugin.cache_files import Archive, CacheError, Offered, Packed, Start
from glowplug_plugin.cache_folders import File
from glowplug_plugin.channel import DIR_ENV
from glowplug_plugin.own_writes import WRITES

# The base leaves this much of what a pod takes to what its siblings learn.
MAX_LEARNED_BYTES = 256 << 20
NICENESS = 10

_OWN = "Give that cache a folder of its own."
_ROOM = "Check that the pod has room on its node's disk."


def pack(command: dict[str, Any]) -> None:
    """Starts the child and returns. Unless the command says `share`, the caches are only measured."""
    folder = Path(os.environ[DIR_ENV], cache_files.SUBDIR).absolute()
    work = "offer" if command["share"] else "measure"
    # `-S` keeps out the start-up hooks of the engine's packages, some of which import torch.
    child = subprocess.Popen(
        [sys.executable, "-S", "-m", __name__, str(folder), command["job"], work],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.DEVNULL,
    )
    threading.Thread(target=_reap, args=(child,), name="glowplug-pack", daemon=True).start()


def _reap(child: "subprocess.Popen[bytes]") -> None:
    """The child's writes become this process's as it is waited for, and must not pass for a compiler's."""
    with contextlib.suppress(OSError):
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    with WRITES.explained():
        child.wait()


def run_job(folder: Path, job: str, *, share: bool) -> None:
    """Brings the offer up to date, and answers the agent."""
    with (folder / cache_files.PACKING_LOCK).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        start = Start.load(folder)
        caches = cache_folders.files_of(start.folders)
        answer = Packed(job, sum(file.size for files in caches.values() for file in files))
        if share:
            problems = [
                f"{each} is left out, since it holds other things too. " + _OWN for each in start.mixed
            ]
            try:
                _update_offer(folder, caches, problems)
            except (OSError, CacheError) as error:
                why = getattr(error, "strerror", None) or error
                problems.insert(0, f"Packing the caches failed: {why}. {_ROOM}")
                answer.failed = True
            answer.problem = " ".join(problems)
        answer.save(folder)


def _update_offer(folder: Path, caches: dict[str, list[File]], problems: list[str]) -> None:
    offered = Offered.load(folder)
    cache_files.remove_archives(folder, cache_files.OFFERED, keep=offered.digests)
    if not offered.base:
        offered.base = _pack(folder, caches, cache_files.MAX_BYTES - MAX_LEARNED_BYTES, [])
        if not offered.base:
            problems.append("vLLM's cache folders hold nothing that can be handed on.")
    had: set[str] = set()
    if offered.base:
        offered.save(folder)
        base = cache_files.archive_path(folder, cache_files.OFFERED, offered.base["digest"])
        had = {f"{member.cache}/{member.path}" for member in cache_archive.members(base)}
    # All records go in, since a new pod takes only one base, and it may be another sibling's.
    since = {
        cache: [file for file in files if cache == cache_folders.RECORDS or file.name not in had]
        for cache, files in caches.items()
    }
    learned = _pack(folder, since, MAX_LEARNED_BYTES, problems)
    if offered.base and learned != offered.learned:
        offered.previous, offered.learned = offered.learned, learned
        offered.save(folder)
    cache_files.remove_archives(folder, cache_files.OFFERED, keep=offered.digests)


def _pack(folder: Path, caches: dict[str, list[File]], limit: int, problems: list[str]) -> Archive | None:
    """Packs each cache that still fits within the limit."""
    chosen: list[File] = []
    total = 0
    for cache, files in caches.items():
        size = sum(file.size + cache_archive.OVERHEAD_BYTES for file in files)
        if total + size <= limit and len(chosen) + len(files) <= cache_files.MAX_FILES:
            chosen += files
            total += size
        else:
            problems.append(
                f"{len(files)} files of the cache `{cache}` ({cache_files.mib(size)}) are left out, since "
                "the offer would be too large. Clear out that cache, or keep it on a volume."
            )
    if not chosen:
        return None
    cache_files.need_space(folder, total)
    return cache_archive.write(folder, chosen)


if __name__ == "__main__":
    os.nice(NICENESS)
    run_job(Path(sys.argv[1]), sys.argv[2], share=sys.argv[3] == "offer")
