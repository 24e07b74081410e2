"""The folder beside the compile caches in which a model's kernels are recorded.

    <model>/kernels/<digest>.json           one Triton kernel, named by its content
    <model>/folders/<digest>.json           the path of a Triton cache that holds such kernels
    <model>/<configuration>/<note>.json     a sweep's kernels, the arena's size, or the first start's time

Every file is written whole under a name that says what it holds. So workers and pods can write at once,
and the folders of two pods are merged by copying.
"""

import contextlib
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

# A loaded kernel takes about 100 KiB of host memory. A default sampler has 250.
MAX_RECORDS = 2048


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _read(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _write(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not the process id, which the pods on one volume share.
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(json.dumps(value))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Store:
    """Kernels are kept by `model`, to outlast an edit of a flag. Notes hold for one `configuration`."""

    def __init__(self, root: Path, model: Any, configuration: Any) -> None:
        self.folder = root / "glowplug" / digest(model)
        self._kernels, self._notes = self.folder / "kernels", self.folder / digest(configuration)

    def names(self) -> list[str]:
        """The records, newest first."""
        found = sorted(self._kernels.glob("*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
        return [path.stem for path in found[:MAX_RECORDS]]

    def record(self, name: str) -> dict[str, str]:
        found: dict[str, str] = _read(self._kernels / f"{name}.json")
        if digest(found) != name:
            raise ValueError("The record was changed.")
        return found

    def add(self, record: dict[str, str]) -> None:
        _write(self._kernels / f"{digest(record)}.json", record)

    def cache_folders(self) -> list[str]:
        return [str(_read(path)) for path in self.folder.glob("folders/*.json")]

    def add_cache_folder(self, path: str) -> None:
        _write(self.folder / "folders" / f"{digest(path)}.json", path)

    def note_names(self) -> list[str]:
        return [path.stem for path in self._notes.glob("*.json")]

    def note(self, name: str) -> Any:
        return _read(self._notes / f"{name}.json")

    def add_note(self, name: str, value: Any) -> None:
        _write(self._notes / f"{name}.json", value)
