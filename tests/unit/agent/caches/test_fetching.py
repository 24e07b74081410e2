"""A new pod takes its siblings' caches, and any fault gives a cold start with a reason."""

import asyncio
import gzip
import shutil

import pytest
from aiohttp import web

from glowplug_agent.caches import download, fetcher
from glowplug_agent.server.status import status_of
from glowplug_plugin import cache_files, cache_restore
from glowplug_plugin.cache_files import Fetched, Proved
from tests.rigs.archives import files_in, put, tar_of


def answering(status, **options):
    async def answer(*_):
        return web.Response(status=status, **options)

    return answer


async def begun(request, first):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(first)
    return response


async def stalls(request, data):
    await begun(request, data[:100])
    await asyncio.Event().wait()


async def trickles(request, data):
    response = await begun(request, b"")
    for byte in data:
        await response.write(bytes([byte]))
        await asyncio.sleep(0.01)


async def dies(request, data):
    response = await begun(request, data[:100])
    request.transport.abort()
    return response


async def never_ends(request, data):
    response = await begun(request, data)
    for _ in range(100):
        await response.write(data)
    await asyncio.Event().wait()


async def alters(_, data):
    return web.Response(body=data.replace(b"donor", b"other"))


async def compresses(_, data):
    return web.Response(body=gzip.compress(data), headers={"Content-Encoding": "gzip"})


async def redirects(request, _):
    return None if request.query else web.Response(status=307, headers={"Location": f"{request.path}?a=1"})


FAULTS = {
    "dead": ({"dead": True}, "DonorFailed", "cannot be reached"),
    "refusing": ({"answer": answering(401, text="donor-1-secret")}, "DonorFailed", "answered 401"),
    "busy": ({"answer": answering(503)}, "DonorFailed", "busy"),
    "dying": ({"answer": dies}, "DonorFailed", "broke off"),
    "redirecting": ({"answer": redirects}, "DonorFailed", "answered 307"),
    "stalling": ({"answer": stalls}, "TooSlow", "stalled"),
    "trickling": ({"answer": trickles}, "TooSlow", "stalled"),
    "endless": ({"answer": never_ends}, "Refused", "more than the size"),
    "altering": ({"answer": alters}, "Refused", "digest"),
    "compressing": ({"answer": compresses}, "Refused", "digest"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_faulty_donor_gives_a_cold_start_with_the_reason(sharing, monkeypatch, caplog, fault):
    options, reason, words = FAULTS[fault]
    if reason == "TooSlow":
        monkeypatch.setattr(download, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(fetcher, "PATIENCE_SECONDS", 0.1)
    sharing.annotate(await sharing.donor(**options))
    await sharing.pod.start_agent()
    await sharing.pod.until(lambda: Fetched.load(sharing.folder).base_failures and not sharing.is_held)
    caches = await sharing.restore()
    assert (caches.source, caches.reason) == ("None", reason)
    assert "From donor-1: " in caches.message
    assert words in caches.message
    assert "secret" not in caches.message + caplog.text
    assert not sharing.triton.exists()
    assert not list(sharing.folder.glob("fetched-*"))


async def test_one_base_and_every_learned_archive_are_taken(sharing, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    donors = [await sharing.donor(answer=alters)]
    donors += [await sharing.donor(learned=tar_of(f"triton/late-{number}")) for number in (2, 3)]
    caches = await sharing.take_from(*donors)
    assert (caches.source, caches.reason, caches.donors) == ("Sibling", "", ["donor-2", "donor-3"])
    assert caches.size_bytes == 3 * len(tar_of("triton/a"))
    assert files_in(sharing.triton) == {"donor-2", "late-2", "late-3"}


async def test_failed_learned_archive_is_named_and_does_not_cost_the_base(sharing):
    dead = await sharing.donor(learned=tar_of("triton/late"), dead=True)
    caches = await sharing.take_from(await sharing.donor(learned=tar_of("../out")), dead)
    assert (caches.source, caches.reason, caches.donors) == ("Sibling", "", ["donor-2"])
    assert "From donor-1: it cannot be reached" in caches.message
    assert "From donor-2: the archive holds a path outside" in caches.message


async def test_archive_that_the_plugin_refuses_is_reported(sharing):
    caches = await sharing.take_from(await sharing.donor(b"rubbish"))
    assert (caches.source, caches.reason) == ("None", "Refused")


async def test_learned_archive_that_another_donor_gives_is_not_missing(sharing):
    same = tar_of("triton/late")
    donors = [await sharing.donor(learned=same, dead=True), await sharing.donor(learned=same)]
    assert "missing" not in (await sharing.take_from(*donors)).message


async def test_donor_that_stalled_once_is_asked_again(sharing, monkeypatch):
    async def stalls_at_first(request, data):
        return await stalls(request, data) if len(sharing.asked) < 2 else None

    monkeypatch.setattr(download, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(fetcher, "RETRY_SECONDS", 0.05)
    sharing.annotate(await sharing.donor(answer=stalls_at_first))
    await sharing.pod.start_agent()
    await sharing.pod.until(lambda: Fetched.load(sharing.folder).archives)
    assert (await sharing.restore()).source == "Sibling"


async def test_busy_donor_is_asked_again(sharing):
    async def busy_at_first(*_):
        return web.Response(status=503) if len(sharing.asked) < 3 else None

    assert (await sharing.take_from(await sharing.donor(answer=busy_at_first))).source == "Sibling"


@pytest.mark.parametrize(
    ("limit", "value", "reason"), [("MAX_BYTES", 1000, "Refused"), ("SPARE_BYTES", 1 << 60, "NoSpace")]
)
async def test_archive_that_cannot_fit_is_not_asked_for(sharing, monkeypatch, limit, value, reason):
    monkeypatch.setattr(cache_files, limit, value)
    assert (await sharing.take_from(await sharing.donor())).reason == reason
    assert sharing.asked == []


async def test_size_limit_covers_all_archives_together(sharing, monkeypatch):
    monkeypatch.setattr(cache_files, "MAX_BYTES", len(tar_of("triton/a")) + 1)
    caches = await sharing.take_from(await sharing.donor(learned=tar_of("triton/late")))
    assert "over the limit" in caches.message
    assert files_in(sharing.triton) == {"donor-1"}


async def test_status_names_the_stage_while_vllm_waits_for_a_transfer(sharing):
    go = asyncio.Event()

    async def waits(*_):
        await go.wait()

    sharing.annotate(await sharing.donor(answer=waits))
    await sharing.pod.start_agent()
    assert sharing.pod.agent.message.startswith("Waiting for vLLM to start")
    restoring = asyncio.create_task(sharing.restore())
    status = await sharing.pod.until(lambda: sharing.pod.agent.stage == "caches")
    assert (status.caches.source, "stage `caches`" in status.message) == ("Pending", True)
    go.set()
    assert (await restoring).source == "Sibling"
    assert sharing.pod.agent.message.startswith("vLLM is importing")
    await sharing.warm()
    assert status_of(sharing.pod.agent).stage is None
    sharing.pod.engine.disconnect(sharing.pod.engine.server)
    status = await sharing.pod.reaches("Starting")
    assert (status.stage, "has stopped" in status.message) == (None, True)


async def test_transfer_is_given_up_when_vllm_goes_on(sharing, monkeypatch):
    monkeypatch.setattr(cache_restore, "WAIT_SECONDS", 0)
    monkeypatch.setattr(download, "STALL_SECONDS", 3600)
    sharing.annotate(await sharing.donor(answer=trickles))
    await sharing.pod.start_agent()
    await sharing.pod.until(lambda: list(sharing.folder.glob("fetched-*")))
    assert (await sharing.restore()).reason == "TooSlow"
    assert not list(sharing.folder.glob("fetched-*"))


async def test_donor_that_is_named_late_is_used_but_not_waited_for(sharing, monkeypatch):
    monkeypatch.setattr(fetcher, "PATIENCE_SECONDS", 3600)
    await sharing.pod.start_agent()
    await asyncio.sleep(0.05)
    assert sharing.is_held
    sharing.annotate()
    await sharing.pod.until(lambda: not sharing.is_held)
    sharing.annotate(await sharing.donor())
    await sharing.pod.until(lambda: Fetched.load(sharing.folder).archives)
    assert (await sharing.restore()).source == "Sibling"


@pytest.mark.parametrize("text", [b"", b'{"donors": [{"key": "a-secret"}]}'])
async def test_pod_starts_without_the_operator(sharing, monkeypatch, caplog, text):
    monkeypatch.setattr(fetcher, "PATIENCE_SECONDS", 0.05)
    put(sharing.pod.siblings_file, text)
    await sharing.pod.start_agent()
    await sharing.pod.until(lambda: not sharing.is_held)
    assert (await sharing.restore()).reason == "NoOperator"
    assert "secret" not in caplog.text


@pytest.mark.parametrize("how", ["share", "observeOnly", "run"])
async def test_pod_that_does_not_share_takes_nothing(sharing, how):
    sharing.annotate(await sharing.donor(), share=how != "share")
    if how == "run":
        sharing.pod.siblings_file = None
    await sharing.pod.start_agent(observe_only=how == "observeOnly")
    assert (await sharing.restore()).reason == ("Standalone" if how == "run" else "Off")
    assert sharing.asked == []


async def test_restarted_agent_loses_nothing_and_does_not_fetch_again(sharing):
    pod = sharing.pod
    sharing.annotate(await sharing.donor())
    await pod.start_agent()
    await pod.until(lambda: Fetched.load(sharing.folder).archives)
    await pod.stop_agent()
    await pod.start_agent()
    caches = await sharing.restore()
    await pod.stop_agent()
    await pod.start_agent()
    assert (caches.source, sharing.asked, sharing.caches) == ("Sibling", ["donor-1"], caches)
    assert not sharing.is_held


async def test_archives_are_removed_if_vllm_comes_up_without_the_plugin(sharing):
    pod = sharing.pod
    sharing.annotate(await sharing.donor())
    await pod.start_agent()
    await pod.until(lambda: Fetched.load(sharing.folder).archives)
    await pod.new_engine().start(plugin=False)
    await pod.until(lambda: sharing.caches.reason == "NoPlugin")
    assert not list(sharing.folder.glob("fetched-*"))


async def test_agent_runs_without_its_folder_for_caches(sharing):
    put(sharing.folder)
    assert (await sharing.pod.warm()).caches.reason == "NoSpace"


async def test_caches_that_vllm_died_with_are_dropped(sharing):
    await sharing.take_from(await sharing.donor())
    caches = await sharing.restore()
    assert (caches.source, caches.reason, sharing.asked) == ("None", "Dropped", ["donor-1"])
    assert not sharing.triton.exists()


async def test_restart_after_a_warm_start_is_from_disk(sharing):
    await sharing.take_from(await sharing.donor())
    await sharing.warm()
    await sharing.pod.until(lambda: Proved.load(sharing.folder).start and sharing.caches.offer)
    await sharing.pod.engine.stop()
    shutil.rmtree(sharing.triton)
    caches = await sharing.restore()
    assert (caches.source, caches.reason, files_in(sharing.triton)) == ("Disk", "", {"donor-1"})


async def test_status_gives_the_time_saved_and_what_did_not_fit(sharing):
    await sharing.take_from(await sharing.donor())
    times = {"process": 0, "imports": 10, "weights": 500, "capture": 520}
    records = {"first_start_seconds": 100, "problem": "Records cannot be written."}
    caches = await sharing.warm(times=times, records=records, model_compile="Built")
    assert caches.saved_seconds == round(70 - sharing.pod.agent.record.report.seconds, 1)
    assert "torch.compile cache did not fit" in caches.message
    assert "Records cannot be written." in caches.message


async def test_caches_on_a_volume_are_reported_with_their_size(sharing):
    put(sharing.triton / "a", bytes(77))
    await sharing.take_from(share=False)
    await sharing.warm(records={"first_start_seconds": 100})
    caches = (await sharing.pod.until(lambda: sharing.caches.size_bytes)).caches
    assert (caches.source, caches.reason, caches.size_bytes, caches.offer) == ("Disk", "Off", 77, None)
    assert not list(sharing.folder.glob("offered*"))
