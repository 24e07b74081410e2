"""The plan fits the engine."""

from dataclasses import replace

import pytest

from glowplug_agent.api.config import Step
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.plugin_reports import Limits
from glowplug_agent.warmup.actions import Batch, Beside, Together
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.plan import plan

GIB = 1 << 30
LIMITS = Limits(max_num_seqs=1024, max_num_batched_tokens=8192, vocab_size=128256)
LLAMA = Engine(
    "1", ("m", "alias"), (), ("generate",), 131072, LIMITS,
    tools=False, measured=True, token_id_kernels=True, room_bytes=7 * GIB, peak_bytes=2 * GIB,
)  # fmt: skip


def with_limits(engine=LLAMA, **limits):
    return replace(engine, limits=engine.limits.model_copy(update=limits))


def steps(engine, own=()):
    return {step.name: step for step in plan(engine, [], own)}


def requests(*planned):
    for action in (action for step in planned for action in step.actions):
        match action:
            case Request():
                yield action
            case Batch(_, bulk, beside):
                yield from filter(None, (bulk, beside))
            case Together(together):
                yield from together
            case Beside(running, beside):
                yield from (running, *beside)


def running(engine):
    return {name for name, step in steps(engine).items() if step.actions}


def test_steps_run_in_the_documented_order():
    assert [name for name in steps(LLAMA) if name != "requests"] == [
        step for step in Step if step != "recorded-kernels"
    ][:-3]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("embed", {"embeddings", "scoring", "prefill-sizes", "long-prompt", "full-batch"}),
        ("classify", {"classification", "scoring", "prefill-sizes", "long-prompt", "full-batch"}),
        ("token_classify", {"prefill-sizes", "long-prompt", "full-batch"}),
        ("token_embed", {"scoring"}),
        ("transcription", {"transcription", "translation", "speech-options", "full-batch"}),
        ("realtime", set()),
    ],
)
def test_model_that_does_not_generate_gets_only_what_it_can_do(task, expected):
    engine = replace(LLAMA, tasks=(task,))
    assert running(engine) == expected
    assert all(step.note for step in steps(engine).values() if not step.actions)
    assert not any(request.generates for request in requests(*steps(engine).values()))


def test_tools_and_images_are_sent_only_where_the_engine_takes_them():
    assert running(replace(with_limits(images=True), tools=True)) - running(LLAMA) == {"tool-calls", "images"}


def test_engine_with_no_tokenizer_gets_no_text():
    for request in requests(*steps(replace(LLAMA, tokenizer=False)).values()):
        assert isinstance(request.body["prompt"], list)
        assert "bad_words" not in request.body


@pytest.mark.parametrize(("length", "seqs", "logprobs"), [(8, 1, 0), (16, 2, 1), (64, 3, 5), (600, 300, 20)])
def test_no_request_passes_the_engines_limits(length, seqs, logprobs):
    engine = replace(
        with_limits(max_num_seqs=seqs, max_logprobs=logprobs, speculative=True),
        max_model_len=length,
        adapters=("a",),
    )
    planned = steps(engine).values()
    assert max(a.size for step in planned for a in step.actions if isinstance(a, Batch)) == seqs
    for body in (request.body for request in requests(*planned)):
        assert all(int(body.get(key, 0)) <= logprobs for key in ("top_logprobs", "prompt_logprobs"))
        assert body.get("logprobs") is True or body.get("logprobs", 0) <= logprobs
        assert body.get("n", 1) <= seqs
        if isinstance(prompt := body.get("prompt"), list):
            longest = max(map(len, prompt)) if isinstance(prompt[0], list) else len(prompt)
            assert longest + body["max_tokens"] <= length


def test_only_the_adapters_that_are_resident_are_used_and_in_their_order():
    step = steps(replace(with_limits(resident_adapters=2), adapters=("a", "b", "c")))["lora"]
    models = [request.body["model"] for request in requests(step)]
    assert models[0] == "b"
    assert set(models[1:]) == {"c"}
    assert "--max-cpu-loras" in step.note


@pytest.mark.parametrize("room", [GIB // 64, GIB // 2, 7 * GIB])
def test_prompt_logprobs_take_at_most_half_of_the_room(room):
    longest = max(
        len(r.body["prompt"]) for r in requests(steps(replace(LLAMA, room_bytes=room))["prompt-logprobs"])
    )
    assert 0 < longest * 128256 * 16 <= room / 2


def test_prompt_logprobs_are_skipped_when_nothing_is_free():
    step = steps(replace(LLAMA, room_bytes=1 << 20))["prompt-logprobs"]
    assert (step.actions, step.note[:26]) == ((), "Only 1 MiB of GPU memory i")


def test_steps_shrink_to_the_memory_that_is_there():
    planned = steps(replace(LLAMA, room_bytes=GIB // 2))
    assert planned["full-batch"].actions[0].size == 256
    assert "Only 256 of 1024 sequences" in planned["full-batch"].warning
    assert "needs 2.0 GiB of GPU memory and 512 MiB is free" in planned["full-batch"].warning
    assert not any("logprobs" in request.body for request in requests(planned["full-batch"]))
    assert sum(map(len, planned["long-prompt"].actions[0].body["prompt"])) == 2049


def test_top_k_is_never_sent_to_a_speculating_cpu_engine():
    def sends_it(engine):
        bodies = (request.body for request in requests(*steps(engine).values()))
        return any(body.get("top_k", 0) > 0 for body in bodies)

    assert sends_it(with_limits(speculative=True))
    assert not sends_it(replace(with_limits(speculative=True), cpu=True))


def test_several_long_prompts_fill_a_step_and_share_no_prefix():
    prompts = steps(replace(LLAMA, max_model_len=2048))["long-prompt"].actions[0].body["prompt"]
    assert sum(map(len, prompts)) > 8192
    assert len({prompt[0] for prompt in prompts}) == len(prompts)


def test_long_prompt_is_bounded_where_vllm_has_measured_no_peak():
    engine = replace(with_limits(max_num_seqs=8, hidden_size=4096), peak_bytes=0, room_bytes=GIB // 4)
    assert len(steps(engine)["long-prompt"].actions[0].body["prompt"][0]) == 2049


@pytest.mark.parametrize("limit", [{"max_queued_requests": 128}, {"max_queued_tokens": 256}])
def test_no_batch_passes_vllms_admission_limits(limit):
    planned = steps(replace(with_limits(**limit), cores=2)).values()
    assert max(a.size for step in planned for a in step.actions if isinstance(a, Batch)) == 64
    assert bool(list(planned)[-1].warning) == ("max_queued_tokens" in limit)


def test_users_requests_do_not_pass_the_admission_limit():
    own = [Request("/a", {}, f"line {n}") for n in range(10)] + [Request("/b", {}, "big")] * 9
    groups = steps(with_limits(max_queued_requests=8), own)["requests"].actions
    assert [len(group.requests) for group in groups] == [8, 8, 3]


def test_unlimited_logprobs_never_ask_for_the_whole_vocabulary():
    bodies = [request.body for request in requests(*steps(with_limits(max_logprobs=-1)).values())]
    assert {0, 512} <= {body["logprobs"] for body in bodies if "logprobs" in body} <= set(range(1025))


def test_copies_of_a_users_request_go_in_one_group():
    own = [Request("/a", {}, f"line {n}") for n in range(20)] + [Request("/b", {"model": "x"}, "big")] * 40
    groups = [group.requests for group in steps(LLAMA, own)["requests"].actions]
    assert [len(group) for group in groups] == [16, 44]
    assert {request.body["model"] for request in groups[1]} == {"m", "x"}


@pytest.mark.parametrize(("limit", "size"), [(1024, 200), (48, 48)])
def test_samplers_spot_checks_have_one_large_batch_with_both_top_p_and_top_k(limit, size):
    checks = steps(with_limits(max_num_seqs=limit))[Step.SAMPLER_KERNELS].spot_checks
    [large] = [action for action in checks if isinstance(action, Batch) and action.size > 2]
    assert large.size == size
    assert "top_p" in large.bulk.body
    assert "top_k" in large.beside.body
