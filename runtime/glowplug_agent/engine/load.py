"""Reads vLLM's queue and the use of its KV cache from its own metrics."""

import asyncio
import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from glowplug_agent.api.status import Load
from glowplug_agent.engine.discovery import Boots
from glowplug_agent.engine.http import Address, Client, RequestError
from glowplug_agent.engine.vllm_metrics import read_by_engine

# The most that a busy or hung engine delays /status.
ANSWER_SECONDS = 1.0
# However many ask, vLLM renders its metrics once in this time.
KEPT_SECONDS = 2.0
# A larger figure is no count, and would make the whole of /status unreadable to the command line.
_MAX_COUNT = 1 << 48


def _values(pages: Sequence[str], name: str, most: float) -> list[float]:
    """Returns a gauge's value for each engine core, or nothing if one is impossible."""
    found = {engine: each.value for page in pages for engine, each in read_by_engine(page, name).items()}
    return list(found.values()) if all(0 <= value <= most for value in found.values()) else []


def _are_one_size(labels: dict[str, str], cores: int) -> bool:
    """Whether the engine cores behind one API server have, on average, the cache that it reports for each.

    It repeats the first core's size for all, but `num_gpu_blocks` is their sum. The first core's concurrency
    is its blocks over the blocks of one request, which are a whole number.
    """
    of_one_request = int(labels["num_gpu_blocks"]) / cores / float(labels["kv_cache_max_concurrency"])
    return math.isclose(of_one_request, round(of_one_request))


def _cache_tokens(pages: Sequence[str]) -> int | None:
    """Returns the size that vLLM logs at its start. Blocks times block size is wrong for a hybrid model."""
    sizes: dict[str, int] = {}
    try:
        for page in pages:
            cores = read_by_engine(page, "vllm:cache_config_info")
            for engine, sample in cores.items():
                if len(cores) > 1 and not _are_one_size(sample.labels, len(cores)):
                    return None
                sizes[engine] = int(sample.labels["kv_cache_size_tokens"])
    except (KeyError, ValueError, ArithmeticError):
        # The label is "None" for a model with no KV cache, and an older vLLM lacks it.
        return None
    return total if 0 < (total := sum(sizes.values())) <= _MAX_COUNT else None


def load_of(pages: Sequence[str]) -> Load | None:
    """Adds up the `/metrics` pages of a pod's API servers. With `--disable-log-stats` they say nothing."""
    running = _values(pages, "vllm:num_requests_running", _MAX_COUNT)
    waiting = _values(pages, "vllm:num_requests_waiting", _MAX_COUNT)
    usage = _values(pages, "vllm:kv_cache_usage_perc", 1)
    load = Load(
        running=round(sum(running)) if running else None,
        waiting=round(sum(waiting)) if waiting else None,
        kv_cache_tokens=_cache_tokens(pages),
        kv_cache_usage=round(statistics.fmean(usage), 4) if usage else None,
    )
    return None if load == Load() else load


async def _ask(address: Address) -> Load | None:
    pages = []
    # A sum that lacks one server would mislead, so any failure gives no figures.
    with contextlib.suppress(RequestError, TimeoutError, ValueError):
        async with asyncio.timeout(ANSWER_SECONDS):
            for route in address.routes(None):
                async with contextlib.aclosing(Client(replace(address, url=route.url, core_urls=()))) as one:
                    pages.append(await one.get("/metrics"))
        return load_of(pages)
    return None


class LoadReader:
    """Asks vLLM on demand. Callers share one request, and its answer or its failure is kept briefly."""

    def __init__(self, boots: Boots) -> None:
        self._boots, self._asking = boots, asyncio.Lock()
        self._boot, self._read_at = "", -math.inf
        self._load: Load | None = None

    async def read(self) -> Load | None:
        async with self._asking:
            if (boot := self._boots.current()) is None or boot.headless:
                return None
            if boot.id != self._boot or time.monotonic() - self._read_at >= KEPT_SECONDS:
                self._load = await _ask(boot.address)
                self._boot, self._read_at = boot.id, time.monotonic()
            return self._load
