"""Synthetic traffic. A load yields each second's steps, without end."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

MAX_SEQS, MAX_TOKENS, MAX_PROMPT_LOGPROBS, MAX_HISTORY = 1024, 8192, 2048, 1024
# A real engine takes about ten times as many. The rules see only one sample a second.
STEPS_PER_SECOND = 3
FEATURES = ("top_p", "logprobs", "penalties")


@dataclass(frozen=True)
class Step:
    seqs: int
    tokens: int
    features: frozenset[str] = frozenset()
    prompt_logprobs: int = 0
    history: int = MAX_HISTORY


HEAVIEST = Step(MAX_SEQS, MAX_TOKENS, frozenset(FEATURES), MAX_PROMPT_LOGPROBS)
Load = Callable[[random.Random], Iterator[list[Step]]]


def _follow(rng: random.Random, goals: Iterator[float], *, options: bool = True) -> Iterator[list[Step]]:
    """The batch moves towards each second's goal, while sampling options come and go."""
    seqs, features = 1.0, frozenset[str]()
    for goal in goals:
        features ^= {name for name in FEATURES if options and rng.random() < 0.08}
        steps = []
        for _ in range(STEPS_PER_SECOND):
            seqs = min(MAX_SEQS, max(1, seqs + 0.08 * (goal - seqs) + rng.gauss(0, 2)))
            prefill = int(rng.expovariate(1 / 470))
            prompt = min(prefill, MAX_PROMPT_LOGPROBS) if options and rng.random() < 0.02 else 0
            tokens = min(MAX_TOKENS, int(seqs) + prefill)
            steps.append(Step(int(seqs), tokens, features, prompt, rng.randint(1, MAX_HISTORY)))
        yield steps if goal > 0 else []


def _periods(rng: random.Random, quiet: tuple[int, int], busy: tuple[int, int], low: int) -> Iterator[float]:
    while True:
        yield from [low] * rng.randint(*quiet)
        yield from [rng.uniform(200, 1400)] * rng.randint(*busy)


def wandering(rng: random.Random) -> Iterator[list[Step]]:
    def move(goal: float, _: int) -> float:
        return goal + 0.02 * (450 - goal) + rng.gauss(0, 45)

    return _follow(rng, itertools.accumulate(itertools.count(), move, initial=450.0))


def full(rng: random.Random) -> Iterator[list[Step]]:
    return _follow(rng, itertools.repeat(1400))


def idle_periods(rng: random.Random) -> Iterator[list[Step]]:
    return _follow(rng, _periods(rng, (120, 500), (30, 240), 0))


def bursts(rng: random.Random) -> Iterator[list[Step]]:
    return _follow(rng, _periods(rng, (10, 60), (3, 25), 8))


def ramp_to(top: int) -> Load:
    """With no sampling options, over a minute."""
    return lambda rng: _follow(
        rng, (top * min(1, second / 60) for second in itertools.count()), options=False
    )


def random_steps(rng: random.Random) -> Iterator[list[Step]]:
    """Each step is drawn from all that the limits allow."""

    def draw() -> Step:
        seqs = rng.choice((MAX_SEQS, rng.randint(1, MAX_SEQS), rng.randint(1, 32)))
        prefill = rng.choice((0, MAX_TOKENS, rng.randint(0, MAX_TOKENS)))
        prompt = min(prefill, rng.choice((0, rng.randint(0, MAX_PROMPT_LOGPROBS))))
        features = frozenset(name for name in FEATURES if rng.random() < 0.5)
        return Step(seqs, min(MAX_TOKENS, seqs + prefill), features, prompt, rng.randint(1, MAX_HISTORY))

    while True:
        yield [draw() for _ in range(STEPS_PER_SECOND)]
