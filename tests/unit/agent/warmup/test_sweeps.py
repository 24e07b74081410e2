"""A request from outside that joins a kernel sweep must not leave a variant cold."""

from contextlib import aclosing
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from glowplug_agent.engine.http import Address, Client, Request
from glowplug_agent.warmup import run, sender
from glowplug_plugin import vllm_hooks
from glowplug_plugin.channel import OWN_ID
from glowplug_plugin.worker_reporter import SharedBatches, Worker


def is_top_k_alone(body):
    return [body.get(name) for name in ("seed", "top_k", "top_p")] == [1, 40, 1] and not (
        body.get("stream") or isinstance(body["prompt"][0], list)
    )


def joined(pod, times):
    """An outsider shares the step of the top-k request, so many times. Returns those requests."""
    engine, seen = pod.new_engine(), []

    async def on_request(_, body):
        if is_top_k_alone(body):
            seen.append(body)
            for worker in engine.workers if len(seen) <= times else ():
                worker["shared_steps"] = worker.get("shared_steps", 0) + 1

    engine.on_request = on_request
    return seen


@pytest.mark.parametrize("times", [0, 1, 5])
async def test_batch_is_sent_until_it_has_a_step_to_itself(pod, times):
    seen = joined(pod, times)
    assert (await pod.warm()).warnings == []
    assert len(seen) == times + 1
    assert [do for do in pod.engine.commands if "watch" in do][-1] == "unwatch"


async def test_traffic_that_never_pauses_gives_ready_with_a_warning(pod):
    seen = joined(pod, 1000)
    status = await pod.warm()
    assert status.ready
    assert [sender.OUTSIDE_TRAFFIC in warning for warning in status.warnings] == [True]
    assert len(seen) == 1 + len(sender.ALONE_TOKENS)
    assert seen[-1]["max_tokens"] > 16


async def test_repeats_have_only_a_share_of_the_time_out(pod, monkeypatch):
    monkeypatch.setattr(run, "OUTSIDE_TRAFFIC_SHARE", 0)
    seen = joined(pod, 1)
    assert [sender.OUTSIDE_TRAFFIC in warning for warning in (await pod.warm()).warnings] == [True]
    assert len(seen) == 1


def test_only_a_step_of_both_kinds_of_request_is_shared():
    batches, ours = SharedBatches(), ["cmpl-glowplug-1-0", "0_cmpl-glowplug-2-0"]
    for batch in ([], ours, ["cmpl-9"] * 3, [*ours, "cmpl-glowplug-3-0", "chatcmpl-9"]):
        batches.step(batch)
    assert (batches.own_batch_since_mark, batches.shared_steps) == (2, 1)


def test_worker_reads_request_ids_only_while_it_is_told_to_watch():
    device = SimpleNamespace(device=SimpleNamespace(type="cpu"))
    worker = Worker(SimpleNamespace(**dict.fromkeys(vllm_hooks.STARTING, print), model_runner=device))
    counts = []
    for command in ("mark", "watch", "unwatch"):
        worker.obey({"do": command})
        worker._before_step({f"cmpl-{OWN_ID}1-0": 40, "cmpl-9": 1})
        counts.append((worker.report()["shared_steps"], worker.report()["tokens_since_mark"]))
    assert counts == [(0, 0), (1, 41), (1, 41)]


async def test_only_built_in_requests_are_marked_as_ours():
    ids = []

    async def answer(request):
        ids.append(request.headers.get("X-Request-Id", ""))
        return web.json_response({"usage": {"completion_tokens": 1}})

    app = web.Application()
    app.router.add_post("/v1/completions", answer)
    async with TestServer(app) as server, aclosing(Client(Address(str(server.make_url("")), ""))) as client:
        for origin in ("", "warmup.requests[0]"):
            await client.send(Request("/v1/completions", {"prompt": "a"}, origin))
    assert [OWN_ID in each for each in ids] == [True, False]
