import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from glowplug_operator.controller.agent_scraper import MAX_BYTES, MAX_IN_FLIGHT, Scraper
from glowplug_operator.telemetry import metrics
from tests.unit.operator.fleet import pod, report

GOOD = report(pod_uid="a")
# The drift policy judges the figures, so the scraper must pass them on.
OUT_OF_RANGE = report(pod_uid="a", hangs=1 << 70)


async def scrape(handler, seconds=60):
    async def elsewhere(_):
        return web.Response(text=GOOD.model_dump_json())

    app = web.Application()
    app.add_routes([web.get("/status", handler), web.get("/elsewhere", elsewhere)])
    async with TestServer(app, host="127.0.0.1") as server:
        scraper = Scraper(server.port, seconds)
        try:
            return await scraper.read(pod(ip="127.0.0.1"))
        finally:
            await scraper.close()


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ({"text": GOOD.model_dump_json()}, GOOD),
        ({"text": GOOD.model_dump_json()[:-1] + ', "newField": 1}'}, GOOD),
        ({"text": report(pod_uid="another").model_dump_json()}, None),
        ({"text": report(pod_uid=None).model_dump_json()}, None),
        ({"text": OUT_OF_RANGE.model_dump_json()}, OUT_OF_RANGE),
        ({"text": report(pod_uid="a", version=2).model_dump_json()}, None),
        ({"text": GOOD.model_dump_json() + " " * MAX_BYTES}, None),
        ({"text": GOOD.model_dump_json(), "status": 500}, None),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, None),
        ({"body": b"\xff<html>"}, None),
    ],
    ids=[
        "good",
        "newer agent",
        "another pod",
        "no pod",
        "out of range",
        "another version",
        "huge",
        "error",
        "redirect",
        "malformed",
    ],
)
async def test_only_the_pods_own_well_formed_status_is_accepted(answer, wanted):
    async def handler(_):
        return web.Response(**answer)

    assert await scrape(handler) == wanted


async def test_agent_that_never_answers_is_given_up_on():
    async def handler(_):
        await asyncio.Event().wait()

    assert await scrape(handler, seconds=0.05) is None


class Agents:
    """Answers for the pod `a`, or hangs."""

    def __init__(self):
        self.hangs, self.hung, self.version = False, asyncio.Queue(), "first"

    async def handle(self, _):
        if self.hangs:
            self.hung.put_nowait(None)
            await asyncio.Event().wait()
        return web.Response(text=report(pod_uid="a", boot=self.version).model_dump_json())


@pytest.fixture
async def agents():
    agents, app = Agents(), web.Application()
    app.add_routes([web.get("/status", agents.handle)])
    async with TestServer(app, host="127.0.0.1") as server:
        agents.scraper = Scraper(server.port, timeout=3600, patience=3600)
        yield agents
        await agents.scraper.close()


def scrapes(result):
    return metrics.REGISTRY.get_sample_value("glowplug_operator_scrapes_total", {"result": result})


@pytest.mark.parametrize("ready", [True, False])
async def test_agent_that_begins_to_hang_does_not_hold_up_its_resource(agents, ready):
    subject = pod(ip="127.0.0.1", ready=ready)
    assert (await agents.scraper.read(subject)).boot == "first"
    agents.version = "second"
    last = await agents.scraper.read(subject)
    assert last.boot == "second"
    agents.hangs, agents.scraper._patience = True, 0.01
    for _ in range(3):
        assert await agents.scraper.read(subject) == (None if ready else last)
    await agents.hung.get()
    assert agents.hung.empty()


async def test_stuck_agents_are_not_waited_for_and_take_no_slot_from_the_others(agents):
    stuck = [pod(f"stuck-{number}", ip="127.0.0.1") for number in range(MAX_IN_FLIGHT + 5)]
    before = scrapes("unreachable"), scrapes("ok")
    # A time-out that has passed before any connection is made.
    agents.hangs, agents.scraper._timeout = True, 0
    assert not any(await asyncio.gather(*map(agents.scraper.read, stuck)))

    agents.scraper._timeout = 3600
    assert not any(await asyncio.gather(*map(agents.scraper.read, stuck)))
    for _ in range(MAX_IN_FLIGHT):
        await agents.hung.get()
    agents.hangs = False
    assert await agents.scraper.read(pod(ip="127.0.0.1"))
    assert agents.hung.empty()
    assert (scrapes("unreachable") - before[0], scrapes("ok") - before[1]) == (len(stuck), 1)


async def test_stuck_agent_that_recovers_is_accepted_again(agents):
    agents.scraper._timeout = 0
    assert await agents.scraper.read(pod(ip="127.0.0.1")) is None
    agents.scraper._timeout = 3600
    while await agents.scraper.read(pod(ip="127.0.0.1")) is None:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    agents.version = "second"
    assert (await agents.scraper.read(pod(ip="127.0.0.1"))).boot == "second"
