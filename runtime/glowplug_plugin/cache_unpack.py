"""Writes an archive's files into the cache folders, and takes them out again."""

import contextlib
import errno
import os
import time
from pathlib import Path
from typing import IO

from glowplug_plugin import cache_archive, cache_files
from glowplug_plugin.cache_archive import Member
from glowplug_plugin.cache_files import CacheError, Start, Unpacked

# These cost only the folder that has them. Any other error costs the archive.
_UNWRITABLE = (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)
_BLOCK_BYTES = 4096
# Some file systems keep whole seconds.
_COARSEST_CLOCK_NS = 10**9


def undo(unpacked: Unpacked) -> None:
    """Removes the files, but none that has been written since, as by another pod on the same volume."""
    for name, mtime_ns in unpacked.files.items():
        file = Path(name)
        cache_files.remove(_draft_of(file, unpacked.start))
        with contextlib.suppress(OSError):
            if abs(file.stat().st_mtime_ns - mtime_ns) < _COARSEST_CLOCK_NS:
                file.unlink()
    for folder in sorted(unpacked.folders, reverse=True):
        with contextlib.suppress(OSError):
            Path(folder).rmdir()


def _draft_of(file: Path, start: str) -> Path:
    """The name is the start's own, since other pods may unpack onto the same volume."""
    return file.with_name(f"{start}.tmp")


class Unpacker:
    """Unpacks archives for one start, and counts in `start` what it did. It never replaces a file."""

    def __init__(self, shared: Path, start: Start, deadline: float) -> None:
        self._shared, self._start, self._deadline = shared, start, deadline
        self._journal = Unpacked(start.id)

    def unpack(self, archive: Path) -> None:
        """Unpacks all that is missing and can be written, or raises `CacheError` and leaves nothing."""
        added = Unpacked(self._start.id)
        try:
            plan = self._plan(archive)
            self._check_space(plan)
            with archive.open("rb") as source:
                for root, files in plan.items():
                    self._fill(root, files, source, added)
        except Exception as error:
            undo(added)
            if isinstance(error, OSError):
                reason = "NoSpace" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Refused"
                raise CacheError(reason, f"unpacking failed ({error.strerror})") from None
            raise
        if plan and all(str(root) in self._start.unwritable for root in plan):
            raise CacheError("NoSpace", f"{', '.join(map(str, plan))} cannot be written")
        self._start.files += len(added.files)

    def _plan(self, archive: Path) -> dict[Path, dict[Path, Member]]:
        """Checks every member, and returns those that are missing, by their cache's folder."""
        plan: dict[Path, dict[Path, Member]] = {}
        checked = set()
        for member in cache_archive.members(archive):
            self._check_time()
            if root := self._start.folders.get(member.cache):
                target = Path(root, member.path)
                if target.parent not in checked and os.path.realpath(target.parent) != str(target.parent):
                    raise CacheError("Refused", f"a path in the archive leads through a link in {root}")
                checked.add(target.parent)
                if not os.path.lexists(target):
                    plan.setdefault(Path(root), {})[target] = member
        return plan

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise CacheError("TooSlow", "unpacking did not end in time")

    def _check_space(self, plan: dict[Path, dict[Path, Member]]) -> None:
        needed: dict[int, int] = {}
        for root, files in plan.items():
            existing = next(filter(os.path.exists, (root, *root.parents)))
            # A read-only disk often has no space either, and must not cost the other folders.
            if os.access(existing, os.W_OK):
                disk = existing.stat().st_dev
                needed[disk] = needed.get(disk, 0) + sum(each.size + _BLOCK_BYTES for each in files.values())
                cache_files.need_space(existing, needed[disk])

    def _fill(self, root: Path, files: dict[Path, Member], source: IO[bytes], added: Unpacked) -> None:
        parents = {
            folder for parent in {file.parent for file in files} for folder in (parent, *parent.parents)
        }
        folders = [str(each) for each in parents if each.is_relative_to(root) and not os.path.lexists(each)]
        self._journal.files |= {str(file): member.mtime_ns for file, member in files.items()}
        self._journal.folders += folders
        self._journal.save(self._shared)
        added.folders += folders
        try:
            for target, member in files.items():
                if self._write(target, member, source):
                    added.files[str(target)] = member.mtime_ns
        except OSError as error:
            if error.errno not in _UNWRITABLE:
                raise
            written = {name: added.files.pop(name) for name in map(str, files) if name in added.files}
            undo(Unpacked(added.start, written, folders))
            self._start.unwritable = sorted({*self._start.unwritable, str(root)})

    def _write(self, target: Path, member: Member, source: IO[bytes]) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft, mode = _draft_of(target, self._start.id), 0o777 if member.executable else 0o666
        source.seek(member.offset)
        try:
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                self._check_time()
                for left in range(member.size, 0, -cache_archive.CHUNK_BYTES):
                    file.write(source.read(min(left, cache_archive.CHUNK_BYTES)))
                    self._check_time()
            os.utime(draft, ns=(member.mtime_ns, member.mtime_ns))
            if is_missing := not os.path.lexists(target):
                draft.rename(target)
            return is_missing
        finally:
            cache_files.remove(draft)
