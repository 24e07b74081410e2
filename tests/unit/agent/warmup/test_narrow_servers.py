"""A server that accepts only some requests is warmed with those, and one that accepts none is not Warm."""

import contextlib

import pytest
from aiohttp import web

from glowplug_agent.api.config import Step, Warmup
from glowplug_agent.engine.http import Client
from glowplug_agent.lifecycle.rewarm import rewarm
from glowplug_agent.warmup.probe_request import probe_request_for

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SAMPLING = ("streaming", "logprobs", "json-schema", "sampler-kernels", "long-prompt", "prompt-logprobs")
RULES = {"role": "system", "content": "House rules."}


def refusing(is_bad, text="No."):
    async def answer(path, body):
        return web.json_response({"error": {"message": text}}, status=400) if is_bad(path, body) else None

    return answer


def lacks_system(path, body):
    has_one = body.get("instructions") or body.get("system") or "system" in str(body.get("messages", [""])[0])
    return path != COMPLETIONS and not has_one


def chat_only(pod, status=404, is_bad=lacks_system, **settings):
    engine = pod.new_engine(**settings)
    engine.closed, engine.on_request = {COMPLETIONS: status}, refusing(is_bad, "Start with the house rules.")
    return engine


def steps(status):
    return {step.name: step for step in status.warmup.steps}


def passed(status):
    assert {s.name for s in status.warmup.steps if s.outcome == "Passed" and not s.tokens} <= {"engine"}
    return {step.name for step in status.warmup.steps if step.outcome == "Passed"}


@pytest.mark.parametrize(("code", "skip"), [(404, []), (405, []), (403, ["completions", "full-batch"])])
async def test_chat_only_server_whose_template_wants_a_system_message_is_warmed(pod, code, skip):
    engine = chat_only(pod, code)
    status = await pod.warm(skip=skip)
    assert status.warnings == []
    assert passed(status) >= {*SAMPLING, "chat", "responses", "messages", "full-batch", "arena", "verify"} - {
        *skip
    }
    assert {body.get("top_logprobs") for _, body in engine.requests} >= {0, 1, 2}
    assert {body.get("truncate_prompt_tokens") for _, body in engine.requests} >= {2, 65}


@pytest.mark.parametrize(("code", "remedy"), [(400, "`warmup.requests`"), (403, "`warmup.headers`")])
async def test_completions_that_users_may_be_able_to_send_are_a_warning(pod, code, remedy):
    chat_only(pod, code)
    status = await pod.warm()
    [warning] = status.warnings
    assert warning.startswith(f"Step `completions`: 1 refused: /v1/completions answered {code}")
    assert remedy in warning
    assert passed(status) >= {*SAMPLING, "full-batch"}


async def test_users_own_chat_is_the_base_for_a_template_that_refuses_ours(pod):
    def is_bad(path, body):
        return path == CHAT and (body["messages"][0] != RULES or not body.get("chat_template_kwargs"))

    chat_only(pod, is_bad=is_bad)
    messages = [RULES, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    body = {"messages": messages, "chat_template_kwargs": {"a": 1}, "max_tokens": 99, "stream": True}
    status = await pod.warm(requests=[{"path": CHAT, "body": body}])
    assert (status.warnings, passed(status) >= {*SAMPLING, "chat", "full-batch"}) == ([], True)


async def test_template_that_refuses_every_chat_is_a_warning_until_the_step_is_skipped(pod):
    pod.new_engine().on_request = refusing(lambda path, _: path != COMPLETIONS)
    [warning] = (await pod.warm()).warnings
    assert warning.startswith("Step `chat`: 1 refused: /v1/chat/completions answered 400: No.")
    await pod.stop_agent()
    await pod.engine.stop()
    pod.new_engine().on_request = refusing(lambda path, _: path != COMPLETIONS)
    assert (await pod.warm(skip=["chat"])).warnings == []


async def test_completions_still_carry_the_other_steps_if_they_are_skipped_and_there_is_no_chat(pod):
    pod.new_engine().closed = {CHAT: 404}
    assert passed(await pod.warm(skip=["completions"])) >= {*SAMPLING, "full-batch"}


@pytest.mark.parametrize("skip", [[], ["completions", "full-batch"], ["completions", "chat"]])
async def test_server_that_refuses_everything_is_not_warm(pod, skip):
    chat_only(pod, is_bad=lambda *_: True)
    status = await pod.warm("Failed", skip=skip)
    assert (status.ready, passed(status)) == (False, {"engine"})
    assert (
        "no step got a token: /v1/chat/completions answered 400: Start with the house rules" in status.message
    )


@pytest.mark.parametrize(
    ("tasks", "skip", "remedy"),
    [
        (["generate"], list(Step)[:-2], "out of `warmup.skip`"),
        (["realtime"], [], "No built-in step fits a model for realtime"),
    ],
)
async def test_warm_up_that_has_nothing_to_send_serves_and_is_not_called_warm(pod, tasks, skip, remedy):
    pod.new_engine(tasks=tasks)
    status = await pod.warm("Observing", skip=skip)
    assert (status.ready, remedy in status.message, remedy in status.warnings[0]) == (True, True, True)
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.set_asleep(False)
    assert (await pod.reaches("Observing")).ready


async def test_model_with_no_template_serves_with_every_step_skipped(pod):
    pod.new_engine().on_request = refusing(lambda path, _: path == CHAT, "You must provide a chat template.")
    status = await pod.warm("Observing", skip=list(Step))
    assert (status.ready, "out of `warmup.skip`" in status.message) == (True, True)


async def test_server_that_refuses_everything_after_a_wake_is_not_warm(pod):
    await pod.warm(skip=["arena"])
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.on_request = refusing(lambda *_: True)
    pod.engine.set_asleep(False)
    status = await pod.until(lambda: pod.agent.phase in ("Warm", "Failed") and not pod.agent.warmup)
    assert (status.ready, "no step got a token" in status.message) == (False, True)


async def test_reranker_that_only_scores_gets_its_arena(pod):
    pod.new_engine(tasks=["token_embed"]).closed = {"/pooling": 404}
    status = await pod.warm()
    assert (status.warnings, passed(status)) == ([], {"engine", "scoring", "arena", "verify"})
    assert await rewarm(pod.agent, pod.agent.boots.current(), Warmup()) == ""


async def test_users_own_request_carries_the_arena_of_a_pooling_model_that_refuses_ours(pod):
    pod.new_engine(tasks=["token_classify"]).on_request = refusing(lambda _, body: "audio" not in body)
    status = await pod.warm(requests=[{"path": "/pooling", "body": {"audio": "a"}}])
    assert passed(status) == {"engine", "requests", "arena"}
    assert "Most of the new traffic failed" in steps(status)["verify"].detail


async def test_batch_whose_form_is_not_supported_is_a_warning_since_users_can_fill_one(pod):
    chat_only(pod).on_request = refusing(lambda _, body: body.get("n", 1) > 1, "n > 1 is not supported.")
    [warning] = (await pod.warm()).warnings
    assert warning.startswith("Step `full-batch`: 1 refused")


@pytest.mark.parametrize("task", ["embed", "classify", "token_classify"])
async def test_pooling_model_with_no_tokenizer_passes_on_its_prompt_tokens(pod, task):
    async def pool(_, body):
        if "a" in str(body.get("input", "a")):
            return web.Response(status=400)
        return None if pod.engine.extras else web.json_response({"usage": {"total_tokens": 4}})

    pod.new_engine(tasks=[task], tokenizer=False).on_request = pool
    status = await pod.warm()
    assert (status.warnings, passed(status) >= {"long-prompt", "full-batch", "arena"}) == ([], True)


async def test_pooling_model_is_warmed_for_the_one_of_its_tasks_that_is_served(pod):
    pod.new_engine(tasks=["classify", "token_classify"]).closed = {"/classify": 501}
    status = await pod.warm()
    assert (status.warnings, passed(status) >= {"long-prompt", "full-batch", "arena"}) == ([], True)
    assert await rewarm(pod.agent, pod.agent.boots.current(), Warmup()) == ""


@pytest.mark.parametrize(
    ("settings", "is_bad"),
    [
        ({"sampling_mask": True}, lambda _, body: body.get("top_k", 0) <= 0 or not body["temperature"]),
        (
            {"tokenizer": False},
            lambda _, body: (
                not isinstance(body.get("prompt"), list)
                or ("logprobs" in body and not body.get("return_tokens_as_token_ids"))
            ),
        ),
        ({}, lambda _, body: body["temperature"] != 1),
    ],
    ids=["return-sampling-mask", "skip-tokenizer-init", "diffusion"],
)
@pytest.mark.parametrize("plugin", [True, False])
async def test_flag_that_narrows_the_options_is_obeyed(pod, settings, is_bad, plugin):
    await pod.start_agent()
    pod.new_engine(**settings).on_request = refusing(is_bad)
    await pod.engine.start(plugin=plugin)
    status = await pod.reaches("Warm")
    assert passed(status) >= {"completions", "logprobs", "sampler-kernels", "full-batch"}
    assert not any("refused" in step.detail for step in status.warmup.steps)


async def test_no_request_has_more_sequences_than_vllm_allows(pod):
    engine = pod.new_engine(sequences_per_request=3)
    assert (await pod.warm()).warnings == []
    prompts = (body["prompt"] for _, body in engine.requests if "prompt" in body)
    assert max(len(prompt) for prompt in prompts if isinstance(prompt[0], list)) == 3


async def test_encoder_only_instance_passes_on_its_prompt_tokens(pod):
    async def encode(*_):
        return web.json_response({"usage": {"total_tokens": 4, "completion_tokens": 0}})

    pod.new_engine(encoder_only=True).on_request = encode
    assert passed(await pod.warm(skip=["arena"])) == {"engine", "completions", "chat", "verify"}


async def test_server_that_hides_its_models_is_warmed(pod):
    chat_only(pod, model="m", max_model_len=512).closed["/v1/models"] = 403
    assert (await pod.warm()).warnings == []


@pytest.mark.parametrize("code", [401, 403])
@pytest.mark.parametrize("routes", [["/v1/models"], [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"]])
async def test_denial_advises_the_key_and_headers(pod, code, routes):
    pod.new_engine().closed = dict.fromkeys(routes, code)
    message = (await pod.warm("Failed")).message
    assert ("VLLM_API_KEY" in message, "`warmup.headers`" in message) == (True, True)


@pytest.mark.parametrize("server", ["chat-only", "sampling-mask"])
async def test_probe_rewarm_and_wake_work_on_a_narrow_server(pod, server):
    if server == "chat-only":
        chat_only(pod)
    else:
        pod.new_engine(sampling_mask=True).on_request = refusing(lambda _, body: body["top_k"] <= 0)
    status, [worker] = await pod.warm(), pod.engine.workers
    boot, steps_before = pod.agent.boots.current(), worker["steps"]
    async with contextlib.aclosing(Client(boot.address)) as client:
        await client.send(probe_request_for(status.engine, Warmup()))
    assert worker["steps"] == steps_before + 1
    assert (await rewarm(pod.agent, boot, Warmup()), worker["arenas"]) == ("", 2)

    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.set_asleep(False)
    status = await pod.reaches("Warm")
    assert (status.warnings, worker["arenas"], steps(status)["verify"].outcome) == ([], 3, "Passed")
