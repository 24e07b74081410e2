"""A warm-up that fails or falls short says where, with the figures and the remedy."""

import asyncio
import os

import pytest
from aiohttp import web

from glowplug_agent.api import names
from glowplug_agent.lifecycle import agent

MIB = 1 << 20


def answering(path, status, text):
    async def answer(asked, _):
        return web.Response(status=status, text=text) if asked == path else None

    return answer


def step(status, name):
    return next(each for each in status.warmup.steps if each.name == name)


@pytest.mark.parametrize(
    ("path", "code", "text", "expected"),
    [
        (
            "/v1/completions",
            500,
            '{"error": {"message": "No."}}',
            "`completions`: /v1/completions answered 500: No.",
        ),
        ("/v1/chat/completions", 500, "boom", "500: boom. See vLLM's log, or add `chat` to `warmup.skip`."),
        (
            "/v1/chat/completions",
            200,
            '{"usage": {"completion_tokens": 0, "total_tokens": 5}}',
            "single token",
        ),
        (
            "/v1/chat/completions",
            200,
            'data: {"error": {"message": "died"}}\n\n',
            "/v1/chat/completions: died",
        ),
        ("/v1/completions", 307, "", "answered 307"),
    ],
)
async def test_failed_request_blocks_the_pod(pod, path, code, text, expected):
    pod.new_engine().on_request = answering(path, code, text)
    status = await pod.warm("Failed")
    assert expected in status.message
    assert (await pod.get("/readyz"))[0] == 503


async def test_on_failure_serve_is_ready_only_while_the_engine_runs(pod):
    pod.new_engine().on_request = answering("/v1/chat/completions", 500, "boom")
    assert (await pod.warm("Failed", onFailure="Serve")).ready
    assert "glowplug_warm 0.0" in (await pod.get("/metrics"))[1]
    await pod.engine.stop()
    await pod.until(lambda: not pod.agent.ready)


async def test_skipped_step_is_not_sent(pod):
    pod.new_engine().on_request = answering("/v1/responses", 500, "boom")
    status = await pod.warm(skip=["responses", "arena"])
    assert step(status, "responses").outcome == step(status, "arena").outcome == "Skipped"
    assert pod.engine.extras == []


async def test_model_without_a_chat_template_is_asked_once(pod):
    pod.new_engine().on_request = answering("/v1/chat/completions", 400, "You must provide a chat template")
    status = await pod.warm()
    assert (step(status, "chat").outcome, step(status, "streaming").outcome) == ("Skipped", "Passed")
    assert "chat template" in step(status, "chat").detail
    assert sum(path != "/v1/completions" for path, _ in pod.engine.requests) == 1


async def test_time_out_names_the_step(pod):
    async def hang(path, _):
        if path == "/v1/responses":
            await asyncio.Event().wait()
        # A refusal on the way must not disarm the time-out.
        return web.Response(status=404) if path == "/v1/chat/completions" else None

    pod.new_engine().on_request = hang
    status = await pod.warm("Failed", timeoutSeconds=2)
    assert "timed out after 2 s" in status.message
    assert "Raise `warmup.timeoutSeconds`, or add `responses` to `warmup.skip`" in status.message
    assert step(status, "responses").outcome == "Failed"


async def test_running_out_of_memory_stays_on_show_while_the_engine_restarts(pod):
    async def die(_, body):
        if "top_k" in body and "frequency_penalty" in body and body["top_k"] > 0:
            pod.engine.workers[0]["crash"] = (
                "OutOfMemoryError: CUDA out of memory. Tried to allocate 502.00 MiB. "
                "GPU 0 has a total capacity of 79.65 GiB of which 12.00 MiB is free. Of the allocated memory"
            )
            pod.engine.report()
            return web.Response(status=500)
        return None

    pod.new_engine().on_request = die
    await pod.warm("Failed")
    await pod.engine.stop()
    status = await pod.until(lambda: not pod.agent.members)
    assert status.phase == "Failed"
    assert status.message == (
        "Warm-up ran out of GPU memory in step `full-batch` (Tried to allocate 502.00 MiB. GPU 0 has a total "
        "capacity of 79.65 GiB of which 12.00 MiB is free). "
        "Lower `--max-num-seqs` or `--gpu-memory-utilization`."
    )
    await pod.new_engine().start()
    await pod.reaches("Warm")


async def test_engine_that_cannot_be_warmed_is_refused_by_its_flag(pod):
    pod.new_engine(refused_flag="--uds")
    assert "`--uds`. Remove that flag." in (await pod.warm("Failed")).message


async def test_busy_engine_is_asked_again(pod):
    codes = [503, 429]

    async def busy(*_):
        return web.Response(status=codes.pop()) if codes else None

    pod.new_engine().on_request = busy
    assert (await pod.warm()).warnings == codes == []


async def test_refusal_inside_a_stream_is_a_refusal(pod):
    async def no_seeds(_, body):
        return (
            web.Response(text='data: {"error": {"message": "No.", "code": 400}}') if "seed" in body else None
        )

    pod.new_engine().on_request = no_seeds
    assert "refused: /v1/completions: No." in step(await pod.warm(), "sampler-kernels").detail


async def test_error_on_a_lesser_route_is_a_warning(pod):
    pod.new_engine().on_request = answering("/v1/responses", 500, "boom")
    [warning] = (await pod.warm()).warnings
    assert warning.startswith("Step `responses`: /v1/responses answered 500: boom.")


async def test_blocked_pod_tries_again(pod, monkeypatch):
    monkeypatch.setattr(agent, "RETRY_SECONDS", 0.3)
    pod.new_engine().on_request = answering("/v1/chat/completions", 500, "boom")
    await pod.warm("Failed")
    pod.engine.on_request = None
    await pod.reaches("Warm")


async def test_on_failure_serve_runs_the_steps_after_the_failed_one(pod):
    pod.new_engine().on_request = answering("/v1/chat/completions", 500, "boom")
    status = await pod.warm("Failed", onFailure="Serve")
    assert "step `chat`" in status.message
    assert {step(status, name).outcome for name in ("full-batch", "arena", "verify")} == {"Passed"}


async def test_on_failure_serve_allocates_the_arena_after_a_time_out(pod):
    async def hang(path, _):
        if path == "/v1/responses":
            await asyncio.Event().wait()

    pod.new_engine().on_request = hang
    assert step(await pod.warm("Failed", onFailure="Serve", timeoutSeconds=1), "arena").outcome == "Passed"


async def test_on_failure_serve_does_not_kill_the_engine_twice(pod):
    async def die(path, _):
        if path == "/v1/responses":
            pod.engine.workers[0]["crash"] = "RuntimeError: boom"
            pod.engine.report()
            await asyncio.Event().wait()

    pod.new_engine().on_request = die
    await pod.warm("Failed", onFailure="Serve")
    await pod.engine.stop()
    pod.new_engine().on_request = die
    await pod.engine.start()
    assert "`responses`: It was left out" in (await pod.reaches("Warm")).warnings[0]


async def test_batch_that_does_not_fill_after_a_wake_is_a_warning(pod):
    await pod.warm()
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.max_batch = 1
    pod.engine.set_asleep(False)
    assert "Step `verify`: The batch reached 1 of 8" in (await pod.reaches("Warm")).warnings[0]


async def test_late_compiles_never_fall_on_a_pod_that_serves_after_a_failure(pod):
    pod.new_engine().on_request = answering("/v1/chat/completions", 500, "boom")
    await pod.warm("Failed", onFailure="Serve")
    pod.engine.workers[0]["compiles"] += 3
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.set_asleep(False)
    assert (await pod.reaches("Failed")).workers[0].late_compile_count == 3


async def test_proof_is_not_claimed_for_what_was_not_measured(pod):
    pod.new_engine(world_size=2).workers[0]["errors"] = ["Triton hook: AttributeError"]
    first, second = (await pod.warm()).warnings
    assert "Only 1 of 2 ranks report" in first
    assert "Triton hook" in second


async def test_batch_that_will_not_fill_gets_longer_answers_and_then_a_warning(pod):
    pod.new_engine().max_batch = 5
    status = await pod.warm()
    assert "Step `full-batch`: The batch reached 5 of 8 sequences" in status.warnings[-1]
    assert max(body.get("max_tokens", 0) for _, body in pod.engine.requests) >= 64


async def test_pass_that_allocates_grows_the_arena_and_is_repeated(pod):
    async def allocate_once(*_):
        worker = pod.engine.workers[1]
        if worker["arenas"] == 1 and not worker["sample"]["allocator"]["device_allocs"]:
            worker["sample"]["allocator"]["device_allocs"] += 1
            worker["sample"]["allocator"]["reserved_bytes"] += 300 * MIB

    pod.new_engine(ranks=2).on_request = allocate_once
    status = await pod.warm()
    assert pod.engine.extras == [0, 0, 300 * MIB, 300 * MIB]
    assert "found 1 device allocation, and then nothing in 3 passes" in step(status, "verify").detail


async def test_pass_that_never_settles_is_ready_with_a_warning(pod):
    async def compile_always(*_):
        pod.engine.workers[0]["compiles"] += 1

    pod.new_engine().on_request = compile_always
    status = await pod.warm()
    assert step(status, "verify").outcome == "Warning"
    assert "Pass 4 still made 0 device allocations" in status.warnings[0]


@pytest.mark.parametrize(
    ("arena", "expected"),
    [
        ({"size_bytes": 60 * MIB}, "room for 60 MiB of an arena of 110 MiB. Lower"),
        ({"size_bytes": 60 * MIB, "pinned": True}, "largest free block is 60 MiB and a step needs 100 MiB"),
        ({"size_bytes": 0, "setting": "max_split_size_mb"}, "`max_split_size_mb` in PYTORCH_CUDA_ALLOC_CONF"),
    ],
)
async def test_faulty_arena_is_ready_with_a_warning(pod, arena, expected):
    pod.new_engine().arena |= arena
    assert expected in (await pod.warm()).warnings[0]


async def test_arena_that_lacks_only_its_margin_is_no_warning(pod):
    pod.new_engine().arena["size_bytes"] = 104 * MIB
    assert (await pod.warm()).warnings == []


async def test_graphs_that_were_not_captured_are_a_warning(pod):
    pod.new_engine(ranks=2).workers[1]["graphs"] = "Missing"
    assert "No CUDA graph was captured on rank 1" in (await pod.warm()).warnings[0]


async def test_api_key_reaches_no_status_log_metric_or_file(pod, caplog):
    caplog.set_level("DEBUG")
    pod.new_engine(api_key="s3cret").on_request = answering(
        "/v1/chat/completions", 500, "bad header: Bearer s3cret"
    )
    assert "Bearer ***" in (await pod.warm("Failed")).message
    outputs = [(await pod.get(route))[1] for route in ("/readyz", "/status", "/metrics")]
    assert "s3cret" not in "".join([*outputs, caplog.text, (pod.folder / names.STATE_FILE).read_text()])


async def test_own_requests_are_sent_as_written_to_the_served_model(pod):
    await pod.warm(requests=[{"path": "/v1/mine", "body": {"max_tokens": 3}, "count": 3}], skip=["verify"])
    assert [body for path, body in pod.engine.requests if path == "/v1/mine"] == [
        {"model": "m", "max_tokens": 3}
    ] * 3


async def test_refused_request_of_the_users_is_named(pod):
    pod.new_engine().on_request = answering("/v1/mine", 400, '{"error": {"message": "Too long."}}')
    status = await pod.warm("Failed", requests=[{"path": "/v1/mine", "body": {}}])
    assert "warmup.requests[0] (/v1/mine) answered 400: Too long. Correct the request." in status.message


async def test_corrected_request_file_needs_no_restart(pod):
    file = pod.folder / "requests.jsonl"
    file.write_text('{"path": "/v1/mine", "body": {}}\n{"path": \n')
    assert "requests.jsonl, line 2" in (await pod.warm("Failed", requestsFile=str(file))).message
    file.write_text('{"path": "/v1/mine", "body": {}}\n')
    os.utime(file, (0, 0))
    assert step(await pod.reaches("Warm"), "requests").requests == 1


async def test_bad_request_file_under_serve_still_gets_the_built_in_steps(pod):
    status = await pod.warm("Failed", requestsFile="/no/such/file", onFailure="Serve")
    assert (status.ready, step(status, "verify").outcome) == (True, "Passed")
