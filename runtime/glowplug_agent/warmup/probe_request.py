"""The probe request: the smallest request that makes an idle worker take a step."""

import contextlib
from dataclasses import replace

from glowplug_agent.api.config import Warmup
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.status import EngineSummary
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.warmup.user_requests import load_requests


def probe_request_for(engine: EngineSummary, config: Warmup) -> Request | None:
    """Returns a built-in request for the model's task, or else the user's first, or else None."""
    model = engine.models[0]
    for task, smallest in requests.SMALLEST.items():
        if task in engine.tasks:
            return smallest(model)
    with contextlib.suppress(InputError, IndexError):
        own = load_requests(config)[0]
        return replace(own, body={"model": model, **own.body})
    return None


def cores_of(members: EngineProcesses) -> dict[int, int | None]:
    """Maps each local engine to its `X-data-parallel-rank`, which counts local ones. None if it is alone."""
    engines = sorted({worker.engine for worker in members.workers})
    return {engine: place if len(engines) > 1 else None for place, engine in enumerate(engines)}
