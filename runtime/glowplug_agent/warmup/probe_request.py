"""An idle worker takes no steps. A nudge is the smallest request that makes it take one."""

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
    model = engine.models[0]
    for task, smallest in requests.SMALLEST.items():
        if task in engine.tasks:
            return smallest(model)
    with contextlib.suppress(InputError, IndexError):
        own = load_requests(config)[0]
        return replace(own, body={"model": model, **own.body})
    return None


def cores_of(members: EngineProcesses) -> dict[int, int | None]:
    """For each of this pod's data-parallel engines, what aims a request at it. vLLM counts the local ones."""
    engines = sorted({worker.engine for worker in members.workers})
    return {engine: place if len(engines) > 1 else None for place, engine in enumerate(engines)}
