"""Makes each of the plugin's hooks raise, after its work, so that the hooks behind it are reached too."""

import os
from pathlib import Path

from glowplug_plugin import (
    arena,
    cache_watch,
    compiles,
    kernels,
    reporters,
    vllm_hooks,
    vllm_memory,
    vllm_server,
)

MARKS = Path(os.environ["SABOTAGE_MARKS"])
HOOKS = {
    vllm_server: ["on_server"],
    vllm_hooks: ["on_core", "on_worker", "on_start", "on_graphs", "on_step", "on_flush"],
    reporters.Server: ["__init__", "report"],
    reporters.Core: ["__init__", "_paused_or_resumed", "report"],
    reporters.Worker: ["__init__", "_ended", "_captured", "_before_step", "_flushed", "obey", "report"],
    arena.Arena: ["prepare", "lay"],
    compiles.Compiles: ["_install", "_finished"],
    compiles: ["_triton_record"],
    cache_watch.CacheWatch: ["start", "check"],
    vllm_memory: ["of_server", "of_core"],
    vllm_memory.WorkerCaches: ["before_sample", "after_sample"],
    kernels.Kernels: ["_begin"],
}


def sabotage(owner, name):
    original, mark = getattr(owner, name), f"{owner.__name__}.{name}"

    def raising(*args):
        result = original(*args)
        if name == "report" and not (MARKS / "fail-reports").exists():
            return result
        (MARKS / mark).touch()
        raise RuntimeError("sabotaged")

    setattr(owner, name, raising)
    return mark


(MARKS / "hooks").write_text(
    " ".join(sabotage(owner, name) for owner, names in HOOKS.items() for name in names)
)
