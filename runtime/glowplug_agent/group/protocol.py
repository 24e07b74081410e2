"""What the agents of a group send each other, over a WebSocket that each worker opens to the leader.

They share no secret, so an agent is known by its address alone. A worker takes commands only from the
leader's address, which it has called itself. It presents a random token, and the leader calls back the
address of the node that it claims to be, which must answer with that token's digest.
"""

import hashlib
from typing import Annotated, Any

from pydantic import BaseModel, Field

from glowplug_agent.api.status import Sample
from glowplug_agent.engine.plugin_reports import CoreReport, WorkerReport

TOKEN_HEADER = "X-Glowplug-Token"
# aiohttp pings this often, and closes a link whose other end does not answer.
PING_SECONDS = 10.0
CONNECT_SECONDS = 3.0


def proof_of(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class News(BaseModel):
    """From a worker, at least once a second. No API server's report is taken: it names an address to call."""

    # Those that have changed, and the ids of the processes that have ended.
    reports: list[Annotated[WorkerReport | CoreReport, Field(discriminator="role")]] = []
    ended: list[str] = []
    # Its pod is being stopped, and waits for the leader to drain.
    leaving: bool = False


class Standing(BaseModel):
    """What the leader knows of the group, and of one worker's ranks."""

    ready: bool = False
    # Whether requests may still need the worker's ranks.
    serving: bool = False
    # From the end of the ranks' own start to the end of the warm-up. None unless the group is warm.
    warmup_seconds: float | None = None
    # These are as in the leader's record of the warm-up.
    baselines: dict[str, Sample] = {}
    first_baselines: dict[str, Sample] = {}
    compiles: dict[str, int] = {}


class Instruction(BaseModel):
    """From the leader: a command for the worker's vLLM processes, or a change in the standing."""

    command: dict[str, Any] | None = None
    standing: Standing | None = None
