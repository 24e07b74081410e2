"""`expect` on a user's request: how it is given, when it fails a warm-up, and when it is not checked."""

import json
import re

import pytest
from aiohttp import web

from glowplug_agent.api.config import Warmup
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.status import EngineSummary
from glowplug_agent.engine.http import Request
from glowplug_agent.lifecycle import agent
from glowplug_agent.warmup import user_plan
from glowplug_agent.warmup.probe_request import probe_request_for
from glowplug_agent.warmup.user_requests import load_requests

BODY = {"prompt": "The capital of France is", "max_tokens": 4}
ASK = {"path": "/v1/completions", "body": BODY, "expect": {"contains": "Paris"}}


def answer_with(pod, *texts):
    """Has the engine give these answers in turn, and then the last one for good. Returns those given."""
    given = []

    async def answer(_, body):
        if body.get("prompt") != BODY["prompt"]:
            return None
        given.append(texts[min(len(given), len(texts) - 1)])
        return web.json_response({"choices": [{"index": 0, "text": given[-1], "finish_reason": "stop"}]})

    pod.new_engine().on_request = answer
    return given


async def test_one_wrong_copy_keeps_the_pod_unready_until_a_retry_is_right(pod, monkeypatch):
    monkeypatch.setattr(agent, "RETRY_SECONDS", 1)
    answer_with(pod, " Paris", " Paris", " Lyon", " Paris")
    status = await pod.warm("Failed", requests=[ASK | {"count": 3}])
    assert status.message == (
        'Warm-up failed in step `requests`: warmup.requests[0] (/v1/completions) expects "Paris", but its '
        'answer is "Lyon". Check the model, its revision and vLLM\'s flags. If they are right, correct '
        "`expect.contains`, or raise the request's limit on tokens."
    )
    assert (await pod.get("/readyz"))[0] == 503
    await pod.reaches("Warm")


async def test_pod_that_serves_anyway_reports_the_wrong_answer(pod):
    answer_with(pod, " Lyon")
    status = await pod.warm("Failed", requests=[ASK], on_failure="Serve")
    assert ('"Lyon"' in status.message, (await pod.get("/readyz"))[0]) == (True, 200)


async def test_expect_inside_the_body_is_sent_as_any_field_is_and_gets_a_warning(pod):
    status = await pod.warm(requests=[{"path": ASK["path"], "body": BODY | {"expect": ASK["expect"]}}])
    [warning] = status.warnings
    assert "warmup.requests[0] has `expect` in its `body`" in warning


async def test_refusal_fails_the_warm_up(pod):
    status = await pod.warm("Failed", requests=[ASK | {"body": BODY | {"model": "other"}}])
    assert "answered 404" in status.message


async def test_repeats_in_verify_and_after_a_sleep_are_not_checked(pod):
    given = answer_with(pod, " Paris", " Lyon")
    assert (await pod.warm(requests=[ASK])).warnings == []
    before = len(given)
    pod.engine.set_asleep(True)
    await pod.reaches("Asleep")
    pod.engine.set_asleep(False)
    assert (await pod.reaches("Warm")).warnings == []
    assert 1 < before < len(given)


def test_probe_request_is_not_checked():
    engine = EngineSummary(version="1", models=["m"], tasks=[], max_model_len=512, plugin=True)
    probe = probe_request_for(engine, Warmup(requests=[ASK]))
    assert (probe.body["prompt"], probe.expect) == (BODY["prompt"], "")


def test_fewer_copies_go_at_once_if_each_has_many_choices_to_check():
    def first_group(body):
        own = [Request("/v1/completions", body, "line 1", expect="Paris")] * 1024
        return len(next(user_plan.grouped(own, "m", 1024, 1)).requests)

    assert first_group({"prompt": [1] * 200}) == 1024
    assert first_group({"prompt": ["a"] * 16, "n": 64}) < 200


def from_file(tmp_path, line):
    (tmp_path / "r.jsonl").write_text(json.dumps(line))
    [request] = load_requests(Warmup(requests_file=str(tmp_path / "r.jsonl")))
    return request


def test_line_in_the_batch_format_may_expect(tmp_path):
    line = {"custom_id": "1", "method": "POST", "url": ASK["path"], "body": BODY, "expect": ASK["expect"]}
    assert from_file(tmp_path, line).expect == "Paris"


@pytest.mark.parametrize(
    ("change", "temperature"),
    [
        ({}, 0),
        ({"body": {"temperature": None, "n": 1}}, 0),
        ({"body": {"temperature": 0.5}}, 0.5),
        ({"body": {"n": 2}}, None),
        ({"expect": None}, None),
    ],
)
def test_request_that_expects_is_greedy_unless_it_says_otherwise(tmp_path, change, temperature):
    assert from_file(tmp_path, ASK | change).body.get("temperature") == temperature


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expect": "Paris"}, 'expect: should be a mapping such as {"contains": "Paris"}'),
        ({"expect": {}}, "expect: should be a mapping such as"),
        ({"expect": [{"contains": "a"}]}, "expect: should be a mapping such as"),
        ({"expect": {"contains": 42}}, "expect.contains: should be a string; put it in quotes"),
        ({"expect": {"contains": ["a", "b"]}}, "expect.contains: should be one string"),
        ({"expect": {"contains": ""}}, "expect.contains: is empty"),
        ({"expect": {"contains": "a" * 1025}}, "expect.contains: String should have at most 1024"),
        ({"expect": {"equals": "a"}}, "expect.contains: Field required; expect.equals: unknown field"),
        ({"path": "/v1/embeddings"}, "expect: needs generated text"),
        ({"path": "/v1/messages/count_tokens"}, "expect: needs generated text"),
        ({"path": "/v1/load_lora_adapter"}, "expect: needs generated text"),
        ({"body": {"echo": True}}, "expect: cannot be checked with `echo`"),
        ({"body": {"background": True}}, "expect: cannot be checked with `background`"),
    ],
)
def test_expectation_that_cannot_work_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=re.escape(f"r.jsonl, line 1: {message}")):
        from_file(tmp_path, ASK | change)
