"""Archives and shared folders for the tests of handing caches on."""

import hashlib
import io
import tarfile

from glowplug_plugin import cache_files, cache_folders
from glowplug_plugin.channel import DIR_ENV


def tar_of(*members, mode="w"):
    """A member is a name, which is also the file's content, or a `TarInfo`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for member in members:
            if isinstance(member, str):
                info = tarfile.TarInfo(member)
                info.size = len(member)
                tar.addfile(info, io.BytesIO(member.encode()))
            else:
                tar.addfile(member, io.BytesIO(bytes(member.size)))
    return buffer.getvalue()


def archive_of(data):
    return {"digest": hashlib.sha256(data).hexdigest(), "size_bytes": len(data)}


def enter_container(monkeypatch, home, shared):
    """Gives this process the environment of a vLLM that sets no cache's variable."""
    variables = [cache.variable for cache in cache_folders.CACHES.values()]
    for name in (*variables, "XDG_CACHE_HOME", "TRITON_HOME", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    (home / "scratch").mkdir(parents=True, exist_ok=True)
    for name, value in {"HOME": home, "TMPDIR": home / "scratch", DIR_ENV: shared, "LOGNAME": "me"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("sys.argv", ["vllm", "serve"])
    monkeypatch.setattr(cache_files, "SPARE_BYTES", 0)


def put(path, data=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
