"""Which part of each API's answer `expect` is matched against, and what a wrong answer's message shows."""

import asyncio
import contextlib
import json
import tracemalloc

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from glowplug_agent.engine import answers
from glowplug_agent.engine.http import Address, Client, Request, RequestError, WrongAnswerError
from glowplug_agent.engine.redact import excerpt
from glowplug_agent.engine.uploads import Upload

MIB = 1 << 20
KEY = "sk-Zq8vXw3JkT5yBn7m"
# Each answer has this wherever the model's answer is not.
DECOY = "Rome"


def completion(text, index=0):
    logprobs = {"tokens": [DECOY], "top_logprobs": [{DECOY: -1.0}]}
    choice = {"index": index, "text": text, "logprobs": logprobs, "stop_reason": DECOY}
    return {"id": DECOY, "model": DECOY, "choices": [choice]}


def chat(key, **message):
    logprobs = {"content": [{"token": DECOY, "logprob": -1.0}]}
    choice = {"index": 0, key: {"role": "assistant", "reasoning": DECOY, **message}, "logprobs": logprobs}
    return {"model": DECOY, "prompt_text": DECOY, "choices": [choice]}


def call(**function):
    return {"content": None, "tool_calls": [{"id": DECOY, "type": "function", "function": function}]}


def response(*items):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": DECOY}]}
    return {"instructions": DECOY, "text": None, "error": None, "output": [thought, *items]}


def response_events(kind, item, parts):
    return [
        {"type": "response.created", "response": response()},
        {"type": "response.reasoning_text.delta", "delta": DECOY},
        {"type": "response.reasoning_text.done", "text": DECOY},
        {"type": "response.output_item.added", "item": item},
        *({"type": f"response.{kind}.delta", "delta": part} for part in parts),
        {"type": f"response.{kind}.done", "text": "".join(parts)},
        {"type": "response.completed", "response": response()},
    ]


def message(block):
    return {"type": "message", "model": DECOY, "content": [{"type": "thinking", "thinking": DECOY}, block]}


def message_events(block, kind, field, parts):
    return [
        {"type": "message_start", "message": {"model": DECOY, "content": []}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": DECOY}},
        {"type": "content_block_start", "index": 1, "content_block": block},
        *({"type": "content_block_delta", "index": 1, "delta": {"type": kind, field: p}} for p in parts),
        {"type": "message_delta", "delta": {"stop_reason": "stop_sequence", "stop_sequence": DECOY}},
    ]


TEXT, PARTS = 'In "Zürich" 🙂', ['In "Z', "ür", 'ich" 🙂']
ARGUMENTS, ARGUMENT_PARTS = '{"city": "Zürich"}', ['{"city": "Zü', 'rich"}']
CALL = f"\nfind\n{ARGUMENTS}"
FUNCTION = {"type": "function_call", "call_id": DECOY, "name": "find", "arguments": ""}
TOOL_USE = {"type": "tool_use", "id": DECOY, "name": "find", "input": {}}
# A list is a stream's events.
ANSWERS = {
    "completion": (completion(TEXT), TEXT),
    "completion stream": ([*map(completion, PARTS), {"choices": [], "usage": {}}], TEXT),
    "chat": (chat("message", content=TEXT, tool_calls=[]), TEXT),
    "chat stream": ([chat("delta"), *(chat("delta", content=part) for part in PARTS)], TEXT),
    "chat tool": (chat("message", **call(name="find", arguments=ARGUMENTS)), CALL),
    "chat tool stream": (
        [chat("delta", **call(name="find")), *(chat("delta", **call(arguments=p)) for p in ARGUMENT_PARTS)],
        CALL,
    ),
    "response": (response({"type": "message", "content": [{"type": "output_text", "text": TEXT}]}), TEXT),
    "response stream": (response_events("output_text", {"type": "message", "content": []}, PARTS), TEXT),
    "response tool": (response(FUNCTION | {"arguments": ARGUMENTS}), CALL),
    "response tool stream": (response_events("function_call_arguments", FUNCTION, ARGUMENT_PARTS), CALL),
    "message": (message({"type": "text", "text": TEXT}), TEXT),
    "message stream": (message_events({"type": "text", "text": ""}, "text_delta", "text", PARTS), TEXT),
    "message tool": (message(TOOL_USE | {"input": json.loads(ARGUMENTS)}), CALL),
    "message tool stream": (
        message_events(TOOL_USE, "input_json_delta", "partial_json", ARGUMENT_PARTS),
        CALL,
    ),
    "transcript": ({"language": DECOY, "text": TEXT, "segments": [{"text": TEXT}]}, TEXT),
    "transcript stream": ([{"choices": [{"delta": {"content": part}}]} for part in PARTS], TEXT),
    "diarized stream": (
        [
            *({"type": "transcript.text.delta", "delta": part} for part in PARTS),
            {"type": "transcript.text.done", "text": TEXT},
        ],
        TEXT,
    ),
}


def on_the_wire(answer, escape=True):
    if not isinstance(answer, list):
        return json.dumps(answer, ensure_ascii=escape).encode()
    events = (b"event: Rome\ndata: " + on_the_wire(event, escape) + b"\n\n" for event in answer)
    return b"".join(events) + b"data: [DONE]\n\n"


@pytest.mark.parametrize(("packet", "escape"), [(1, False), (7, True), (MIB, False)])
@pytest.mark.parametrize("name", ANSWERS)
async def test_only_the_generated_text_is_read_however_the_answer_is_split(name, packet, escape):
    answer, text = ANSWERS[name]
    data = on_the_wire(answer, escape)
    reader = answers.Reader(text, asyncio.Lock(), is_stream=isinstance(answer, list), may_be_plain=False)
    for start in range(0, len(data), packet):
        await reader.feed(data[start : start + packet])
    reader.finish()
    assert [(choice.start, choice.matches) for choice in reader.choices.values()] == [(text, True)]
    assert (reader.wrong_choice(), reader.error) == (None, None)


@contextlib.asynccontextmanager
async def client_of(handler):
    async with RawTestServer(handler) as server:
        address = Address(f"http://127.0.0.1:{server.port}", KEY, {"X-Tenant": "ops"})
        async with contextlib.aclosing(Client(address)) as client:
            yield client


async def ask(answer, expect="Paris", file=None, temperature=0):
    async def handler(request):
        await request.release()
        if isinstance(answer, str):
            return web.Response(text=answer)
        kind = "text/event-stream" if isinstance(answer, list) else "application/json"
        return web.Response(body=on_the_wire(answer), content_type=kind)

    async with client_of(handler) as client:
        body = {"temperature": temperature}
        return await client.send(Request("/v1/x", body, "line 1", file=file, expect=expect))


async def wrong(answer, **options):
    with pytest.raises(WrongAnswerError) as caught:
        await ask(answer, **options)
    return caught.value


async def test_choices_that_interleave_are_each_matched_alone():
    assert await ask([completion("Pa"), completion("Par", 1), completion("ris"), completion("is", 1)])
    error = await wrong([completion("Pa"), completion("ris", 1)])
    assert str(error) == 'line 1 (/v1/x) expects "Paris", but choice 0 is "Pa"'
    assert 'choice 1 is "Lyon"' in str(await wrong([completion("Paris"), completion("Lyon", 1)]))


async def test_match_is_found_far_past_the_excerpt_and_only_in_the_same_case():
    assert await ask([completion("a" * 50_000 + "P"), completion("aris"), completion("b" * 500)])
    assert 'its answer is "paris"' in str(await wrong(completion("paris")))


@pytest.mark.parametrize(
    "answer",
    [chat("message", content=None), {"data": ["Paris"]}, {"choices": [None, {"index": []}]}, [], "Paris"],
)
async def test_answer_without_generated_text_is_wrong(answer):
    error = await wrong(answer)
    assert str(error).endswith("its answer has no text")
    assert "reasoning" in error.remedy


async def test_transcript_may_be_plain_text():
    assert await ask("42\n", expect="42", file=Upload("a.wav", b"a"))
    assert 'is "Lyon"' in str(await wrong("Lyon", file=Upload("a.wav", b"a")))


async def test_remedy_mentions_the_temperature_only_if_the_request_samples():
    assert "`temperature`" in (await wrong(completion("Lyon"), temperature=0.7)).remedy
    assert "`temperature`" not in (await wrong(completion("Lyon"))).remedy


@pytest.mark.parametrize(
    "event",
    [
        {"error": {"message": f"Broke {KEY}"}},
        {"type": "error", "error": {"message": f"Broke {KEY}"}},
        {"type": "error", "message": f"Broke {KEY}"},
        {"type": "response.failed", "response": {"error": {"message": f"Broke {KEY}"}}},
    ],
)
async def test_error_after_the_right_text_fails_the_request(event):
    with pytest.raises(RequestError, match=r"Broke \*\*\*$"):
        await ask([completion("Paris"), event])


async def test_message_is_one_short_line_without_secrets():
    error = await wrong(completion(f"\x1b[2J\n{KEY} for ops " + "🙂" * 5000), expect=KEY + "é" * 1000)
    assert 'expects "***éé' in str(error)
    assert 'is "\\x1b[2J\\n*** for *** 🙂' in str(error)
    assert str(error).isprintable()
    assert len(f"{error} {error.remedy}".encode()) < 600


@pytest.mark.parametrize("shown", [1, 3, 4, 10, len(KEY) - 1])
async def test_secret_that_the_excerpt_cuts_is_not_shown(shown):
    error = await wrong(completion("." * (answers.EXCERPT_CHARACTERS - shown) + KEY))
    assert set(str(error).rpartition(" is ")[2]) == set('".')


def test_secret_that_the_model_left_unfinished_is_not_shown():
    assert excerpt(f"It is {KEY[:9].upper()}", [KEY], max_bytes=80) == "It is ***"
    assert excerpt("It is this", [KEY, ""], max_bytes=80) == "It is this"


@pytest.mark.parametrize("is_stream", [False, True])
async def test_large_answers_are_held_one_at_a_time(is_stream):
    answer = completion("Paris") | {"prompt_logprobs": [{"logprob": -1, "token": "a" * 1000}] * 500}
    data = on_the_wire([answer] if is_stream else answer)

    async def handler(request):
        await request.release()
        sent = web.StreamResponse(headers={"Content-Type": "text/event-stream"} if is_stream else {})
        await sent.prepare(request)
        for start in range(0, len(data), 16 << 10):
            await sent.write(data[start : start + (16 << 10)])
            await asyncio.sleep(0)
        return sent

    async with client_of(handler) as client:
        tracemalloc.start()
        try:
            request = Request("/v1/x", {}, "line 1", expect="Paris")
            tokens = await asyncio.gather(*(client.send(request) for _ in range(32)))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (tokens, peak < 10 * MIB) == ([1] * 32, True)


async def test_answer_over_the_limit_fails_and_gives_up_its_turn(monkeypatch):
    monkeypatch.setattr(answers, "MAX_DOCUMENT_BYTES", MIB)
    sizes = [MIB // 2, 2 * MIB]

    async def handler(request):
        await request.release()
        return web.json_response(completion("Paris" + " " * sizes.pop()))

    async with client_of(handler) as client:
        request = Request("/v1/x", {}, "line 1", expect="Paris")
        with pytest.raises(WrongAnswerError, match="over 1 MiB"):
            await client.send(request)
        assert await asyncio.wait_for(client.send(request), 30)
