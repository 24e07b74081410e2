"""Fetches the siblings' archives for a new pod, until vLLM needs them."""

import asyncio
import contextlib
import fcntl
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from glowplug_agent.api.siblings import Donor
from glowplug_agent.api.status import Archive
from glowplug_agent.caches.annotation import read_siblings
from glowplug_agent.caches.download import BusyError, download
from glowplug_agent.caches.handshake import fetching_lock
from glowplug_plugin import cache_files
from glowplug_plugin.cache_files import CacheError, Failure, Fetched, Start

TICK_SECONDS = 0.1
# How long vLLM waits for the annotation, and then for a donor's next bytes.
PATIENCE_SECONDS = 5.0
# A donor that failed is asked again: a network policy may admit a new pod only after a moment, and the
# pull of vLLM's image may fill the network for a while.
_PASSING = ("DonorFailed", "TooSlow")
BUSY_SECONDS, RETRY_SECONDS = 0.5, 3.0

LATE = Failure(reason="TooSlow", detail="its archive had not come when vLLM went on")


@dataclass
class _Attempt:
    """When an archive may be asked for next, and whether vLLM should wait for that."""

    due: float = 0
    promising: bool = True
    was_slow: bool = False


class Fetcher:
    """Takes one base and every donor's learned archive. A restarted agent goes on from `Fetched`."""

    def __init__(self, folder: Path, siblings_file: Path | None, port: int) -> None:
        self._folder, self._siblings_file, self._port = folder, siblings_file, port
        self.fetched = Fetched.load(folder)
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        self._heard_at = time.monotonic()
        self._lock = fetching_lock(folder)
        self._hold_engine(not self.fetched.closed and siblings_file is not None)

    def close(self) -> None:
        self._lock.close()

    def _hold_engine(self, hold: bool) -> None:
        cache_files.try_lock(self._lock.fileno(), fcntl.LOCK_EX if hold else fcntl.LOCK_UN)

    async def run(self, engine_is_up: Callable[[], bool]) -> None:
        """Returns once the plugin has taken over, or vLLM has come up without it."""
        if self.fetched.closed:
            return
        self._remove_all_but_fetched()
        transfer: asyncio.Task[None] | None = None
        try:
            while True:
                wanted = self._wanted()
                if Start.load(self._folder).taken_by or engine_is_up():
                    break
                now = time.monotonic()
                if due := [each for each in wanted if not transfer and self._attempt(*each).due <= now]:
                    first = min(due, key=lambda each: self._attempt(*each).due)
                    transfer = asyncio.create_task(self._fetch(*first))
                expecting = self.fetched.share is None or any(self._attempt(*w).promising for w in wanted)
                self._hold_engine(expecting and now < self._heard_at + PATIENCE_SECONDS)
                if not transfer:
                    await asyncio.sleep(TICK_SECONDS)
                elif (await asyncio.wait([transfer], timeout=TICK_SECONDS))[0]:
                    transfer.result()
                    transfer = None
        finally:
            self._hold_engine(False)
            if transfer:
                transfer.cancel()
                await asyncio.wait([transfer])
        for donor, _ in wanted:
            self._failures().setdefault(donor.pod, LATE)
        self.fetched.closed = True
        self._save()
        if not Start.load(self._folder).taken_by:
            cache_files.remove_archives(self._folder, cache_files.FETCHED)

    def _remove_all_but_fetched(self) -> None:
        digests = [gift["digest"] for gift in self.fetched.archives]
        cache_files.remove_archives(self._folder, cache_files.FETCHED, keep=digests)

    def _attempt(self, donor: Donor, archive: Archive) -> _Attempt:
        return self._attempts.setdefault((donor.pod, archive.digest), _Attempt())

    def _failures(self) -> dict[str, Failure]:
        return self.fetched.learned_failures if self.fetched.archives else self.fetched.base_failures

    def _wanted(self) -> list[tuple[Donor, Archive]]:
        """Reads the annotation, and returns what is missing: any base, and after that all that is learned."""
        siblings, fetched = read_siblings(self._siblings_file), self.fetched
        if siblings and siblings.share != fetched.share:
            fetched.share, self._heard_at = siblings.share, time.monotonic()
            self._save()
        if fetched.archives and not fetched.share:
            fetched.archives = []
            self._save()
        donors = siblings.donors if siblings and siblings.share else []
        if not fetched.archives:
            return [(donor, donor.offer.base) for donor in donors]
        have = {gift["digest"] for gift in fetched.archives}
        for donor in donors:
            # Another donor may have given the same archive.
            if donor.offer.learned and donor.offer.learned.digest in have:
                fetched.learned_failures.pop(donor.pod, None)
        return [
            (d, d.offer.learned) for d in donors if d.offer.learned and d.offer.learned.digest not in have
        ]

    async def _fetch(self, donor: Donor, archive: Archive) -> None:
        fetched, attempt, failures = self.fetched, self._attempt(donor, archive), self._failures()
        began = time.monotonic()

        def on_data() -> None:
            attempt.promising, self._heard_at = not attempt.was_slow, time.monotonic()

        try:
            if (
                sum(gift["size_bytes"] for gift in fetched.archives) + archive.size_bytes
                > cache_files.MAX_BYTES
            ):
                size, limit = cache_files.mib(archive.size_bytes), cache_files.mib(cache_files.MAX_BYTES)
                raise CacheError("Refused", f"its {size} would be over the limit of {limit} for one pod")
            await download(donor, self._port, archive, self._folder, on_data)
        except CacheError as error:
            failures[donor.pod] = {"reason": error.reason, "detail": str(error)}
            attempt.promising = isinstance(error, BusyError)
            pause = BUSY_SECONDS if attempt.promising else RETRY_SECONDS
            attempt.due = time.monotonic() + pause if error.reason in _PASSING else math.inf
            attempt.was_slow |= error.reason == "TooSlow"
        else:
            failures.pop(donor.pod, None)
            fetched.archives.append(
                {"pod": donor.pod, "digest": archive.digest, "size_bytes": archive.size_bytes}
            )
            fetched.seconds = round(fetched.seconds + time.monotonic() - began, 3)
        self._save()

    def _save(self) -> None:
        # The plugin then sees no archive, and vLLM starts cold.
        with contextlib.suppress(OSError):
            self.fetched.save(self._folder)
