"""The agent's whole part in handing caches on: it fetches, then offers, and reports on both."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from glowplug_agent.api.status import Caches
from glowplug_agent.caches import handshake, report
from glowplug_agent.caches.fetcher import Fetcher
from glowplug_agent.caches.offer import Offering
from glowplug_agent.engine import startup
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_plugin import cache_files
from glowplug_plugin.cache_files import Fetched, Proved, Start

log = logging.getLogger("glowplug")

TICK_SECONDS = 0.25


@dataclass(frozen=True)
class EngineState:
    is_up: bool
    ready: bool
    # How long its warm-up took. None unless it is warm.
    warmup_seconds: float | None


class Exchange:
    """Make it before the plugin is installed: from then on vLLM waits for a transfer.

    Siblings listen on `port`, as this agent does. A failure here never stops the agent.
    """

    def __init__(
        self,
        shared: Path,
        siblings_file: Path | None,
        port: int,
        processes: EngineProcesses,
        *,
        observe_only: bool,
    ) -> None:
        self._folder, self._processes = shared / cache_files.SUBDIR, processes
        self._alone = "Off" if observe_only else "" if siblings_file else "Standalone"
        siblings_file = None if self._alone else siblings_file
        self.offering = Offering(self._folder, siblings_file, processes)
        self._fetcher: Fetcher | None = None
        self._folder_problem = ""
        try:
            handshake.prepare(self._folder)
            self._fetcher = Fetcher(self._folder, siblings_file, port)
        except OSError as error:
            self._folder_problem = f"The agent cannot use {self._folder} ({error.strerror})."

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()

    @property
    def plugin_has_run(self) -> bool:
        return bool(Start.load(self._folder).id)

    @property
    def holds_engine(self) -> bool:
        """Whether vLLM is waiting for the caches, or unpacking them."""
        return Start.load(self._folder).state in ("waiting", "unpacking")

    def status(self, engine: EngineState) -> Caches:
        warmup = engine.warmup_seconds
        facts = report.Facts(
            self._fetcher.fetched if self._fetcher else Fetched(closed=True),
            Start.load(self._folder),
            self._processes.own_workers,
            self._alone,
            self._folder_problem,
            None if warmup is None else startup.seconds_to_warm(self._processes, warmup),
            self.offering.disk_bytes,
        )
        caches = report.caches_of(facts)
        caches.offer = self.offering.offer
        caches.offer_problem = "" if warmup is None else self.offering.problem
        return caches

    async def run(self, engine: Callable[[], EngineState]) -> None:
        if self._fetcher:
            await self._fetcher.run(lambda: engine().is_up)
        # The starts that were last logged and last seen Ready. One without the plugin has an empty id.
        logged = proved = None
        while True:
            state, start = engine(), Start.load(self._folder)
            if state.is_up and start.id != logged and (caches := self.status(state)).source != "Pending":
                logged = start.id
                log.info("Caches: %s", caches.message)
                # In case a transfer ended just as the plugin took over.
                cache_files.remove_archives(self._folder, cache_files.FETCHED)
            if state.ready and start.id and start.id != proved:
                with contextlib.suppress(OSError):
                    Proved(start.id).save(self._folder)
                    proved = start.id
            self.offering.tick(warm=state.warmup_seconds is not None and bool(start.id))
            await asyncio.sleep(TICK_SECONDS)
