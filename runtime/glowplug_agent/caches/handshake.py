"""What must exist before vLLM loads the plugin: the folder for caches, and the lock that vLLM waits for.

It imports little, so that the sidecar can do this before its own slow imports.
"""

import fcntl
from pathlib import Path
from typing import IO

from glowplug_plugin import cache_files

# Locks that were taken before there was a fetcher to take them over.
_held: dict[Path, IO[bytes]] = {}


def prepare(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # vLLM may run as any user. Only the pod can reach the folder.
    folder.chmod(0o777)
    for name in (cache_files.FETCHING_LOCK, cache_files.PACKING_LOCK, cache_files.ENGINE_LOCK):
        (folder / name).touch()
        (folder / name).chmod(0o644)


def hold_engine(shared: Path) -> None:
    """Has vLLM wait for its caches from now on, however long the rest of the agent takes to start."""
    folder = shared / cache_files.SUBDIR
    prepare(folder)
    _held[folder] = lock = fetching_lock(folder)
    cache_files.try_lock(lock.fileno(), fcntl.LOCK_EX)


def fetching_lock(folder: Path) -> IO[bytes]:
    return _held.pop(folder, None) or (folder / cache_files.FETCHING_LOCK).open("rb")
