"""The files through which the agent and the plugin hand compile caches to each other.

The agent moves archives between pods, and the plugin packs and unpacks them, since only vLLM's container
sees the caches. The two may be any users with any umask, so everything here is made readable to all.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, ClassVar, TypedDict, TypeVar

# In the shared folder. The agent makes it, with the locks.
SUBDIR = "caches"
# The agent holds this lock while vLLM should wait for a transfer.
FETCHING_LOCK = "fetching.lock"
# Each of vLLM's processes holds this one for life, so whoever finds it free is the first of a start.
ENGINE_LOCK = "engine.lock"
PACKING_LOCK = "packing.lock"
# The first word in the name of an archive: one that came from a sibling, or one of the pod's own.
FETCHED, OFFERED = "fetched", "offered"

# The most that one pod takes, over all archives, and the most files in one archive.
MAX_BYTES = 2 << 30
MAX_FILES = 100_000
# What is left free on a disk, for vLLM's own files.
SPARE_BYTES = 64 << 20
# By default the kubelet evicts pods once less than these shares of its disks are free.
EVICTION_SHARES = (0.10, 0.15)

_Self = TypeVar("_Self", bound="Document")


class CacheError(Exception):
    """Why an archive cannot be used. `reason` is a `Caches.reason`, and the text is a clause."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Archive(TypedDict):
    digest: str
    size_bytes: int


class Gift(Archive):
    """An archive that came from the sibling `pod`."""

    pod: str


class Failure(TypedDict):
    reason: str
    detail: str


@dataclass
class Document:
    """A JSON file that one side writes. A missing or damaged one loads as the defaults."""

    FILE: ClassVar[str]

    @classmethod
    def load(cls: type[_Self], folder: Path) -> _Self:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return cls(**json.loads((folder / cls.FILE).read_bytes()))
        return cls()

    def save(self, folder: Path) -> None:
        with draft(folder) as file:
            file.write(json.dumps(dataclasses.asdict(self)).encode())
            publish(file, folder / self.FILE)


@dataclass
class Fetched(Document):
    """What the agent has fetched. Each archive is whole and has the right digest. The first is the base."""

    FILE = "fetched.json"
    # What the operator's annotation says. None until it has come.
    share: bool | None = None
    archives: list[Gift] = field(default_factory=list)
    # By the donor's name.
    base_failures: dict[str, Failure] = field(default_factory=dict)
    learned_failures: dict[str, Failure] = field(default_factory=dict)
    seconds: float = 0
    # vLLM has gone on, so nothing more is fetched for this pod.
    closed: bool = False


@dataclass
class Start(Document):
    """What the plugin did with the archives at vLLM's latest start."""

    FILE = "start.json"
    id: str = ""
    # `waiting`, `unpacking` or `done`.
    state: str = ""
    # Each cache's folder, and the folders that are left alone since they hold other things too.
    folders: dict[str, str] = field(default_factory=dict)
    mixed: list[str] = field(default_factory=list)
    seconds: float = 0
    # Whether an archive was used, how many files it added, and the folders that could not be written.
    used: bool = False
    files: int = 0
    unwritable: list[str] = field(default_factory=list)
    # The rest tells what became of the siblings' archives, and is carried from start to start.
    taken_by: str = ""
    accepted: list[str] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    dropped: bool = False


@dataclass
class Unpacked(Document):
    """The files that a start unpacks. It is saved first, so that it covers a start that is killed halfway."""

    FILE = "unpacked.json"
    start: str = ""
    # Each path, with the time of modification that it is given, in nanoseconds.
    files: dict[str, int] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)


@dataclass
class Proved(Document):
    """The latest start that the agent saw become Ready."""

    FILE = "proved.json"
    start: str = ""


@dataclass
class Offered(Document):
    """The pod's own archives. The `previous` learned one stays, since a sibling's annotation may lag."""

    FILE = "offered.json"
    base: Archive | None = None
    learned: Archive | None = None
    previous: Archive | None = None

    @property
    def digests(self) -> list[str]:
        return [archive["digest"] for archive in (self.base, self.learned, self.previous) if archive]


@dataclass
class Packed(Document):
    """The answer to the latest `pack` command. `size_bytes` is that of the caches on disk."""

    FILE = "packed.json"
    job: str = ""
    size_bytes: int = 0
    problem: str = ""
    # Whether another try may help.
    failed: bool = False


def archive_path(folder: Path, kind: str, digest: str) -> Path:
    return folder / f"{kind}-{digest}.tar"


def remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def remove_archives(folder: Path, kind: str, keep: list[str] | None = None) -> None:
    """Removes the archives of a kind, and the drafts that a killed process has left of them."""
    kept = {archive_path(folder, kind, digest) for digest in keep or ()}
    remove(*(set(folder.glob(f"{kind}-*")) - kept))


def withdraw_offer(folder: Path) -> None:
    remove(folder / Offered.FILE)
    remove_archives(folder, OFFERED)


@contextlib.contextmanager
def draft(folder: Path, kind: str = "draft") -> Iterator[IO[bytes]]:
    """Opens a new file, which is removed again unless it is published."""
    path = folder / f"{kind}-{uuid.uuid4().hex}.tmp"
    try:
        with path.open("xb") as file:
            os.fchmod(file.fileno(), 0o644)
            yield file
    finally:
        remove(path)


def publish(file: IO[bytes], path: Path) -> None:
    file.flush()
    Path(file.name).replace(path)


def need_space(folder: Path, size: int) -> None:
    """Raises unless `size` bytes fit on the disk of an existing folder."""
    disk, needed = shutil.disk_usage(folder), size + SPARE_BYTES
    if disk.free < needed:
        raise CacheError("NoSpace", f"{folder} has {mib(disk.free)} free, and {mib(needed)} are needed")
    # A disk that is past such a line already must have other thresholds.
    for share in EVICTION_SHARES:
        if disk.free - needed < share * disk.total <= disk.free:
            raise CacheError(
                "NoSpace", f"{folder} would have under {share:.0%} free, and pods may be evicted"
            )


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def mib(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB"
