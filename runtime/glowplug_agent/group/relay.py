"""A worker's end of the link: it passes its ranks' reports to the leader, and the leader's commands back."""

import asyncio
import collections
import contextlib
import logging
import secrets
import time

import aiohttp

from glowplug_agent.api import names
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.engine.plugin_reports import CoreReport, WorkerReport
from glowplug_agent.group import protocol
from glowplug_agent.group.nodes import Group
from glowplug_agent.group.protocol import Instruction, News, Standing

log = logging.getLogger("glowplug")

TICK_SECONDS = 0.5
# With no leader to ask, ranks that have taken no step for this long have no request left.
IDLE_SECONDS = 10.0


class Relay:
    """Links a node that has no API server to its leader. One that has its own is warmed by its own agent."""

    def __init__(self, group: Group, processes: EngineProcesses) -> None:
        self.group, self._processes = group, processes
        self._token = secrets.token_urlsafe(24)
        self.proof = protocol.proof_of(self._token)
        # The leader's last word, which outlasts a link. None until it has been heard.
        self.standing: Standing | None = None
        self.leaving = self._is_linked = False
        # The last report that the leader got of each process, by its id.
        self._sent: dict[str, object] = {}
        # The leader's recent commands: the number that each got here, and its own.
        self._numbers: collections.deque[tuple[int, int]] = collections.deque(maxlen=256)
        self._stepped: tuple[int | None, float] = None, 0.0

    @property
    def _reports(self) -> list[WorkerReport | CoreReport]:
        workers = self._processes.workers
        return [*workers, *self._processes.cores] if workers and all(w.headless for w in workers) else []

    def is_needed(self) -> bool:
        """Whether the leader may still have requests for this node's ranks."""
        if self.standing and (self._is_linked or not self.standing.serving):
            return self.standing.serving
        steps = sum(worker.steps for worker in self._processes.workers)
        if steps != self._stepped[0]:
            self._stepped = steps, time.monotonic()
        return time.monotonic() - self._stepped[1] < IDLE_SECONDS

    async def run(self) -> None:
        leader, problem = self.group.host(0), ""
        while True:
            if self._reports or self._sent:
                try:
                    await self._link()
                    problem = ""
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    # An error's own text may quote the token.
                    why = str(getattr(error, "status", "") or type(error).__name__)
                    if why != problem:
                        log.warning("Cannot join the agent of %s yet (%s).", leader, problem := why)
            await asyncio.sleep(TICK_SECONDS)

    async def _link(self) -> None:
        url = self.group.agents[0].with_path(names.GROUP_PATH).with_query(node=self.group.node)
        timeout = aiohttp.ClientTimeout(total=2 * protocol.CONNECT_SECONDS)
        async with (
            aiohttp.ClientSession(headers={protocol.TOKEN_HEADER: self._token}, timeout=timeout) as session,
            session.ws_connect(url, heartbeat=protocol.PING_SECONDS) as socket,
        ):
            log.info("Joined the agent of %s.", self.group.host(0))
            self._numbers.clear()
            self._sent = dict.fromkeys(self._sent)
            sending = asyncio.create_task(self._send_news(socket))
            try:
                async for message in socket:
                    if message.type is not aiohttp.WSMsgType.TEXT:
                        break
                    self._obey(Instruction.model_validate_json(message.data))
            finally:
                self._is_linked = False
                sending.cancel()

    def _obey(self, instruction: Instruction) -> None:
        if instruction.standing:
            self.standing, self._is_linked = instruction.standing, True
        if command := instruction.command:
            number = command.pop("number")
            self._numbers.append((self._processes.tell(**command), number))

    def _for_leader(self, report: WorkerReport | CoreReport) -> WorkerReport | CoreReport:
        answered = max((theirs for ours, theirs in self._numbers if ours <= report.answered), default=0)
        return report.model_copy(update={"answered": answered})

    async def _send_news(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                # Taken first, so that a report which comes during the send is not missed.
                changed = self._processes.next_change
                now = {report.id: report for report in self._reports}
                news = News(
                    reports=[self._for_leader(r) for r in now.values() if r is not self._sent.get(r.id)],
                    ended=[each for each in self._sent if each not in now],
                    leaving=self.leaving,
                )
                await socket.send_str(news.model_dump_json())
                self._sent = dict(now)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(TICK_SECONDS):
                        await changed.wait()
