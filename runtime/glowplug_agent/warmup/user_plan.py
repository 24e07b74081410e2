"""Plans the user's own requests: their groups, and which are sent only once. It does no I/O."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from glowplug_agent.engine import answers
from glowplug_agent.engine.http import Request, RequestError
from glowplug_agent.warmup.actions import Action, Together

USER_REQUESTS_AT_ONCE = 16
# The agent's container has 512 MiB. A request in flight holds its body as text, as bytes and in the
# connection's buffer, and a piece of its answer.
BYTES_IN_FLIGHT = 128 << 20
BODY_COPIES, CONNECTION_BYTES = 3, 96 << 10
# A file is sent in pieces of at most this size.
UPLOAD_PIECE_BYTES = 256 << 10

LOAD_ADAPTER, UNLOAD_ADAPTER = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
# vLLM's routes that change the server, and those that only answer. A route of the user's may be either.
_CHANGES = re.compile(
    r"/((v1/)?((un)?load|reset|start|stop|init|finish|update|scale|release|abort)_\w+"
    r"|collective_rpc|sleep|wake_up|pause|resume|checkpoint/\w+)"
)
_ANSWERS = re.compile(
    r".*/(completions|responses|messages|embed(dings)?|pooling|classify|score|generative_scoring|rerank"
    r"|generate|invocations|chat|batch|(de)?tokenize|count_tokens|(de)?render"
    r"|transcriptions|translations)"
)


def changes_state(request: Request) -> bool:
    return bool(_CHANGES.fullmatch(request.path))


def is_repeatable(request: Request) -> bool:
    """Whether sending it again is known to change nothing."""
    return not changes_state(request) and (request.generates or bool(_ANSWERS.fullmatch(request.path)))


def may_work(request: Request) -> bool:
    """Whether it may run the model. vLLM's routes that only tokenize or render do not."""
    return not (changes_state(request) or request.path.endswith(("tokenize", "count_tokens", "render")))


def was_done_before(request: Request, error: RequestError) -> bool:
    """Whether the error says that an earlier warm-up of this boot made the request's change."""
    if is_repeatable(request):
        return False
    if request.path == UNLOAD_ADAPTER:
        return error.status == 404 and "cannot be found" in str(error)
    return error.status == 409 or (error.status == 400 and "already" in str(error).lower())


def misplaced_expect(own: Sequence[Request]) -> str:
    """Returns a warning for an `expect` inside a body. It is no error, since a body may hold any field."""
    found = (each for each in own if isinstance(it := each.body.get("expect"), dict) and "contains" in it)
    request = next(found, None)
    return (
        f"{request.origin} has `expect` in its `body`, where it checks nothing. Move it out."
        if request
        else ""
    )


def adapters_after(own: Sequence[Request]) -> dict[str, str | None]:
    """Maps each adapter that the requests load to its path, or to None if they unload it in the end."""
    return {
        str(request.body.get("lora_name")): request.body.get("lora_path") if loads else None
        for request in own
        if (loads := request.path == LOAD_ADAPTER) or request.path == UNLOAD_ADAPTER
    }


def unchecked(own: Sequence[Request]) -> list[Request]:
    """The requests without their expectations, for a repeat, which may be on a pod that has served."""
    return [replace(request, expect="") if request.expect else request for request in own]


def _bytes_to_check(request: Request) -> int:
    """The memory that it takes to check one answer, which has `n` choices for each prompt."""
    if not request.expect:
        return 0
    prompts, each = request.body.get("prompt"), request.body.get("n")
    is_batch = isinstance(prompts, list) and not any(isinstance(item, int) for item in prompts[:1])
    choices = len(prompts) if is_batch and prompts else 1
    choices *= max(1, each) if isinstance(each, int) else 1
    return answers.SMALL_BYTES + choices * answers.bytes_per_choice(request.expect)


def grouped(own: Sequence[Request], model: str, admitted: int, cores: int) -> Iterator[Action]:
    """Yields the requests in order. One that changes the server goes alone, and once whatever its count.

    Copies of any other go together, as far as vLLM admits them and the agent's memory allows.
    """
    group: list[Request] = []
    held = 0
    for _, same in groupby(own):
        first, *others = same
        if changes_state(first):
            if group:
                yield Together(group)
            yield first
            group, held = [], 0
            continue
        upload = min(len(first.file.content), UPLOAD_PIECE_BYTES) if first.file else 0
        cost = cores * (BODY_COPIES * (len(json.dumps(first.body)) + upload) + CONNECTION_BYTES)
        cost += cores * _bytes_to_check(first)
        request = replace(first, body={"model": model, **first.body})
        for copy in range(1 + len(others)):
            most = admitted if copy else min(admitted, USER_REQUESTS_AT_ONCE)
            if group and (len(group) >= most or held + cost > BYTES_IN_FLIGHT):
                yield Together(group)
                group, held = [], 0
            group.append(request)
            held += cost
    if group:
        yield Together(group)
