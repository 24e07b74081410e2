"""Tells a hung engine from an idle or a busy one. `/health` stays 200 when the core or a worker hangs."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from glowplug_agent.engine.discovery import Boot
from glowplug_agent.engine.http import BUSY, Client, Request, RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup.probe_request import cores_of

# Shares of `hangSeconds`. Leaving the Service can be undone, so it comes long before the restart.
ASK_AT, LEAVE_AT = 1 / 8, 1 / 4
# Processes report once a second.
SILENT_SECONDS = 3.0
BUSY_SECONDS = 5.0


@dataclass
class _Spell:
    """A time in which an engine has taken no step."""

    steps: list[int]
    # When there was first a reason to expect one. Users who give up do not take that back.
    expected_since: float | None = None
    question: asyncio.Task[None] | None = None
    asked_at: float = 0.0


async def _ask(boot: Boot, nudge: Request, core: int | None) -> None:
    """Any answer shows life but that the queue is full, which a hung engine's soon is."""
    async with contextlib.aclosing(Client(boot.address)) as client:
        while True:
            try:
                await client.send(nudge, core)
            except RequestError as error:
                if error.status in BUSY:
                    await asyncio.sleep(BUSY_SECONDS)
                    continue
            return


class HangDetector:
    """Silence and counters only raise a doubt, since they may be the plugin's fault. A request settles it."""

    def __init__(self, members: EngineProcesses, limit: float) -> None:
        self._members, self._limit = members, limit
        self._spells: dict[int, _Spell] = {}

    def forget(self) -> None:
        for engine in list(self._spells):
            self._end(engine)

    def _end(self, engine: int) -> None:
        if (spell := self._spells.pop(engine, None)) and spell.question:
            spell.question.cancel()

    def share(self, boot: Boot, nudge: Request, *, suspect: bool) -> float:
        """How much of the limit has been used up. `suspect` is a doubt that comes from elsewhere."""
        members, now = self._members, time.monotonic()
        has_work = any(server.open for server in members.servers)
        expected = suspect or has_work or members.longest_silence > SILENT_SECONDS
        # The other API servers would keep the engines stepping.
        worst = max((server.stuck_seconds for server in members.servers), default=0) / self._limit
        for engine, core in cores_of(members).items():
            steps = [worker.steps for worker in members.workers if worker.engine == engine]
            spell = self._spells.get(engine)
            if spell is None or spell.steps != steps or (spell.question and spell.question.done()):
                self._end(engine)
                spell = self._spells[engine] = _Spell(steps)
            # A worker that has never counted a step has no hook to count them with.
            if spell.expected_since is None and expected and any(steps):
                spell.expected_since = now
            if spell.question:
                worst = max(worst, ASK_AT + (now - spell.asked_at) / self._limit)
            elif spell.expected_since is not None and now - spell.expected_since >= ASK_AT * self._limit:
                spell.question, spell.asked_at = asyncio.create_task(_ask(boot, nudge, core)), now
        return worst
