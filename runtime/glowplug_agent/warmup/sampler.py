"""The fewest batches that reach every variant of the sampler's kernels.

Triton compiles a kernel once for each set of its constants, and for each integer argument once more
if that is 1 or a multiple of 16. The constants here are those of vLLM 0.35's sampler.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.requests import GREEDY, PENALTIES, SEEDED, TOP_K, TOP_P, Options
from glowplug_agent.warmup.actions import Action, Batch, Beside, Together
from glowplug_agent.warmup.engine import Engine

# Up to 64 rows, top-p splits each row over a power of two that depends on the batch and on the GPU's
# processors. Above that it keeps a buffer, which grows until it has a row for each processor.
SPLIT_SIZES = (2, 4, 8, 16, 32, 64)
ABOVE_SPLIT = 200
# The logprobs kernel has no wider variant than this.
WIDEST_LOGPROBS = 1024
MAX_TOKEN_IDS = 256
# The kernel for `logprob_token_ids` has a variant for each number of logprobs. This is OpenAI's limit.
MAX_PAIRED_LOGPROBS = 20


def short(engine: Engine, **options: object) -> Request:
    """A completion with a prompt of two tokens."""
    return requests.completion(engine.model, requests.tokens(2, engine.limits.vocab_size), **options)


def held(engine: Engine, **options: object) -> Request:
    """A streamed completion that is long enough to keep running until it is closed."""
    return short(engine, max_tokens=min(1024, engine.max_model_len - 2), stream=True, **options)


def top_k_option(engine: Engine) -> Options:
    """Top-k, unless the engine may speculate on a CPU, where vLLM 0.32 reads unwritten memory and dies."""
    maybe_cpu = engine.cpu or not engine.measured
    return {} if engine.limits.speculative and maybe_cpu else TOP_K


def _one_of_each(values: Iterable[int], variant: Callable[[int], Hashable]) -> list[int]:
    first: dict[Hashable, int] = {}
    for value in values:
        first.setdefault(variant(value), value)
    return list(first.values())


def _width_variant(logprobs: int) -> Hashable:
    """Identifies the logprobs kernel's variant. A row is the token and its logprobs, padded to 2**n."""
    return logprobs.bit_length(), (logprobs + 1) % 16 == 0


def most_logprobs(engine: Engine, at_most: int) -> int:
    allowed = engine.limits.max_logprobs
    return at_most if allowed < 0 else min(allowed, at_most)


def logprob_counts(engine: Engine) -> list[int]:
    return _one_of_each(range(most_logprobs(engine, WIDEST_LOGPROBS) + 1), _width_variant)


def kernel_batches(engine: Engine, largest: int, *, every_size: bool = True) -> list[Action]:
    """Covers each sampling option alone, and top-p and top-k in batches of up to `largest`.

    Without `every_size` it is enough to make the buffers: the batches left out differ only in Triton kernels.
    """
    token = requests.tokens(1, engine.limits.vocab_size)[0]
    top_k = top_k_option(engine)
    two = {"n": min(2, largest, engine.sequences_per_request)}
    # With a temperature of 0 or 1 and nothing else, the logits stay in the model's own type.
    alone: list[Options] = [GREEDY, {"temperature": 1}, PENALTIES, {"min_p": 0.05}, two]
    alone += [{"logit_bias": {str(token): 1}}, {"allowed_token_ids": [token]}, {"min_tokens": 1}]
    alone += [{"bad_words": ["cold"]}, requests.JSON_SCHEMA | {"min_tokens": 1}] if engine.tokenizer else []
    alone += [{"thinking_token_budget": 1}] if engine.limits.thinking else []
    # FlashInfer filters a batch unless one of its rows is seeded or greedy. Then Triton does.
    alone += [seed | cut for seed in ({}, SEEDED) for cut in (TOP_P, top_k, top_k | TOP_P)]
    for count in logprob_counts(engine):
        alone += [{"logprobs": count}, GREEDY | {"logprobs": count}]
    actions: list[Action] = [short(engine, max_tokens=1, **options) for options in alone]

    top_p = short(engine, **SEEDED, **TOP_P)
    sizes = (2,) if engine.cpu else (*(SPLIT_SIZES if every_size else SPLIT_SIZES[:1]), ABOVE_SPLIT)
    for size in sorted({min(size, largest) for size in sizes} - {1}):
        actions += [Batch(size, top_p)] if every_size or size == 2 else []
        actions += [Batch(size, top_p, held(engine, **SEEDED, **top_k))]
    if largest > 1:
        actions += [Batch(2, short(engine, **SEEDED, **top_k)), Batch(2, short(engine, logprobs=0))]
    return actions


def token_id_batches(engine: Engine) -> list[Action]:
    """Covers `logprob_token_ids`: each width, beside each `logprobs` that another request may ask for."""

    def widths(logprobs: int) -> list[Request]:
        def variant(ids: int) -> Hashable:
            # One sweep is enough for the logprobs kernel's own variants.
            return (ids - 1).bit_length(), (ids + 1) % 16 == 0, logprobs or _width_variant(ids)

        counts = _one_of_each(range(max(logprobs, 1), MAX_TOKEN_IDS + 1), variant)
        ids = (requests.tokens(count, engine.limits.vocab_size) for count in counts)
        return [short(engine, max_tokens=1, logprobs=0, logprob_token_ids=each) for each in ids]

    actions: list[Action] = [*widths(0)]
    if engine.max_batch > 1:
        counts = range(1, most_logprobs(engine, MAX_PAIRED_LOGPROBS) + 1)
        actions += (Beside(held(engine, logprobs=count), widths(count)) for count in counts)
    return actions


def ends_of(sweep: Sequence[Action]) -> list[Action]:
    """The first and the last request of a sweep, which run all of its code that is not a Triton kernel."""
    last = sweep[-1]
    return [sweep[0], Beside(last.running, last.requests[-1:]) if isinstance(last, Beside) else last]


def repeating(engine: Engine, request: Request) -> Request:
    """The same completion, with one token for its prompts and answers. That gets a draft from any method."""
    [token], prompt = requests.tokens(1, engine.limits.vocab_size), request.body["prompt"]
    same = [[token] * len(each) for each in prompt] if isinstance(prompt[0], list) else [token] * len(prompt)
    return replace(request, body={**request.body, "prompt": same, "allowed_token_ids": [token]})


def draft_batches(engine: Engine, largest: int) -> list[Action]:
    """Covers the sampler of speculative drafts."""
    length = min(16, engine.max_model_len // 2)

    def drafted(**options: object) -> Request:
        return repeating(
            engine, requests.completion(engine.model, [0] * length, max_tokens=length, **options)
        )

    logprobs = {"logprobs": most_logprobs(engine, 5)}
    alone: list[Options] = [GREEDY, {}, SEEDED, TOP_P, top_k_option(engine) | TOP_P, PENALTIES]
    alone += [logprobs, GREEDY | logprobs]
    mixed = [drafted(**options) for options in alone[:largest]]
    return [*(drafted(**options) for options in alone), Together(mixed)]
