"""A sweep is cut short only if every worker has loaded all that it needs, and its spot checks agree."""

import asyncio

import pytest

from glowplug_agent.api.config import AgentConfig, Warmup
from glowplug_agent.warmup.records import sweeps_to_build_ahead

SWEEP = "logprob-token-ids"


def new_engine(pod, covered=((), ())):
    engine = pod.new_engine(ranks=2, token_id_requests=True)
    for worker, names in zip(engine.workers, covered, strict=True):
        worker |= {"token_id_kernels": True, "records": {"covered": list(names)}}
    engine.received, obey = [], engine._obey

    def keep(process, command):
        engine.received += [command] * (process is engine.server)
        obey(process, command)

    engine._obey = keep
    return engine


def step_of(status, name):
    return next(step for step in status.warmup.steps if step.name == name)


def swept(engine):
    return [each["name"] for each in engine.received if each["do"] == "swept" and SWEEP in each["name"]]


async def restart(pod, covered, on_request=None, world_size=2, **settings):
    await pod.engine.stop()
    await pod.reaches("Starting")
    engine = new_engine(pod, covered)
    engine.on_request, engine.settings["limits"] = on_request, engine.settings["limits"] | settings
    engine.settings["world_size"] = world_size
    await engine.start()
    return step_of(await pod.reaches("Warm"), SWEEP)


@pytest.fixture
async def first(pod):
    """The name under which a first start noted its sweep, and how many requests that sent."""
    engine = new_engine(pod)
    requests = step_of(await pod.warm(), SWEEP).requests
    assert requests > 30
    [name] = swept(engine)
    return name, requests


async def test_covered_sweep_sends_only_its_spot_checks(pod, first):
    step = await restart(pod, [[first[0]]] * 2)
    assert (step.outcome, step.requests, swept(pod.engine)) == ("Passed", 3, [])
    assert "loaded from records" in step.detail


async def test_sweep_runs_whole_if_one_rank_lacks_a_kernel(pod, first):
    assert (await restart(pod, [[first[0]], []])).requests == first[1]


async def test_sweep_runs_whole_if_some_ranks_are_on_another_node(pod, first):
    assert (await restart(pod, [[first[0]]] * 2, world_size=4)).requests == first[1]


async def test_sweep_runs_whole_if_it_has_grown_since_it_was_noted(pod, first):
    assert (await restart(pod, [[first[0]]] * 2, max_logprobs=3)).requests > first[1]


async def test_sweep_runs_whole_if_a_spot_check_compiles(pod, first):
    async def compile_once(_, body):
        if "logprob_token_ids" in body:
            pod.engine.workers[1]["compiles"] = 1

    step = await restart(pod, [[first[0]]] * 2, compile_once)
    assert (step.requests, step.detail, swept(pod.engine)) == (first[1] + 3, "", [first[0]])


async def test_sweep_that_outside_traffic_spoilt_is_not_noted(pod):
    engine = new_engine(pod)

    async def share(_, body):
        engine.workers[0]["shared_steps"] = len(engine.requests) * ("logprob_token_ids" in body)

    engine.on_request = share
    assert step_of(await pod.warm(), SWEEP).outcome == "Warning"
    assert swept(engine) == []


async def test_warm_up_waits_while_a_worker_loads(pod):
    engine = new_engine(pod)
    engine.workers[1]["records"] = {"loading": True}
    for worker in engine.workers:
        worker["kernels"] = {"recorded": 7, "dropped": 1}
    await pod.start_agent()
    await engine.start()
    await pod.until(lambda: engine.commands.count("load") == 2)
    await pod.agent.members.refresh()
    assert [path for path, _ in engine.requests][-1] == "/v1/chat/completions"
    assert pod.agent.warmup.progress.step.name == "recorded-kernels"
    engine.workers[1]["records"] = {}
    engine.report()
    step = step_of(await pod.reaches("Warm"), "recorded-kernels")
    assert (step.outcome, step.detail[:16]) == ("Passed", "Loaded 7 kernels")
    assert "1 records were damaged" in step.detail


@pytest.mark.parametrize("on_the_gpu", [False, True])
async def test_records_that_killed_vllm_are_left_out_of_its_next_start(pod, on_the_gpu):
    engine, stuck = new_engine(pod), []
    engine.workers[0] |= {"records": {"loading": not on_the_gpu}, "kernels": {"recorded": 1}}

    async def hang(*_):
        if "place" in engine.commands:
            stuck.append(True)
            await asyncio.Event().wait()

    engine.on_request = hang
    await pod.start_agent()
    await engine.start()
    await pod.until(lambda: stuck if on_the_gpu else engine.commands.count("load") == 2)
    await engine.stop()
    await pod.reaches("Failed")
    await new_engine(pod).start()
    assert step_of(await pod.reaches("Warm"), "recorded-kernels").outcome == "Warning"
    assert "load" not in pod.engine.commands


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AgentConfig(), ["sampler-kernels", SWEEP]),
        (AgentConfig(warmup=Warmup(skip=[SWEEP])), ["sampler-kernels"]),
        (AgentConfig(warmup=Warmup(skip=["recorded-kernels"])), None),
        (AgentConfig(observe_only=True), None),
    ],
)
def test_only_kernels_that_a_sweep_will_need_are_built_ahead(config, expected):
    assert sweeps_to_build_ahead(config) == expected
