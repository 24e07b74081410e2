"""A warm pod offers its caches, to siblings alone."""

import asyncio
import hashlib

import aiohttp
import pytest

from glowplug_agent.caches import offer
from glowplug_agent.server import routes, transfers
from glowplug_plugin import cache_files
from tests.rigs.archives import put

# More than the sockets' buffers hold.
LARGE = 24 << 20


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def offering(sharing, size=1):
    put(sharing.triton / "kernel", bytes(size))
    await sharing.take_from()
    await sharing.warm()
    return (await sharing.pod.until(lambda: sharing.caches.offer)).caches.offer


async def get(http, sharing, digest, key=None):
    headers = {"Authorization": f"Bearer {sharing.key if key is None else key}"}
    return await http.get(f"http://127.0.0.1:{sharing.pod.port}/caches/{digest}", headers=headers)


async def compile_late(sharing, name):
    before = sharing.caches.offer.learned
    put(sharing.triton / name)
    sharing.pod.engine.workers[0]["compiles"] += 1
    sharing.pod.engine.report()
    return (await sharing.pod.until(lambda: sharing.caches.offer.learned != before)).caches.offer.learned


async def test_only_the_key_gets_an_archive(sharing, http):
    digest = (await offering(sharing)).base.digest
    assert hashlib.sha256(await (await get(http, sharing, digest)).read()).hexdigest() == digest
    for key in ("", "wrong", sharing.key + "x", "é"):
        assert (await get(http, sharing, digest, key)).status == 401
    for name in ("0" * 64, "..%2Fstart.json"):
        assert (await get(http, sharing, name)).status == 404
    assert sharing.key not in (await sharing.pod.get("/status"))[1] + (await sharing.pod.get("/metrics"))[1]


async def test_pod_without_a_key_offers_nothing_and_says_why(sharing, http):
    digest = (await offering(sharing)).base.digest
    sharing.annotate(key="")
    assert (sharing.caches.offer, sharing.caches.offer_problem) == (None, offer.NO_KEY)
    assert not sharing.pod.agent.caches.offering.admits("Bearer ")
    assert (await get(http, sharing, digest, "")).status == 401


async def test_turning_sharing_off_deletes_the_offer_and_on_brings_it_back(sharing, http):
    base = (await offering(sharing)).base
    sharing.annotate(share=False)
    assert (await get(http, sharing, base.digest)).status == 401
    await sharing.pod.until(lambda: not list(sharing.folder.glob("offered*")))
    sharing.annotate()
    assert (await sharing.pod.until(lambda: sharing.caches.offer)).caches.offer.base == base


async def test_late_compile_is_offered_and_a_lagging_annotation_still_works(sharing, http):
    await offering(sharing)
    for learned in [await compile_late(sharing, name) for name in ("late", "later")]:
        assert (await get(http, sharing, learned.digest)).status == 200


async def test_nothing_is_packed_before_the_pod_is_warm(sharing):
    await sharing.take_from()
    engine = sharing.pod.new_engine()
    engine.on_pack, engine.closed = sharing.pack, {"/v1/completions": 500, "/v1/chat/completions": 500}
    await engine.start()
    await sharing.pod.reaches("Failed")
    assert sharing.packs == []


async def test_failed_packing_is_reported_and_done_again(sharing, monkeypatch):
    put(sharing.triton / "kernel")
    await sharing.take_from()
    monkeypatch.setattr(cache_files, "SPARE_BYTES", 1 << 60)
    await sharing.warm()
    await sharing.pod.until(lambda: len(sharing.packs) == 2 and "failed" in sharing.caches.offer_problem)
    monkeypatch.setattr(cache_files, "SPARE_BYTES", 0)
    monkeypatch.setattr(offer, "RETRY_SECONDS", 0)
    await sharing.pod.until(lambda: sharing.caches.offer and not sharing.caches.offer_problem)


async def test_packing_that_never_answers_is_reported(sharing, monkeypatch):
    monkeypatch.setattr(offer, "JOB_SECONDS", 0)
    await sharing.take_from()
    sharing.pack = None
    await sharing.warm()
    await sharing.pod.until(lambda: sharing.caches.offer_problem == offer.NO_ANSWER)


async def test_transfers_are_few_and_outlive_the_limits_on_other_connections(sharing, http, monkeypatch):
    digest = (await offering(sharing, LARGE)).base.digest
    monkeypatch.setattr(routes, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(transfers, "MAX_TRANSFERS", 2)
    running = [await get(http, sharing, digest) for _ in range(2)]
    assert (await get(http, sharing, digest)).status == 503
    assert (await sharing.pod.get("/readyz"))[0] == 200
    for response in running:
        assert hashlib.sha256(await response.read()).hexdigest() == digest


@pytest.mark.parametrize("fault", ["stops reading", "leaves"])
async def test_sibling_that_does_not_finish_loses_its_place(sharing, http, monkeypatch, caplog, fault):
    digest = (await offering(sharing, LARGE)).base.digest
    monkeypatch.setattr(transfers, "MAX_TRANSFERS", 1)
    monkeypatch.setattr(transfers, "SLICE_SECONDS", 3600 if fault == "leaves" else 0.1)
    first = await get(http, sharing, digest)
    if fault == "leaves":
        first.close()
    async with asyncio.timeout(20):
        while (second := await get(http, sharing, digest)).status == 503:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    assert second.status == 200
    assert "Traceback" not in caplog.text
    first.close()
    second.close()
