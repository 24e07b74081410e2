"""The agent's port is open to the whole cluster."""

import asyncio
import contextlib

import pytest

from glowplug_agent.server import routes

HEAD = b"GET /readyz HTTP/1.1\r\nHost: a\r\n"


async def send(pod, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", pod.port)
    writer.write(data)
    return reader, writer


async def until_closed(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        return await asyncio.wait_for(reader.read(), 20)
    return b""


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01 secret-looking \xff\x00\r\n\r\n",
        b"GET /" + b"secret-looking" * 100_000,
        HEAD + b"X: secret-looking\r\n" * 100_000,
        HEAD + b"Content-Length: -1\r\n\r\n",
        b"POST /status HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999\r\n\r\n" + b"x" * (8 << 20),
    ],
    ids=["noise", "long-line", "many-headers", "bad-length", "huge-body"],
)
async def test_malformed_or_huge_request_is_dropped_and_leaves_nothing_in_the_log(pod, caplog, data):
    await pod.warm()
    assert b" 200 " not in await until_closed(*await send(pod, data))
    assert (await pod.get("/readyz"))[0] == 200
    assert "secret-looking" not in caplog.text
    assert "Traceback" not in caplog.text


async def test_slow_request_is_cut(pod, monkeypatch):
    await pod.start_agent()
    monkeypatch.setattr(routes, "CONNECTION_SECONDS", 0.1)
    assert await until_closed(*await send(pod, HEAD)) == b""


async def test_probe_gets_in_however_many_connections_wait(pod, monkeypatch):
    monkeypatch.setattr(routes, "CONNECTION_SECONDS", 3600)
    await pod.warm()
    waiting = [await send(pod, HEAD) for _ in range(routes.MAX_CONNECTIONS + 50)]
    assert (await pod.get("/readyz"))[0] == 200
    assert await until_closed(*waiting[0]) == b""
    for _, writer in waiting:
        writer.close()
