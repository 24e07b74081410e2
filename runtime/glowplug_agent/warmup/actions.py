"""What a plan is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowplug_agent.engine.http import Request


@dataclass(frozen=True)
class Together:
    """Requests sent at once."""

    requests: Sequence[Request]


@dataclass(frozen=True)
class Batch:
    """`size` sequences that the plugin must see in one step: one of `beside`, if given, and `bulk`."""

    size: int
    bulk: Request
    beside: Request | None = None


@dataclass(frozen=True)
class Beside:
    """Requests sent one by one, each sharing its step with a streamed one that keeps running."""

    running: Request
    requests: Sequence[Request]


Action = Request | Together | Batch | Beside


@dataclass(frozen=True)
class PlannedStep:
    name: str
    # With no actions, the step is skipped and `note` is the reason.
    actions: Sequence[Action] = ()
    note: str = ""
    warning: str = ""
    # A refusal fails a required step. Any other is skipped: what no user can ask for is not cold.
    required: bool = False
    # An error is only a warning. vLLM's parsers for these routes can trip over an answer of two tokens,
    # and that must not hold back a pod that serves everything else.
    tolerant: bool = False
    # Whether its code runs in the API server, so that each of several must get the requests.
    frontend: bool = False
    # A sweep of kernel variants. Each batch needs a step that holds nothing else. The verifying pass
    # leaves it out, since a kernel that was compiled once stays compiled.
    sweep: bool = False
    # Its batch was cut down to fit in GPU memory, as `warning` says.
    short_of_memory: bool = False
