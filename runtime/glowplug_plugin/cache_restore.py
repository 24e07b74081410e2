"""Fills the compile caches before vLLM reads them: from siblings, or after a restart from the pod's offer."""

import contextlib
import fcntl
import functools
import os
import sys
import time
import uuid
from pathlib import Path

from glowplug_plugin import cache_files, cache_folders, cache_unpack, safe_hooks
from glowplug_plugin.cache_files import CacheError, Fetched, Offered, Proved, Start, Unpacked
from glowplug_plugin.channel import DIR_ENV

# The longest that vLLM is held up, and the part of that in which it waits for a transfer.
LIMIT_SECONDS, WAIT_SECONDS = 30.0, 20.0
POLL_SECONDS = 0.05


@functools.cache
def restore() -> None:
    """Call it in every vLLM process. Only the first of a start does the work. It never raises."""
    safe_hooks.attempt("caches", _restore_if_first)


def _restore_if_first() -> None:
    folder = Path(os.environ.get(DIR_ENV, ""), cache_files.SUBDIR)
    if not (os.environ.get(DIR_ENV) and (folder / cache_files.ENGINE_LOCK).exists()):
        return
    # It is never closed: the lock ends with the process.
    lock = os.open(folder / cache_files.ENGINE_LOCK, os.O_RDONLY)
    try:
        if cache_files.try_lock(lock, fcntl.LOCK_EX):
            begin_start(folder)
    finally:
        _wait_for(lock, LIMIT_SECONDS)


def _wait_for(lock: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not cache_files.try_lock(lock, fcntl.LOCK_SH) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def begin_start(folder: Path) -> None:
    """Does the work of a start's first process, and tells the agent of each step."""
    began, last = time.monotonic(), Start.load(folder)
    start = Start(
        id=uuid.uuid4().hex,
        taken_by=last.taken_by,
        accepted=last.accepted,
        failures=last.failures,
        dropped=_drop_unproved(folder) or last.dropped,
    )
    try:
        start.folders, start.mixed = cache_folders.resolve(os.environ, sys.argv[1:])
        unpacker = cache_unpack.Unpacker(folder, start, began + LIMIT_SECONDS)
        if start.taken_by:
            _enter(folder, start, "unpacking")
            _unpack_own(folder, start, unpacker)
        else:
            _enter(folder, start, "waiting")
            with (folder / cache_files.FETCHING_LOCK).open("rb") as lock:
                _wait_for(lock.fileno(), WAIT_SECONDS)
            start.taken_by = start.id
            _enter(folder, start, "unpacking")
            _unpack_fetched(folder, start, unpacker)
        if not start.files:
            cache_files.remove(folder / Unpacked.FILE)
    finally:
        cache_files.remove_archives(folder, cache_files.FETCHED)
        start.seconds = round(time.monotonic() - began, 3)
        _enter(folder, start, "done")


def _enter(folder: Path, start: Start, state: str) -> None:
    start.state = state
    # On a full disk nothing gets unpacked either, since the list of files cannot be saved.
    with contextlib.suppress(OSError):
        start.save(folder)


def _drop_unproved(folder: Path) -> bool:
    """Removes what the last start unpacked if it never became Ready, since those files may be the cause."""
    unpacked = Unpacked.load(folder)
    if suspect := bool(unpacked.files) and unpacked.start != Proved.load(folder).start:
        cache_unpack.undo(unpacked)
        cache_files.withdraw_offer(folder)
    cache_files.remove(folder / Unpacked.FILE)
    return suspect


def _unpack_fetched(folder: Path, start: Start, unpacker: cache_unpack.Unpacker) -> None:
    for gift in Fetched.load(folder).archives:
        archive = cache_files.archive_path(folder, cache_files.FETCHED, gift["digest"])
        try:
            unpacker.unpack(archive)
        except CacheError as error:
            start.failures[gift["digest"]] = {"reason": error.reason, "detail": str(error)}
            if not start.used:
                return  # What the siblings learned is little use without the base.
        else:
            start.used = True
            start.accepted.append(gift["digest"])
        cache_files.remove(archive)


def _unpack_own(folder: Path, start: Start, unpacker: cache_unpack.Unpacker) -> None:
    """Brings back what a restart has lost with the container's writable layer."""
    offered = Offered.load(folder)
    try:
        for archive in filter(None, (offered.base, offered.learned)):
            unpacker.unpack(cache_files.archive_path(folder, cache_files.OFFERED, archive["digest"]))
            start.used = True
    except CacheError as error:
        safe_hooks.log.warning("glowplug cannot bring back this pod's compile caches: %s.", error)
