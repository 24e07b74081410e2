"""Seeded traffic that the plan does not send, with which `verify` looks for what is still cold. No I/O.

A pass draws one size from each band of sizes, so that it reaches every part of the range, and other passes
draw other sizes. A seed gives the same pass in every pod, so whatever it provokes shows in the first.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from random import Random
from typing import TypeVar

from glowplug_agent.api.config import Step
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.requests import Options
from glowplug_agent.warmup import capacity, media_steps, prefills, sampler
from glowplug_agent.warmup.actions import Action, Batch, Beside
from glowplug_agent.warmup.engine import Engine

T = TypeVar("T")

# The seed of the short pass. Whole passes count from 1.
SHORT_SEED = 0
# How many sequences decode while prompts arrive, and how many prompts arrive at once.
MOST_DECODING, MOST_ARRIVING = 48, 20
# Enough to last until the prompts arrive. More would only keep the API server busy.
DECODED_TOKENS = 32
SMALL_BATCH, SMALL_STEP = 8, 64
# The step that first sends an option, if that is not `sampler-kernels`.
_STEP_OF = {
    "logprobs": Step.LOGPROBS,
    "structured_outputs": Step.JSON_SCHEMA,
    "logprob_token_ids": Step.LOGPROB_TOKEN_IDS,
}
# Options of which a request can have only one.
_EXCLUSIVE = (
    {"structured_outputs", "allowed_token_ids"},
    {"logprobs", "logprob_token_ids"},
    {"greedy", "temperature"},
    {"greedy", "n"},
)


def _draws(engine: Engine, rng: Random) -> dict[str, Callable[[], Options]]:
    """For each sampling option that the engine takes, a function that draws a value."""

    def ids(most: int) -> list[int]:
        return sorted(set(requests.tokens(rng.randint(1, most), engine.limits.vocab_size, rng.randrange(99))))

    def logprobs() -> int:
        return rng.randint(0, sampler.most_logprobs(engine, sampler.MAX_PAIRED_LOGPROBS))

    draws: dict[str, Callable[[], Options]] = {
        "greedy": lambda: requests.GREEDY,
        "temperature": lambda: {"temperature": rng.choice([1, 0.3, 1.4])},
        "top_p": lambda: {"top_p": rng.choice([0.3, 0.95])},
        "top_k": lambda: sampler.top_k_option(engine) and {"top_k": rng.choice([1, 16, 100])},
        "min_p": lambda: {"min_p": 0.1},
        "seed": lambda: {"seed": rng.getrandbits(40)},
        "penalties": lambda: dict([rng.choice(list(requests.PENALTIES.items()))]),
        "logit_bias": lambda: {"logit_bias": dict.fromkeys(map(str, ids(20)), 1)},
        "allowed_token_ids": lambda: {"allowed_token_ids": ids(20)},
        "min_tokens": lambda: {"min_tokens": 1, "ignore_eos": False},
        "logprobs": lambda: {"logprobs": logprobs()},
        "n": lambda: {"n": min(2, capacity.most_prompts(engine))},
    }
    if engine.tokenizer:
        draws["bad_words"] = lambda: {"bad_words": ["cold", "very cold"][: rng.randint(1, 2)]}
        draws["structured_outputs"] = lambda: requests.JSON_SCHEMA
    if engine.limits.thinking:
        draws["thinking"] = lambda: {"thinking_token_budget": rng.randint(0, 2)}
    if engine.token_id_kernels:
        draws["logprob_token_ids"] = lambda: {"logprobs": 0, "logprob_token_ids": ids(40)}
    return draws


class _Pass:
    """The traffic of one seed."""

    def __init__(self, engine: Engine, seed: int, left_out: Collection[str]) -> None:
        self._engine, self._rng = engine, Random(seed)
        # A CPU is slow and compiles nothing by size, so all its passes are short.
        self._is_short = seed == SHORT_SEED or engine.cpu
        self._left_out = left_out
        self._draws = {
            name: draw
            for name, draw in _draws(engine, self._rng).items()
            if _STEP_OF.get(name, Step.SAMPLER_KERNELS) not in left_out
        }
        self._targets = prefills.targets(engine, left_out)
        self._step = min(
            prefills.largest_step(engine), SMALL_STEP if Step.LONG_PROMPT in left_out else 1 << 30
        )
        # Half of the context is left for the answer.
        self._longest = max(1, min(capacity.longest_prompt(engine) // 2, self._step))
        self._salt = f"glowplug-{seed}"
        # Some options take more memory than vLLM has measured, and running out kills the engine.
        is_roomy = engine.room_bytes is None or engine.room_bytes >= 2 * engine.needed_bytes
        largest = max(1, capacity.largest_batch(engine) // (1 if is_roomy else 2))
        self._batch = min(largest, SMALL_BATCH) if self._is_short or Step.FULL_BATCH in left_out else largest

    def _some(self, many: Sequence[T], count: int) -> Sequence[T]:
        return self._rng.sample(many, min(count, len(many))) if self._is_short else many

    def _up_to(self, top: int) -> int:
        """A number from 1 to `top`, as likely to have few digits as many."""
        return max(1, min(top, int((top + 1) ** self._rng.random())))

    def _sizes(self, top: int, ratio: float) -> list[int]:
        """A size from each band. Alignment chooses kernels too, so half are rounded to a power of two."""
        sizes = []
        for band in prefills.bands(top, ratio):
            multiple = self._rng.choice([1, 1, 1, 1, 2, 4, 8, 16])
            sizes.append(self._rng.choice([size for size in band if size % multiple == 0] or band))
        return sizes

    def _options(self, names: Sequence[str]) -> Options:
        options: Options = {}
        for place, name in enumerate(names):
            if not any({name, earlier} in _EXCLUSIVE for earlier in names[:place]):
                options |= self._draws[name]()
        return options

    def _any_options(self) -> Options:
        """Options for a request whose sequences are counted, and so without `n`."""
        names = sorted(self._draws.keys() - {"n"})
        return self._options(self._rng.sample(names, self._rng.randint(0, min(4, len(names)))))

    def _request(self, lengths: Sequence[int], options: Options) -> Request:
        """A request for any of the targets. With speculation, half repeat one token, which gets drafts."""
        request = prefills.prompts(self._engine, lengths, self._rng.choice(self._targets), **options)
        assert request
        drafts = self._engine.limits.speculative and Step.SPECULATION not in self._left_out
        if drafts and "response_format" not in options and self._rng.random() < 0.5:
            return sampler.repeating(self._engine, request)
        return request

    def _stream(self, rows: int, tokens: int, options: Options) -> Request:
        length = {"max_tokens": min(tokens, self._engine.max_model_len // 2), "stream": True}
        return self._request([min(self._longest, 4)] * rows, length | options)

    def prefills(self) -> Iterator[Action]:
        for target in self._some(self._targets, 1):
            # The short pass takes its sizes from the cheap end.
            sizes = self._sizes(max(1, self._step // 8) if self._is_short else self._step, prefills.RATIO)
            rungs = [[size] for size in sorted(self._some(sizes, 2))]
            yield prefills.ladder(self._engine, rungs, target)

    def pairs(self) -> Iterator[Action]:
        """Every two options in one request, and some with the logprobs of their prompt."""
        for pair in self._some(list(itertools.combinations(self._draws, 2)), 2):
            # A draft comes after the first token.
            options = {"max_tokens": 4 if self._engine.limits.speculative else 1} | self._options(pair)
            if self._rng.random() < 0.1 and Step.PROMPT_LOGPROBS not in self._left_out:
                options["prompt_logprobs"] = self._rng.randint(0, sampler.most_logprobs(self._engine, 5))
            yield self._request([self._up_to(min(8, self._longest))], options)

    def batches(self) -> Iterator[Action]:
        """Batches of copies of one prompt, in which one more row has options that act on all."""
        for size in self._some(self._sizes(self._batch, 2)[1:], 1):
            length = self._up_to(min(self._longest, self._step // size))
            yield Batch(size, self._request([length], {}), self._stream(1, 1024, self._any_options()))

    def arrivals(self) -> Iterator[Action]:
        """Prompts of mixed lengths that arrive while other sequences decode."""
        most = min(self._batch, capacity.most_prompts(self._engine))
        for decoding in self._some(self._sizes(min(most - 1, MOST_DECODING), 1.5), 1):
            for _ in self._some(range(3), 1):
                count = self._up_to(min(most - decoding, MOST_ARRIVING))
                lengths = [self._up_to(min(self._longest, self._step // count)) for _ in range(count)]
                arriving = self._request(lengths, {"max_tokens": 2} | self._any_options())
                yield Beside(self._stream(decoding, DECODED_TOKENS, {}), [arriving])

    def shared_prefixes(self) -> Iterator[Action]:
        """A prompt, and then others that continue it or are a part of it."""
        most = min(self._batch, capacity.most_prompts(self._engine), MOST_ARRIVING)
        for length in [] if self._is_short else self._sizes(min(self._longest, self._step // 2), 4)[1:]:
            first = requests.tokens(length, self._engine.limits.vocab_size, length)
            count = self._up_to(min(most, capacity.tokens_at_once(self._engine) // (2 * length)))
            later = [first + requests.tokens(self._up_to(length) - 1, 1000, row) for row in range(count)]
            options: Options = {"cache_salt": self._salt}
            yield requests.completion(self._engine.model, first, **options)
            yield requests.completion(self._engine.model, later, **options)


def traffic(engine: Engine, seed: int, left_out: Collection[str] = ()) -> list[Action]:
    """One pass, which is empty if no built-in request fits the engine.

    A step may be in `left_out` because its work harms the engine. So the pass has no prompt of many tokens
    without `long-prompt`, no large batch without `full-batch`, and no option without its own step.
    """
    actions: list[Action] = []
    if prefills.takes_prompts(engine):
        made = _Pass(engine, seed, left_out)
        kinds = [made.prefills]
        if "generate" in engine.tasks:
            kinds += [made.pairs, made.batches, made.arrivals, made.shared_prefixes]
        actions += (engine.dialect.fit(each, tokenizer=engine.tokenizer) for kind in kinds for each in kind())
    if seed != SHORT_SEED and capacity.step_fits(engine):
        actions += media_steps.varied(engine, Random(seed), left_out)
    return actions
