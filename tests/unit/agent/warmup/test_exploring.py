"""The ladders and `verify` reach kernels that depend on a step's size, and say what they found."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiohttp import web

from glowplug_agent.engine.http import Request
from glowplug_agent.warmup import explore, ladder, prefills, run
from glowplug_agent.warmup.actions import Batch, Beside, Ladder, Together
from tests.rigs.pretend_reports import LIMITS
from tests.unit.agent.warmup.test_plan import LLAMA, steps, with_limits

# The token counts for which vLLM has tuned a MoE kernel on the H100. It takes the nearest.
TUNED = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def moe_variant(tokens, experts=128, chosen=8):
    padded = tokens * chosen + experts * 63
    return min(TUNED, key=lambda key: abs(key - tokens)), tokens * chosen % 16 == 0, padded % 16 == 0


def lengths_of(body):
    prompt = body.get("prompt")
    if not isinstance(prompt, list):
        return [4]
    return list(map(len, prompt)) if isinstance(prompt[0], list) else [len(prompt)]


def moe(pod, tokens=500, **shape):
    """An engine that compiles a kernel for each variant. Returns the set of those that it has."""
    engine, known = pod.new_engine(limits=LIMITS | {"max_num_batched_tokens": tokens}), set()
    [worker] = engine.workers

    async def compile_if_new(_, body):
        if (variant := moe_variant(min(tokens, sum(lengths_of(body))), **shape)) not in known:
            known.add(variant)
            latest = {"number": len(known), "name": f"fused_moe_kernel(M={variant[0]})", "seconds": 1}
            worker.update(compiles=len(known), recent_compiles=[latest])

    engine.on_request = compile_if_new
    return known


def step_of(status, name):
    return next(step for step in status.warmup.steps if step.name == name)


@pytest.mark.parametrize(("experts", "chosen"), [(128, 8), (8, 2), (60, 4), (64, 6)])
async def test_ladder_leaves_verify_nothing_to_find(pod, experts, chosen):
    known = moe(pod, experts=experts, chosen=chosen)
    verify = step_of(await pod.warm(), "verify")
    assert known == {moe_variant(tokens, experts, chosen) for tokens in range(1, 501)}
    assert (verify.compiles, verify.detail[:39]) == (0, "One pass of new traffic found nothing. ")


async def test_verify_finds_what_a_skipped_ladder_left_cold_and_names_it(pod):
    known = moe(pod)
    status = await pod.warm(skip=["prefill-sizes"])
    verify = step_of(status, "verify")
    assert known == set(map(moe_variant, range(1, 501)))
    assert (status.warnings, verify.compiles > 8) == ([], True)
    assert f"found {verify.compiles} cold kernels (fused_moe_kernel), and" in verify.detail
    assert "then nothing in 3 passes" in verify.detail


async def test_finds_that_never_end_are_a_warning_and_no_later_pod_trusts_the_search(pod):
    async def compile_when_exploring(_, body):
        pod.engine.workers[0]["compiles"] += body["cache_salt"].startswith("glowplug-")

    pod.new_engine().on_request = compile_when_exploring
    [warning] = (await pod.warm(skip=["full-context"])).warnings
    assert "was still finding some on rank 0" in warning
    assert "swept" not in pod.engine.commands[pod.engine.commands.index("arena") :]


async def test_exploring_ends_with_its_share_of_the_time_out(pod, monkeypatch):
    monkeypatch.setattr(run, "EXPLORING_SHARE", 0.3 / 900)

    async def hang_when_exploring(_, body):
        if body["cache_salt"] == "glowplug-1":
            await asyncio.Event().wait()

    pod.new_engine().on_request = hang_when_exploring
    verify = step_of(await pod.warm(), "verify")
    assert (verify.outcome, verify.detail[:28]) == ("Passed", "New traffic ran out of time,")


@pytest.mark.parametrize(("compiler", "outcome"), [("DeepGEMM", "Passed"), ("FlashInfer", "Warning")])
async def test_compiler_that_cannot_be_seen_is_named(pod, compiler, outcome):
    pod.new_engine().workers[0]["unseen_compilers"] = [compiler]
    verify = step_of(await pod.warm(), "verify")
    assert (verify.outcome, f"sees only the files that {compiler} writes" in verify.detail) == (outcome, True)


async def test_pass_that_mostly_fails_proves_nothing(pod):
    async def fail_after_the_arena(*_):
        is_exploring = pod.engine.workers[0]["arenas"] and pod.engine.commands.count("watch") > (
            pod.engine.commands.count("unwatch")
        )
        return web.Response(status=500) if is_exploring else None

    pod.new_engine().on_request = fail_after_the_arena
    [warning] = (await pod.warm()).warnings
    assert "Most of the new traffic failed" in warning
    assert "swept" not in pod.engine.commands[pod.engine.commands.index("arena") :]


async def test_refused_pair_of_options_is_counted_and_is_no_warning(pod):
    async def refuse(_, body):
        return web.Response(status=400) if {"min_p", "logit_bias"} <= body.keys() else None

    pod.new_engine().on_request = refuse
    status = await pod.warm()
    assert (status.warnings, "vLLM refused or failed" in step_of(status, "verify").detail) == ([], True)


async def restart_with_notes(pod, on_request=None, **warmup):
    names, obey = [], pod.new_engine()._obey

    def keep(process, command):
        names.extend([command["name"]] if command["do"] == "swept" else [])
        obey(process, command)

    pod.engine._obey, pod.engine.on_request = keep, on_request
    first = await pod.warm(**warmup)
    await pod.engine.stop()
    await pod.reaches("Starting")
    pod.new_engine().workers[0]["records"] = {"covered": names}
    return first


async def test_later_start_sends_only_samples(pod):
    first = await restart_with_notes(pod)
    await pod.engine.start()
    later = await pod.reaches("Warm")
    for name in ("prefill-sizes", "full-context", "verify"):
        assert step_of(later, name).requests < step_of(first, name).requests / 3
    assert step_of(later, "verify").detail.startswith("An earlier warm-up explored")


@pytest.mark.parametrize(("lasting", "skip", "batches"), [(0, [], 1), (2 << 20, [], 2), (0, ["verify"], 1)])
async def test_later_start_sends_the_full_batch_once_if_it_left_no_buffer(pod, lasting, skip, batches):
    def is_full(body):
        return len(lengths_of(body)) == 7 and "seed" not in body and lengths_of(body)[0] == 2

    async def keep_a_buffer(_, body):
        pod.engine.workers[0]["sample"]["allocator"]["allocated_bytes"] += lasting * is_full(body)

    await restart_with_notes(pod, keep_a_buffer, skip=skip)
    await pod.engine.start()
    await pod.reaches("Warm")
    assert sum(is_full(body) for _, body in pod.engine.requests) == batches


async def test_later_start_explores_after_all_if_its_sample_finds_something(pod):
    first = await restart_with_notes(pod)
    [worker] = pod.engine.workers

    async def compile_once_after_the_arena(*_):
        worker["compiles"] = worker["arenas"]

    pod.engine.on_request = compile_once_after_the_arena
    await pod.engine.start()
    verify = step_of(await pod.reaches("Warm"), "verify")
    assert "found 1 cold kernel, and" in verify.detail
    assert verify.requests > step_of(first, "verify").requests


def requests_of(actions):
    for action in actions:
        match action:
            case Request():
                yield action
            case Batch(_, bulk, beside):
                yield from (bulk, beside)
            case Together(together):
                yield from together
            case Beside(running, others):
                yield from (running, *others)
            case Ladder():
                parts = (ladder.split(size, action.longest, 0) for rung in action.rungs for size in rung)
                yield from requests_of(map(action.make, parts))


def bodies(engine, seed=1, left_out=()):
    return [request.body for request in requests_of(explore.traffic(engine, seed, left_out))]


def test_a_seed_gives_the_same_pass_and_another_seed_another():
    assert bodies(LLAMA) == bodies(LLAMA) != bodies(LLAMA, 2)


def test_pass_has_sizes_prefixes_and_pairs_that_the_plan_has_not():
    engine = with_limits(thinking=True)
    planned = [
        r.body for step in steps(engine).values() for r in requests_of(filter(None, step.actions)) if r
    ]
    explored = bodies(engine)
    assert len({sum(lengths_of(b)) for b in explored} - {sum(lengths_of(b)) for b in planned}) > 30
    for pair in ({"thinking_token_budget", "bad_words"}, {"response_format", "logit_bias"}):
        assert [any(pair <= body.keys() for body in sent) for sent in (planned, explored)] == [False, True]
    first, later = [body["prompt"] for body in explored if "cache_salt" in body][-2:]
    assert all(prompt[: len(first)] == first for prompt in later)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("length", "seqs", "logprobs"), [(8, 1, 0), (16, 2, 1), (64, 3, 5), (600, 300, 20)])
def test_no_pass_goes_past_the_engines_limits(seed, length, seqs, logprobs):
    limits = {"max_num_seqs": seqs, "max_logprobs": logprobs, "max_queued_tokens": 4000, "speculative": True}
    for body in bodies(replace(with_limits(**limits), max_model_len=length, cpu=seed == 5), seed):
        assert max(lengths_of(body)) + body["max_tokens"] <= length
        assert len(lengths_of(body)) * body.get("n", 1) <= seqs
        assert sum(lengths_of(body)) <= 4000
        assert max(body.get("logprobs", 0), body.get("prompt_logprobs", 0)) <= logprobs
        assert seed < 5 or body["top_k"] == -1


@pytest.mark.parametrize("seed", range(1, 5))
def test_no_pass_has_more_tokens_in_flight_than_fit_in_memory(seed):
    def most(engine):
        return max(sum(lengths_of(body)) for body in bodies(engine, seed))

    assert most(replace(LLAMA, room_bytes=LLAMA.peak_bytes // 2)) <= 4096 < most(LLAMA)


def test_pass_leaves_out_what_the_user_skipped():
    engine, skipped = (
        replace(LLAMA, adapters=("a",)),
        ["json-schema", "long-prompt", "lora", "prompt-logprobs"],
    )

    def kinds(sent):
        options = {key for body in sent for key in body} & {"response_format", "prompt_logprobs"}
        return options, {body["model"] for body in sent}, max(max(lengths_of(body)) for body in sent) > 200

    assert kinds(bodies(engine)) == ({"response_format", "prompt_logprobs"}, {"m", "a"}, True)
    assert kinds(bodies(engine, left_out=skipped)) == (set(), {"m"}, False)


def test_engine_with_lora_and_no_adapter_gets_a_tagged_ladder():
    def tags(engine):
        return {request.tag for request in requests_of(steps(engine)["prefill-sizes"].actions)}

    later = replace(LLAMA, warms_absent_adapters=True)
    assert (tags(LLAMA), tags(later), tags(replace(later, tasks=("embed",)))) == (
        {""},
        *[{"", "adapter-"}] * 2,
    )


def test_context_doubles_up_to_the_models_length():
    [action] = steps(LLAMA)["full-context"].actions
    assert action.rungs == [[16383], [32767], [65535], [131070]]
    assert not steps(replace(LLAMA, max_model_len=8192))["full-context"].actions


class Scheduler:
    """Starts the first prompt alone, and cuts any prompt into chunks of `chunk`. Time passes by tokens."""

    def __init__(self, monkeypatch, chunk=1 << 30):
        self.workers, self._chunk = [SimpleNamespace(compiles=0, tokens_since_mark=0)], chunk
        self.steps, self.now = set(), 0
        monkeypatch.setattr(ladder, "time", SimpleNamespace(monotonic=lambda: self.now))

    async def command(self, _):
        self.workers[0].tokens_since_mark = 0

    async def refresh(self):
        return self.workers

    async def act(self, request):
        first, *rest = (min(length, self._chunk) for length in lengths_of(request.body))
        self.steps |= {first, sum(rest)}
        self.now += sum(lengths_of(request.body)) / 1000
        self.workers[0].tokens_since_mark = max(first, sum(rest))

    def climb(self, action, seconds=1e9):
        return ladder.Climber(self, self.act).climb(action, seconds)


@pytest.mark.parametrize(("length", "chunk"), [(131072, 1 << 30), (2048, 1 << 30), (131072, 544)])
async def test_each_size_runs_as_one_step_however_the_scheduler_cuts_prompts(monkeypatch, length, chunk):
    [action] = prefills.prefill_sizes(replace(LLAMA, max_model_len=length)).actions
    scheduler = Scheduler(monkeypatch, chunk)
    assert await scheduler.climb(action) == 8192
    assert scheduler.steps >= {size for rung in action.rungs for size in rung}


async def test_ladder_stops_before_a_rung_that_would_not_end_in_time(monkeypatch):
    [action] = prefills.full_context(LLAMA).actions
    scheduler = Scheduler(monkeypatch)
    assert await scheduler.climb(action, 120) == 32767
    assert scheduler.now < 120
