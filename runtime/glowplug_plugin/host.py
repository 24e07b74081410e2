"""Host memory, of this process and of its container's control group, and the CPU's model and limit."""

import functools
import os
import time
from pathlib import Path
from typing import Any

# Version 1 writes "no limit" as a number near 2**63.
NO_LIMIT = 1 << 62


def sample(root: Path = Path("/")) -> dict[str, Any]:
    pages = int((root / "proc/self/statm").read_text().split()[1])
    return {"host_rss_bytes": pages * os.sysconf("SC_PAGE_SIZE"), "host": _container(root)}


def _container(root: Path) -> dict[str, int | None] | None:
    try:
        group, unified = _group(root)
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        limit = (group / ("memory.max" if unified else "memory.limit_in_bytes")).read_text().strip()
        # The kernel files shared memory under the page cache, but cannot take it back.
        parts = ("anon", "shmem") if unified else ("total_rss", "total_shmem")
        return {
            "used_bytes": sum(int(stat[part]) for part in parts),
            "limit_bytes": None if limit == "max" or int(limit) >= NO_LIMIT else int(limit),
        }
    except (OSError, KeyError, ValueError):
        return None


def cpu_limit(root: Path = Path("/")) -> float | None:
    """How many cores' worth of time the container may use, or None if that is not limited."""
    try:
        group, unified = _group(root, "cpu")
        files = ("cpu.max",) if unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
    except (OSError, KeyError, ValueError):
        return None
    return quota / period if quota > 0 else None


def cpu_model(root: Path = Path("/")) -> str:
    """The processor's name. An ARM kernel gives only the numbers of its maker and its design."""
    try:
        lines = (root / "proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except (OSError, ValueError):
        return ""
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    numbers = [f"{name} {fields[name]}" for name in ("CPU implementer", "CPU part") if name in fields]
    return fields.get("model name") or ", ".join(numbers)


@functools.cache
def _group(root: Path, controller: str = "memory") -> tuple[Path, bool]:
    """The group's folder, and whether it is of version 2."""
    lines = (line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines())
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    unified = controller not in paths
    mount = root / "sys/fs/cgroup" / ("" if unified else controller)
    group = mount / paths["" if unified else controller].lstrip("/")
    # Without a cgroup namespace the path is the host's, and the container's own group is what is mounted.
    return group if group.is_dir() else mount, unified


def uptime() -> float:
    """Seconds since the host booted, which is the clock of a process's start time."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
