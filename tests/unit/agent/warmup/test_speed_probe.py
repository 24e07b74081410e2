"""The speed probe gives every engine the same work where it fits, and its figures are judged fairly."""

from dataclasses import replace

import pytest

from glowplug_agent.api.speed import Gate, Speed, Timing
from glowplug_agent.warmup.dialect import Dialect
from glowplug_agent.warmup.gate import judge
from glowplug_agent.warmup.needs import NotApplicableError
from glowplug_agent.warmup.speed import has_another_round
from glowplug_agent.warmup.speed_plan import parts, rehearsal
from tests.rigs.pretend_reports import rows_of
from tests.unit.agent.warmup.test_plan import GIB, LLAMA, with_limits

WHOLE = {"prefill": 1024, "decode": 16, "batch": 256}
SMALL = {"prefill": 64, "decode": 8, "batch": 8}
WHISPER = replace(LLAMA, tasks=("transcription",))
EMBEDDER = replace(LLAMA, tasks=("embed",))


@pytest.mark.parametrize(
    ("engine", "left_out", "sizes"),
    [
        (LLAMA, [], WHOLE),
        (with_limits(max_num_seqs=256, max_num_batched_tokens=512), [], WHOLE),
        (replace(LLAMA, cores=4), [], WHOLE),
        (with_limits(max_num_seqs=32), [], WHOLE | {"batch": 32}),
        (with_limits(max_queued_tokens=100), [], WHOLE | {"prefill": 100, "batch": 50}),
        (replace(LLAMA, room_bytes=GIB // 8), [], WHOLE | {"prefill": 512, "batch": 64}),
        (replace(LLAMA, max_model_len=12), [], {"prefill": 10, "batch": 256}),
        (replace(LLAMA, cpu=True), [], SMALL),
        (replace(LLAMA, measured=False), [], SMALL),
        (LLAMA, ["long-prompt", "full-batch"], {"decode": 16}),
        (EMBEDDER, [], {"prefill": 1024, "batch": 64}),
        (WHISPER, [], {"prefill": 5}),
    ],
)
def test_parts_have_fixed_sizes_as_far_as_the_engine_allows(engine, left_out, sizes):
    assert {part.name: part.size for part in parts(engine, left_out)} == sizes


@pytest.mark.parametrize(
    ("engine", "left_out"),
    [
        (replace(LLAMA, dialect=Dialect(encoder_only=True)), []),
        (replace(LLAMA, dialect=Dialect(completions=False, chat=None)), []),
        (replace(LLAMA, tasks=("token_embed",)), []),
        (EMBEDDER, ["long-prompt", "full-batch"]),
        (WHISPER, ["transcription"]),
    ],
)
def test_engine_that_no_part_fits_is_neither_timed_nor_rehearsed(engine, left_out):
    with pytest.raises(NotApplicableError):
        parts(engine, left_out)
    assert rehearsal(engine, left_out) == []


@pytest.mark.parametrize("completions", [True, False])
def test_each_route_gets_the_planned_sizes(completions):
    engine = replace(LLAMA, dialect=Dialect(completions=completions), sequences_per_request=100)
    [prefill], [decode], batch = (part.make() for part in parts(engine))
    assert {request.path.count("chat") for request in (prefill, decode, *batch)} == {int(not completions)}
    assert (prefill.body.get("truncate_prompt_tokens") or len(prefill.body["prompt"])) == 1024
    assert (decode.body["max_tokens"], decode.body["ignore_eos"]) == (16, True)
    assert [rows_of(request.body) for request in batch] == [100, 100, 56]


def test_speculating_engine_gets_answers_that_no_draft_guesses_under_other_names():
    prefill, *answering = parts(with_limits(speculative=True))
    assert [prefill.name, *(part.name for part in answering)] == [
        *("prefill", "speculative-decode", "speculative-batch")
    ]
    assert {(r.body["temperature"], r.body["seed"]) for part in answering for r in part.make()} == {(2, 1)}


def test_each_run_has_a_clip_that_vllm_has_not_heard():
    [part] = parts(WHISPER)
    assert part.make()[0].file != part.make()[0].file


def speed(device="H100", size=16, **seconds):
    return Speed(device=device, timings=[Timing(name=n, size=size, seconds=s) for n, s in seconds.items()])


def judged(own, serving, **gate):
    planned = [(each.name, each.size) for each in own.timings]
    return judge(own, planned, Gate(speeds=[speed("L4", decode=9), serving], **gate))


@pytest.mark.parametrize(
    ("old", "new", "limit", "too_slow"),
    [
        (0.020, 0.040, 30, True),
        (1.0, 1.31, 30, True),
        (1.0, 1.30, 30, False),
        (1.0, 0.5, 0, False),
        (0.002, 0.006, 30, False),
        (1.0, 15.0, None, False),
    ],
)
def test_a_part_is_too_slow_if_it_is_over_the_limit_and_beyond_timer_noise(old, new, limit, too_slow):
    own, serving = speed(prefill=1, decode=new), speed(prefill=1, decode=old)
    judgement = judged(own, serving, max_slowdown_percent=limit)
    assert (judgement.report.too_slow, judgement.slow) == (too_slow, ("decode",) * too_slow)
    assert judgement.report.slowdowns == {"prefill": 0, "decode": round(100 * (new / old - 1), 1)}


@pytest.mark.parametrize(
    ("rounds", "seconds", "on_a_gpu", "on_the_cpu"),
    [
        (7, 11, True, True),
        (8, 12, False, True),
        (3, 60, False, True),
        (1, 200, True, True),
        (2, 200, False, False),
    ],
)
def test_verdict_is_quick_on_a_gpu_and_outwaits_neighbours_on_the_cpu(rounds, seconds, on_a_gpu, on_the_cpu):
    assert [has_another_round(rounds, seconds, cpu=cpu) for cpu in (False, True)] == [on_a_gpu, on_the_cpu]


@pytest.mark.parametrize(("size", "seconds", "percent"), [(8, 0.25, 700), (128, 0.6, 20), (512, 1.5, -25)])
def test_batches_of_different_sizes_are_compared_by_their_rate(size, seconds, percent):
    judgement = judged(speed(size=size, batch=seconds), speed(size=256, batch=1), max_slowdown_percent=30)
    assert judgement.report.slowdowns == {"batch": percent}
    assert ("256 sequences in place of 8" in judgement.refusal) is (percent > 30)


def test_refusal_gives_the_figures_and_the_remedy():
    refusal = judged(speed(decode=1.5), speed(decode=0.5), max_slowdown_percent=30).refusal
    assert "decode took 1.50 s against 500 ms (200% slower)" in refusal
    assert "Revert the change, or raise `spec.rollout.maxSlowdownPercent`" in refusal


@pytest.mark.parametrize(
    ("own", "passed", "said"),
    [
        (
            speed("A100", decode=5),
            [],
            "this pod has A100, and the serving version has figures only for L4, H100",
        ),
        (speed("", decode=5), [], "does not tell this pod's GPU model"),
        (speed(size=8, decode=5), [], "decode, which the serving version did not run at this size"),
        (speed(decode=5), ["H100"], "decode 400% slower"),
    ],
)
def test_no_limit_holds_for_other_gpus_other_sizes_or_a_version_that_serves(own, passed, said):
    report = judged(own, speed(decode=1), max_slowdown_percent=30, passed=passed).report
    assert (report.too_slow, said in report.comparison) == (False, True)


def test_only_a_part_that_the_serving_version_timed_has_to_be_timed():
    gate = Gate(speeds=[speed(decode=1)], max_slowdown_percent=30)
    assert judge(speed(), [("decode", 16), ("batch", 16)], gate).untimed == ("decode",)
