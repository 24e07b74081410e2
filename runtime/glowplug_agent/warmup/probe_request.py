"""The probe request: the smallest request that makes an idle worker take a step."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from glowplug_agent.api.config import Step, Warmup
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.status import EngineSummary
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup.dialect import Dialect, chat_forms
from glowplug_agent.warmup.user_plan import is_repeatable, may_work
from glowplug_agent.warmup.user_requests import load_requests


def smallest_requests(model: str, own: Sequence[Request], skip: Collection[Step] = ()) -> dict[str, Request]:
    """Maps each task to its smallest request, whose fallbacks are the other forms that a server may want."""
    smallest = requests.SMALLEST["generate"](model)
    completions = [dialect.fit_request(smallest) for dialect in Dialect().variants()]
    chats = [
        Dialect(completions=False, chat=form, sampling_mask=mask).fit_request(smallest)
        for mask in (False, True)
        for form in chat_forms(own)
    ]
    forms = {"generate": chats + completions if Step.COMPLETIONS in skip else completions + chats}
    forms |= {task: [make(model), make(model, [[0]])] for task, make in requests.POOLED.items()}
    forms["transcription"] = [requests.smallest_transcription(model)]
    return {task: request for task in forms if (request := requests.first_accepted(forms[task]))}


def probe_request_for(engine: EngineSummary, config: Warmup) -> Request | None:
    """Returns a built-in request for the model's task, or else one of the user's, or else None.

    It needs nothing that the warm-up found out, so it also serves an agent that has restarted since.
    """
    model, own = engine.models[0], []
    with contextlib.suppress(InputError):
        own = load_requests(config)
    built_in = smallest_requests(model, own, config.skip)
    forms = [built_in[task] for task in built_in if task in engine.tasks]
    if set(engine.tasks) & requests.SCORING_TASKS:
        forms += [requests.score(model), requests.rerank(model)]
    usable = [request for request in own if may_work(request) and (is_repeatable(request) or not forms)]
    if theirs := min(usable, key=lambda request: not request.generates, default=None):
        forms.append(replace(theirs, body={"model": model, **theirs.body}, expect=""))
    return requests.first_accepted(forms)


def cores_of(members: EngineProcesses) -> dict[int, int | None]:
    """Maps each engine that reports to its `X-data-parallel-rank`, or to None if it is alone."""
    engines = sorted({worker.engine for worker in members.workers})
    return {engine: place if len(engines) > 1 else None for place, engine in enumerate(engines)}
