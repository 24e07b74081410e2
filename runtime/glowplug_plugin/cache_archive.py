"""The format of an archive: a plain tar file of regular files, each under the name of its cache."""

import hashlib
import os
import tarfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, NamedTuple

from glowplug_plugin import cache_files
from glowplug_plugin.cache_files import Archive, CacheError
from glowplug_plugin.cache_folders import CACHES, File

CHUNK_BYTES = 1 << 20
# The most that a file takes beyond its own size: its header, an extended header, and padding.
OVERHEAD_BYTES = 2560
_NANO = 10**9


class Member(NamedTuple):
    """A file in an archive. Its `size` bytes start at `offset`."""

    cache: str
    path: str
    offset: int
    size: int
    mtime_ns: int
    executable: bool


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self.hash, self.tell, self._file = hashlib.sha256(), file.tell, file

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self._file.write(data)


def write(folder: Path, files: Iterable[File]) -> Archive:
    """Packs the files into an offered archive. The same files always give the same digest."""
    with cache_files.draft(folder, cache_files.OFFERED) as target:
        hashing = _Hashing(target)
        with tarfile.TarFile(fileobj=hashing, mode="w", copybufsize=CHUNK_BYTES) as tar:  # type: ignore[arg-type]
            for file in files:
                _add(tar, file)
        digest = hashing.hash.hexdigest()
        cache_files.publish(target, cache_files.archive_path(folder, cache_files.OFFERED, digest))
        return {"digest": digest, "size_bytes": target.tell()}


def _add(tar: tarfile.TarFile, file: File) -> None:
    try:
        descriptor = os.open(file.path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError:
        return  # It has gone since it was listed, or is another user's.
    with os.fdopen(descriptor, "rb") as source:
        status, info = os.fstat(descriptor), tarfile.TarInfo(file.name)
        info.size, info.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
        # ninja compares times to the nanosecond, which tarfile's own float would round.
        info.pax_headers = {"mtime": f"{Decimal(status.st_mtime_ns) / _NANO:f}"}
        tar.addfile(info, source)


def members(path: Path) -> Iterator[Member]:
    """Lists an archive, and raises at the first member that may not be unpacked."""
    size = path.stat().st_size
    if size > cache_files.MAX_BYTES:
        raise CacheError(
            "Refused", f"the archive is over the limit of {cache_files.mib(cache_files.MAX_BYTES)}"
        )
    try:
        with tarfile.TarFile(path) as tar:
            for count, info in enumerate(tar, 1):
                if count > cache_files.MAX_FILES:
                    raise CacheError("Refused", f"the archive has more than {cache_files.MAX_FILES} files")
                yield _checked(info, size)
    except (tarfile.TarError, ValueError, ArithmeticError, RecursionError):
        raise CacheError("Refused", "the archive is not a whole, uncompressed tar file") from None


def _checked(info: tarfile.TarInfo, archive_size: int) -> Member:
    # A name comes from another pod, so no message quotes it.
    if not info.isreg() or info.issparse():
        raise CacheError("Refused", "the archive holds a link, or something else that is not a plain file")
    cache, _, path = info.name.partition("/")
    if cache not in CACHES or "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise CacheError("Refused", "the archive holds a path outside the cache folders")
    mtime_ns = int(Decimal(info.pax_headers.get("mtime", info.mtime)) * _NANO)
    if not (0 <= info.size <= archive_size - info.offset_data and abs(mtime_ns) < 1 << 63):
        raise tarfile.ReadError
    return Member(cache, path, info.offset_data, info.size, mtime_ns, bool(info.mode & 0o100))
