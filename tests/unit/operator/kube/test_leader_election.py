import asyncio
import copy
import random
from types import SimpleNamespace

import pytest

from glowplug_operator.kube import leader_election
from glowplug_operator.kube.client import ClusterError
from glowplug_operator.kube.leader_election import ACT_SECONDS, LEASE_SECONDS, Election


class Leases:
    """One Lease behind the API server's compare-and-swap, and a clock that the test moves."""

    def __init__(self):
        self.lease, self.version, self.now = None, 0, 0.0

    async def meanwhile(self):
        """Runs before and after each request takes effect."""

    async def call(self, method, _path, body=None):
        await self.meanwhile()
        if method != "POST" and self.lease is None:
            raise ClusterError(404, "not found")
        if method != "GET":
            held = self.lease and self.lease["metadata"]["resourceVersion"]
            if body["metadata"].get("resourceVersion") != held:
                raise ClusterError(409, "conflict")
            self.version += 1
            self.lease = body | {"metadata": {"resourceVersion": self.version}}
        answer = copy.deepcopy(self.lease)
        await self.meanwhile()
        return answer

    def candidate(self, name, skew=0):
        connection = SimpleNamespace(call_at_once=self.call)
        return Election(connection, "ns", "glowplug", name, lambda: self.now + skew)


@pytest.fixture
async def race():
    leases = Leases()
    first, second = leases.candidate("first"), leases.candidate("second", skew=1e6)
    await first.campaign()
    await second.campaign()
    assert (first.is_leader(), second.is_leader()) == (True, False)
    return leases, first, second


@pytest.mark.parametrize("deleted", [False, True])
async def test_silent_leader_stops_before_the_standby_starts(race, deleted):
    leases, first, second = race
    if deleted:
        leases.lease = None
        await second.campaign()
    for leases.now, leaders in [(ACT_SECONDS, (False, False)), (LEASE_SECONDS, (False, True))]:
        await second.campaign()
        assert (first.is_leader(), second.is_leader()) == leaders


async def test_leader_that_renews_keeps_the_lease(race):
    leases, first, second = race
    for leases.now in range(0, 100, 5):
        await second.campaign()
        await first.campaign()
        assert (first.is_leader(), second.is_leader()) == (True, False)


async def test_lease_that_is_given_up_is_taken_without_a_wait_and_only_its_holder_can_give_it_up(race):
    leases, first, second = race
    await second.resign()
    assert leases.lease["spec"]["holderIdentity"] == "first"
    await first.resign()
    await second.campaign()
    assert (first.is_leader(), second.is_leader()) == (False, True)
    assert leases.lease["spec"]["leaseTransitions"] == 1


async def test_restarted_container_takes_its_own_lease_back_without_a_wait(race):
    again = race[0].candidate("first")
    await again.campaign()
    assert again.is_leader()


@pytest.mark.parametrize("seed", range(20))
async def test_two_never_lead_at_once_whatever_is_slow_or_lost(seed):
    rng, leases, leaders = random.Random(seed), Leases(), set()
    candidates = [leases.candidate(name, skew=rng.uniform(-1e5, 1e5)) for name in "abc"]

    async def meanwhile():
        for _ in range(rng.choice([0, 1, 1, 2, 60])):
            leases.now += rng.random() / 3
            leading = [each for each in candidates if each.is_leader()]
            assert len(leading) <= 1
            leaders.update(leading)
            await asyncio.sleep(0)
        if rng.random() < 0.1:
            raise ClusterError(0, "lost")

    async def compete(candidate):
        for _ in range(100):
            await (candidate.resign() if rng.random() < 0.05 else candidate.campaign(patience=600))

    leases.meanwhile = meanwhile
    await asyncio.gather(*map(compete, candidates))
    assert len(leaders) > 1


async def test_work_stops_when_a_renewal_hangs_starts_again_later_and_ends_before_the_handover(monkeypatch):
    for name in ("RENEW_SECONDS", "POLL_SECONDS", "REQUEST_SECONDS"):
        monkeypatch.setattr(leader_election, name, 0.01)
    leases, steps = Leases(), asyncio.Queue()

    async def lead():
        steps.put_nowait("started")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            steps.put_nowait(f"stopped, held by {leases.lease['spec']['holderIdentity']}")

    async def hang():
        leases.now += ACT_SECONDS
        del leases.meanwhile
        await asyncio.Event().wait()

    running = asyncio.create_task(leases.candidate("a").run(lead))
    assert await steps.get() == "started"
    leases.meanwhile = hang
    assert [await steps.get(), await steps.get()] == ["stopped, held by a", "started"]
    running.cancel()
    await asyncio.wait([running])
    assert await steps.get() == "stopped, held by a"
    assert leases.lease["spec"]["holderIdentity"] == ""
