"""The hooks into vLLM's ways to start: with an API server for each rank, or with the Rust front end."""

import argparse
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from glowplug_plugin import safe_hooks, vllm_hooks, vllm_server

# Takes how a Rust front end listens, and the process whose end stops all of vLLM.
OnRust = Callable[[dict[str, Any], int], object]


def top_process() -> int:
    """The process to stop vLLM through. Several servers have a parent that outlives them."""
    parent = multiprocessing.parent_process()
    return (parent and parent.pid) or os.getpid()


def mark_ports(default_host: str | None) -> None:
    """Tells the servers of the multi-port mode how many they are. vLLM starts each as if it were alone."""

    def built(given: tuple[Any, ...], child: Any) -> None:
        os.environ[vllm_hooks.PORTS_ENV] = str(given[0].data_parallel_size_local)
        # Such a server binds its port before it loads plugins.
        child.host = child.host or default_host

    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.entrypoints.") and name.endswith(".dp_supervisor"):
            safe_hooks.watch(module, "_build_vllm_dp_server_args", returned=built)


def find_rust_parent(on_rust: OnRust) -> bool:
    """Calls back if this is the engine of `vllm-rs serve`, which runs it as `vllm serve --headless`."""
    for pid, words in _ancestors():
        if Path(words[0]).name == "vllm-rs" and "--headless" not in words:
            on_rust(_rust_listener(words), pid)
            return True
    return False


def _ancestors() -> Iterator[tuple[int, list[str]]]:
    """Yields each ancestor's id and command line, as far as they can be read."""
    pid = os.getppid()
    while pid:
        try:
            command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
            parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        except OSError:
            return
        yield pid, command.split("\0")
        pid = parent


def _rust_listener(words: Sequence[str]) -> dict[str, Any]:
    """Reads the flags that `vllm-rs serve` keeps to itself. The defaults are its own."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)

    def add(name: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*spellings, **options)

    add("host", default="127.0.0.1")
    add("port", type=int, default=8000)
    add("api-key", action="append")
    for name in ("uds", "ssl-certfile", "ssl-cert-reqs"):
        add(name)
    for name in ("data-parallel-rank", "data-parallel-start-rank"):
        add(name, type=int, default=0)
    args, _ = parser.parse_known_args(words[1:])
    return vllm_server.listener(args) | {
        "first_rank": args.data_parallel_rank or args.data_parallel_start_rank
    }


def on_rust_child(on_rust: OnRust) -> None:
    """Calls back when `vllm serve` has started the Rust front end, as VLLM_USE_RUST_FRONTEND has it do."""
    manager = getattr(sys.modules.get("vllm.v1.utils"), "RustFrontendProcessManager", None)
    if manager is None:
        return
    original = manager.__init__

    def started(given: dict[str, Any]) -> None:
        first_rank = given.get("engine_start_index", 0)
        on_rust(vllm_server.listener(given["args"]) | {"first_rank": first_rank}, top_process())

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        safe_hooks.attempt("Rust front end", started, kwargs)

    manager.__init__ = wrapped
