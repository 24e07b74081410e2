"""Has the plugin pack the pod's caches whenever they have grown, and knows what siblings may fetch."""

import hmac
import math
import time
import uuid
from pathlib import Path

from glowplug_agent.api.status import Offer
from glowplug_agent.caches.annotation import read_siblings
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_plugin import cache_files
from glowplug_plugin.cache_files import Offered, Packed

# Compiles come in bursts, and a kernel's record follows it within a second. A long burst is not waited out.
SETTLE_SECONDS, MAX_DELAY_SECONDS = 2.0, 30.0
# When a job that failed is given again, and when one with no answer counts as failed.
RETRY_SECONDS, JOB_SECONDS = 60.0, 300.0

NO_KEY = "No sibling can fetch this pod's caches until the operator gives it a key. Check that it runs."
NO_ANSWER = "Packing the caches did not finish. See vLLM's log, and check the pod's free disk."


class Offering:
    """The pod as a donor. The plugin keeps the offer in files, so it outlives the agent."""

    def __init__(self, folder: Path, siblings_file: Path | None, processes: EngineProcesses) -> None:
        self._folder, self._siblings_file, self._processes = folder, siblings_file, processes
        # The workers' compile count, as last seen and as last packed.
        self._seen: int | None = None
        self._packed: int | None = None
        self._changed_at = self._current_at = 0.0
        # The job that has no answer yet, and the worker that has it.
        self._job, self._job_by = "", ""
        self._asked_at = -math.inf
        self._asked_for: tuple[bool, list[str]] | None = None
        self._answer = Packed.load(folder)

    @property
    def _key(self) -> str:
        siblings = read_siblings(self._siblings_file)
        return siblings.key if siblings and siblings.share else ""

    @property
    def _shares(self) -> bool:
        """True without an annotation too: the offer also brings the caches back after a restart."""
        siblings = read_siblings(self._siblings_file)
        return siblings is None or siblings.share

    @property
    def offer(self) -> Offer | None:
        offered = Offered.load(self._folder)
        if offered.base and self._key:
            return Offer.model_validate({"base": offered.base, "learned": offered.learned})
        return None

    @property
    def problem(self) -> str:
        return (self._answer.problem or ("" if self._key else NO_KEY)) if self._shares else ""

    @property
    def disk_bytes(self) -> int:
        return self._answer.size_bytes

    def admits(self, authorization: str) -> bool:
        key = self._key
        given = authorization.encode(errors="replace")
        return bool(key) and hmac.compare_digest(given, f"Bearer {key}".encode())

    def path_of(self, digest: str) -> Path | None:
        if digest in Offered.load(self._folder).digests:
            return cache_files.archive_path(self._folder, cache_files.OFFERED, digest)
        return None

    def tick(self, *, warm: bool) -> None:
        """Asks for a new offer if one is due. A pod that does not share has its caches measured, once."""
        now, shares, workers = time.monotonic(), self._shares, self._processes.own_workers
        if not shares and (self._folder / Offered.FILE).exists():
            cache_files.withdraw_offer(self._folder)
        if self._job:
            self._collect(now)
        if self._job or not (warm and workers):
            return
        engine = (shares, [worker.id for worker in workers])
        compiles = sum(worker.compiles for worker in workers) if shares else 0
        if compiles != self._seen:
            self._seen, self._changed_at = compiles, now
        if compiles == self._packed:
            self._current_at = now
        quiet = now - self._changed_at >= SETTLE_SECONDS
        settled = quiet or now - self._current_at >= MAX_DELAY_SECONDS
        again = self._answer.failed and now - self._asked_at >= RETRY_SECONDS
        if engine != self._asked_for or (compiles != self._packed and settled) or again:
            self._job, self._job_by = uuid.uuid4().hex, workers[0].id
            self._asked_for, self._asked_at = engine, now
            # A record may trail its compile, so a count that has not settled is packed once more.
            self._packed, self._current_at = compiles if quiet or not shares else None, now
            self._processes.tell("pack", by=self._job_by, job=self._job, share=shares)

    def _collect(self, now: float) -> None:
        answer = Packed.load(self._folder)
        if answer.job == self._job:
            self._job, self._answer = "", answer
        elif all(worker.id != self._job_by for worker in self._processes.workers):
            self._job, self._asked_for = "", None
        elif now - self._asked_at > JOB_SECONDS:
            self._job, self._answer = "", Packed(problem=NO_ANSWER, failed=True)
