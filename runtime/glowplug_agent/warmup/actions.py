"""The parts of a plan: steps, and the actions that say how a step's requests are sent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from glowplug_agent.engine.http import Request, RequestError

# vLLM limits the prompts of one request, and parses them on its event loop.
PROMPTS_PER_REQUEST = 256


@dataclass(frozen=True)
class Together:
    """Requests sent at once."""

    requests: Sequence[Request]


@dataclass(frozen=True)
class Batch:
    """`size` sequences in one engine step: copies of `bulk`, and at most one other request, `beside`."""

    size: int
    bulk: Request
    beside: Request | None = None

    def requests(self, length: int, sequences_per_request: int) -> Iterator[Request]:
        """The copies of `bulk` in as few requests as the server takes, with answers of `length` tokens."""
        count, body = self.size - bool(self.beside), self.bulk.body
        most = min(PROMPTS_PER_REQUEST, sequences_per_request)
        for start in range(0, count, most):
            rows = min(most, count - start)
            # A chat has one prompt, but can ask for many answers.
            copies = {"prompt": [body["prompt"]] * rows} if "prompt" in body else {"n": rows}
            yield replace(self.bulk, body={**body, **copies, "max_tokens": length})


@dataclass(frozen=True)
class Beside:
    """Requests sent one by one, each sharing its engine step with the streamed request `running`."""

    running: Request
    requests: Sequence[Request]


@dataclass(frozen=True)
class Ladder:
    """Prompts of rising sizes in tokens, sent one size at a time. `ladder.py` sends it."""

    rungs: Sequence[Sequence[int]]
    # Makes the request that has a prompt of each given length.
    make: Callable[[Sequence[int]], "Action"] = field(repr=False)
    # The limits of one request. A size that is longer than one prompt can be is split.
    longest: int
    most_prompts: int
    most_tokens: int
    # The share of the warm-up's remaining time after which it stops.
    time_share: float
    # Whether a size is that of an engine step, and not of a context that takes many.
    one_step: bool = True


Action = Request | Together | Batch | Beside | Ladder


@dataclass(frozen=True)
class PlannedStep:
    """One warm-up step: its actions, and how to treat their errors."""

    name: str
    # With no actions, the step is skipped and `note` is the reason.
    actions: Sequence[Action] = ()
    note: str = ""
    warning: str = ""
    # If vLLM refuses a request, a required step fails. For other steps, `outcome` judges it.
    required: bool = False
    # An error is only a warning. vLLM's parsers for these routes can trip over an answer of two tokens,
    # and that must not hold back a pod that serves everything else.
    tolerant: bool = False
    # Whether its code runs in the API server, so that each of several must get the requests.
    frontend: bool = False
    # A sweep compiles each variant of a kernel, so its batches must hold no outside traffic. The verifying
    # pass leaves it out, since a kernel that was compiled once stays compiled.
    sweep: bool = False
    # What it still sends when the records hold all that it would find. None if that is everything.
    spot_checks: Sequence[Action] | None = None
    # Its batch was cut down to fit in GPU memory, as `warning` says.
    short_of_memory: bool = False
    # With no actions: what its route answered to every form of request.
    refusal: RequestError | None = None
