"""Stand-in agents: one socket that answers on an address for each pod. Every tenth never answers."""

import asyncio
import ipaddress
import itertools
import subprocess
import time

from glowplug_agent.api.names import PORT
from glowplug_agent.api.status import Outcome, StepReport, WarmupReport
from tests.unit.operator.fleet import report

# Not loopback, which an EndpointSlice may not hold.
NETWORK = ipaddress.ip_network("10.250.0.0/16")
STEPS = 25


class Agents:
    def __init__(self) -> None:
        self._answers: dict[str, bytes | None] = {}
        self._reads: dict[str, list[float]] = {}

    async def start(self) -> None:
        route = ["ip", "route", "add", "local", str(NETWORK), "dev", "lo"]
        await asyncio.to_thread(subprocess.run, route, check=True)
        self._server = await asyncio.start_server(self._serve, "0.0.0.0", PORT, backlog=1024)

    def add(self, pod_uid: str) -> str:
        number = len(self._answers) + 1
        steps = [StepReport(name=f"step-{step}", outcome=Outcome.PASSED) for step in range(STEPS)]
        status = report(pod_uid=pod_uid, warmup=WarmupReport(steps=steps))
        body = status.model_dump_json().encode()
        answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        address = str(NETWORK[number])
        self._answers[address], self._reads[address] = answer if number % 10 else None, []
        return address

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        address = writer.get_extra_info("sockname")[0]
        try:
            await reader.readuntil(b"\r\n\r\n")
            self._reads[address].append(time.monotonic())
            if answer := self._answers[address]:
                writer.write(answer)
            else:
                await reader.read()
        # Python 3.11 prints a traceback for each handler that is cancelled at the end.
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    def longest_gaps(self, start: float, end: float) -> list[float]:
        """For each agent, the longest that it went unread between the two times."""
        moments = ([start, *(at for at in reads if start < at < end), end] for reads in self._reads.values())
        return [max(later - earlier for earlier, later in itertools.pairwise(each)) for each in moments]
