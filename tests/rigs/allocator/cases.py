"""The labelled runs. Each draws its sizes and times from its seed. Sizes are in MiB."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from tests.rigs.allocator import loads

SECONDS = 1200
# How much there is of something, by the seconds since the run's onset.
Curve = Callable[[float], float]


def nothing(_: float) -> float:
    return 0


@dataclass(frozen=True)
class Plan:
    load: loads.Load = loads.wandering
    # What the device has left for steps.
    free: int = 13000
    # Without one, the only warm-up is `warm_up`, whose blocks stay cached.
    arena: bool = True
    warm_up: loads.Step = loads.HEAVIEST
    # Tensors that outlive their step: for ever, or until newer ones evict them.
    leaked: Curve = nothing
    cached: Curve = nothing
    outside: Curve = nothing
    neighbour: Curve = nothing
    # Which pids the driver lists: the "host"'s, the "container"'s, or "none".
    pids: str = "host"
    # As a part of the room that the container has below its limit.
    host: Curve = nothing
    host_limit: bool = True
    # Whether vLLM tells the size of `cached`, and of a cache on the host, with what that holds when full.
    accounted: bool = False
    host_cached: Curve = nothing
    host_capacity: float = 0
    flush: bool = False
    rewarm_every: int = 0
    # When the fault or the growth begins. None is at random, in the first four minutes.
    onset: int | None = None


def spread(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def rising(rate: float) -> Curve:
    return lambda seconds: rate * seconds


def linear(size: float, seconds: float) -> Curve:
    return lambda now: size * min(1, now / seconds)


def easing(size: float, seconds: float) -> Curve:
    """As a cache does whose hits grow with it. It is 95% full after `seconds`."""
    return lambda now: size * (1 - math.exp(-3 * now / seconds))


def any_load(rng: random.Random) -> loads.Load:
    return rng.choice([loads.wandering, loads.full, loads.idle_periods, loads.bursts])


def _cache(rng: random.Random) -> Plan:
    curve = rng.choice([linear, easing])(rng.uniform(128, 1536), rng.uniform(10, 240))
    return Plan(any_load(rng), cached=curve)


def _neighbour(rng: random.Random) -> Plan:
    curve = linear(rng.uniform(2500, 4500), spread(rng, 60, 1000))
    return Plan(any_load(rng), neighbour=curve, pids=rng.choice(["host", "container", "none"]))


def _host_levels_off(rng: random.Random) -> Plan:
    curves = [linear(rng.uniform(0.1, 0.45), spread(rng, 30, 900))]
    curves.append(easing(rng.uniform(0.1, 0.65), spread(rng, 30, 900)))
    return Plan(any_load(rng), host=rng.choice(curves))


def _in_intervals(rate: float) -> Curve:
    """It grows for 90 s of every 180."""
    return lambda seconds: rate * (seconds // 180 * 90 + min(90, seconds % 180))


def _leak(rng: random.Random, low: float, high: float, free: int, rewarm_every: int = 0) -> Plan:
    return Plan(any_load(rng), free, leaked=rising(spread(rng, low, high)), rewarm_every=rewarm_every)


def _accounted_cache(rng: random.Random, leak: float = 0) -> Plan:
    return Plan(free=24000, cached=linear(rng.uniform(1024, 2048), 600), accounted=True, leaked=rising(leak))


def _accounted_host_cache(size: float, seconds: float, leak: float = 0) -> Plan:
    return Plan(host=rising(leak), accounted=True, host_cached=linear(size, seconds), host_capacity=size)


ONE_TOKEN = loads.Step(1, 1)
Cases = dict[str, Callable[[random.Random], Plan]]

HEALTHY: Cases = {
    "Steady full load": lambda _: Plan(loads.full),
    "Long idle spells": lambda _: Plan(loads.idle_periods),
    "Bursts": lambda _: Plan(loads.bursts),
    "Random steps": lambda _: Plan(loads.random_steps),
    "A cache fills and levels off": _cache,
    "A neighbour grows on the GPU": _neighbour,
    "Host memory levels off": _host_levels_off,
    "Host memory grows with no limit": lambda rng: Plan(
        any_load(rng), host=rising(1 / spread(rng, 400, 1500)), host_limit=False
    ),
    "Rewarms under load": lambda rng: Plan(any_load(rng), rewarm_every=rng.randint(100, 400)),
    "vLLM's cache of 1 to 2 GiB fills for 10 minutes": _accounted_cache,
    "vLLM's host cache levels off near the limit": lambda rng: _accounted_host_cache(
        rng.uniform(0.7, 0.9), 600
    ),
}

# By their right verdict.
FAULTS: dict[str, Cases] = {
    "Fragmenting": {
        "No warm-up, room to spare": lambda rng: Plan(
            loads.ramp_to(rng.randint(150, 350)), 60000, arena=False, warm_up=ONE_TOKEN, onset=0
        )
    },
    "Thrashing": {
        "No warm-up, a full device": lambda rng: Plan(
            loads.ramp_to(rng.randint(700, 1024)), arena=False, warm_up=ONE_TOKEN, onset=0
        )
    },
    "Flushed": {"The cache is emptied": lambda rng: Plan(loads.ramp_to(rng.randint(16, 512)), flush=True)},
    "Leaking": {
        "Leak of 1 to 8 MiB/s": lambda rng: _leak(rng, 1, 8, free=24000),
        "Leak of 8 to 64 MiB/s": lambda rng: _leak(rng, 8, 64, free=36000),
        "Leak that comes and goes": lambda rng: Plan(free=24000, leaked=_in_intervals(spread(rng, 3, 12))),
        "Leak, and a Rewarm every 2 minutes": lambda rng: _leak(rng, 1, 8, free=24000, rewarm_every=120),
        "Leak beside vLLM's filling cache": lambda rng: _accounted_cache(rng, leak=spread(rng, 1, 8)),
    },
    "OutsideTorch": {
        "1 to 16 MiB/s outside torch": lambda rng: Plan(
            any_load(rng),
            24000,
            outside=rising(spread(rng, 1, 16)),
            neighbour=linear(2000, 300),
            pids=rng.choice(["host", "container"]),
        )
    },
    "HostGrowth": {
        "Host limit in 8 to 25 minutes": lambda rng: Plan(
            any_load(rng), host=rising(1 / spread(rng, 480, 1500))
        ),
        "Host leak beside vLLM's filling cache": lambda rng: _accounted_host_cache(
            0.4, 600, leak=0.6 / spread(rng, 600, 1500)
        ),
        "vLLM's host cache does not fit": lambda rng: _accounted_host_cache(
            1.5, 1.5 * spread(rng, 480, 1500)
        ),
    },
}

# Healthy, but vLLM does not tell their size, so until they level off nothing tells them from a fault.
LOOKALIKES: Cases = {
    "A cache of 1 to 2 GiB fills for 10 minutes": lambda rng: Plan(
        cached=linear(rng.uniform(1024, 2048), 600)
    ),
    "Host memory levels off near the limit": lambda rng: Plan(host=linear(rng.uniform(0.7, 0.9), 600)),
}

ALL: Cases = HEALTHY | {name: case for cases in FAULTS.values() for name, case in cases.items()} | LOOKALIKES
VERDICTS = {name: verdict for verdict, cases in FAULTS.items() for name in cases}
