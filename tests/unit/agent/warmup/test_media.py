"""Models that take speech, sound or video are warmed, and a user's request can carry a file."""

import base64
import contextlib
import io
import json
import math
import random
import wave
from dataclasses import replace
from types import SimpleNamespace

import pytest
from aiohttp import web

from glowplug_agent.api.config import Warmup
from glowplug_agent.engine.http import Client
from glowplug_agent.engine.plugin_reports import Limits
from glowplug_agent.lifecycle.rewarm import rewarm
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.media_steps import varied
from glowplug_agent.warmup.plan import plan
from glowplug_agent.warmup.probe_request import probe_request_for
from glowplug_plugin import vllm_server
from tests.rigs.pretend_reports import LIMITS

TRANSCRIPTIONS, TRANSLATIONS = "/v1/audio/transcriptions", "/v1/audio/translations"
REMEDY = "pip install 'vllm[audio]'"
MEDIA = {"images": True, "media": {"image": 3, "video": 1, "audio": 2}}
WHISPER = Engine("1", ("m",), (), ("transcription",), 448, Limits(max_num_seqs=50), measured=True)
OMNI = Engine("1", ("m",), (), ("generate",), 32768, Limits(**MEDIA), measured=True)


def outcomes(status):
    return {step.name: step.outcome for step in status.warmup.steps}


def answering(status, text, is_bad):
    async def answer(path, body):
        return web.json_response({"error": {"message": text}}, status=status) if is_bad(path, body) else None

    return answer


def rate_and_seconds(content):
    with wave.open(io.BytesIO(content)) as clip:
        return clip.getframerate(), clip.getnframes() / clip.getframerate()


async def test_whisper_is_warm_on_each_route_and_form(pod):
    engine = pod.new_engine(tasks=["transcription"])
    status = await pod.warm()
    passed = {name for name, outcome in outcomes(status).items() if outcome == "Passed"}
    assert passed >= {"transcription", "translation", "speech-options", "full-batch", "arena", "verify"}
    assert status.warnings == []
    forms = {(path, "stream" in body, "language" in body) for path, body in engine.requests}
    for path in TRANSCRIPTIONS, TRANSLATIONS:
        assert forms >= {(path, False, False), (path, True, True)}
    rates, lengths = zip(*(rate_and_seconds(body["file"][1]) for _, body in engine.requests), strict=True)
    assert {16000, 44100} <= set(rates)
    assert max(lengths) > 30


async def test_probe_and_rewarm_work_on_whisper(pod):
    pod.new_engine(tasks=["transcription"])
    status, [worker] = await pod.warm(), pod.engine.workers
    boot, before = pod.agent.boots.current(), dict(worker)
    async with contextlib.aclosing(Client(boot.address)) as client:
        await client.send(probe_request_for(status.engine, Warmup()))
    assert worker["steps"] == before["steps"] + 1
    assert (await rewarm(pod.agent, boot, Warmup()), worker["arenas"]) == ("", before["arenas"] + 1)


async def test_whisper_is_recognised_without_the_plugin(pod):
    engine = pod.new_engine()
    engine.on_request = answering(404, "Not Found", lambda path, _: "/audio/" not in path)
    await pod.start_agent()
    await engine.start(plugin=False)
    assert (await pod.reaches("Warm")).engine.tasks == ["transcription"]


@pytest.mark.parametrize(
    "is_bad",
    [
        pytest.param(lambda _, body: "language" not in body, id="must be told the language"),
        pytest.param(lambda _, body: rate_and_seconds(body["file"][1])[1] > 30, id="takes no long clip"),
    ],
)
async def test_speech_model_with_rules_gets_a_form_that_it_takes(pod, is_bad):
    pod.new_engine(tasks=["transcription"]).on_request = answering(400, "No.", is_bad)
    assert (await pod.warm()).warnings == []


async def test_whisper_with_no_decoder_fails_with_the_remedy(pod):
    engine = pod.new_engine(tasks=["transcription"])
    engine.on_request = answering(400, "Invalid or unsupported audio file.", lambda *_: True)
    status = await pod.warm("Failed")
    assert REMEDY in status.message
    assert outcomes(status)["transcription"] == "Warning"


async def test_chat_model_with_no_decoder_serves_and_is_told_the_remedy(pod):
    engine = pod.new_engine(limits=LIMITS | MEDIA)
    text = "Please install vllm[audio] for audio support"
    engine.on_request = answering(500, text, lambda _, body: "input_audio" in str(body))
    status = await pod.warm()
    assert [outcomes(status)[name] for name in ("images", "video", "audio")] == [
        "Passed",
        "Passed",
        "Warning",
    ]
    assert ["install vllm[audio]" in warning for warning in status.warnings] == [True]


def test_full_batch_of_speech_has_a_chunk_for_each_sequence_but_not_on_the_cpu():
    [together] = plan(WHISPER, [], [])[-1].actions
    lengths = [rate_and_seconds(request.file.content)[1] for request in together.requests]
    assert max(lengths) <= 600
    # vLLM cuts each chunk somewhere in its last second.
    assert [sum(math.ceil(length / chunk) for length in lengths) for chunk in (29, 30)] == [50, 50]
    assert not plan(replace(WHISPER, cpu=True), [], [])[-1].actions


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ({"audio": 1}, {"audio"}),
        ({"image": 2, "video": 0}, {"images"}),
        ({"vision_chunk": 9}, {"images", "video"}),
    ],
)
def test_chats_carry_only_the_media_that_the_models_processor_takes(allowed, expected):
    processor = SimpleNamespace(info=SimpleNamespace(allowed_mm_limits=allowed))
    limits = vllm_server._media_limits(SimpleNamespace(renderer=SimpleNamespace(mm_processor=processor)))
    steps = plan(replace(OMNI, limits=Limits(**limits)), [], [])
    assert {step.name for step in steps if step.actions} & {"images", "video", "audio"} == expected


def kinds_in(request):
    return [part["type"] for part in request.body["messages"][0]["content"] if part["type"] != "text"]


def test_varied_media_is_new_each_time_and_within_the_limits():
    first, second = (varied(OMNI, random.Random(1)) for _ in range(2))
    assert list(map(kinds_in, first)) == list(map(kinds_in, second))
    assert all(one != other for one, other in zip(first, second, strict=True))
    many = [kinds_in(request) for seed in range(6) for request in varied(OMNI, random.Random(seed))]
    most = {kind: max(kinds.count(kind) for kinds in many) for kind, *_ in many}
    assert most == {"image_url": 3, "video_url": 1, "input_audio": 2}

    first, second = ([each.file.content for each in varied(WHISPER, random.Random(1))] for _ in range(2))
    assert list(map(len, first)) == list(map(len, second))
    assert not set(first) & set(second)


def test_varied_media_leaves_out_what_the_engine_or_the_user_does_not_want():
    rng = random.Random(1)
    assert varied(replace(OMNI, limits=Limits()), rng) == varied(WHISPER, rng, ["transcription"]) == []
    assert list(map(kinds_in, varied(replace(OMNI, cpu=True), rng, ["audio", "images"]))) == [["video_url"]]


async def test_users_file_goes_as_a_form_and_is_repeated_by_verify(pod):
    content = bytes(range(256))
    body = {"prompt": "é", "stream": False, "seed": None, "each[]": ["a", 2], "vllm_xargs": {"a": 1}}
    file = {"name": "mine.mp3", "content": base64.encodebytes(content).decode()}
    engine = pod.new_engine(tasks=["transcription"])
    status = await pod.warm(requests=[{"path": TRANSCRIPTIONS, "body": body, "file": file, "count": 2}])
    assert outcomes(status)["requests"] == "Passed"
    sent = [body for _, body in engine.requests if body["file"][0] == "mine.mp3"]
    fields = {"model": "m", "prompt": "é", "stream": "false", "each[]": ["a", "2"]}
    assert len(sent) >= 4
    assert sent[0] == fields | {"vllm_xargs": json.dumps({"a": 1}), "file": ("mine.mp3", content)}
