"""Chooses the work of the speed probe. It does no I/O.

Two versions are compared by these parts, and may have different agents. So whoever changes the work of a
part must change its name or its size too.
"""

import contextlib
import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from glowplug_agent.api.config import Step
from glowplug_agent.engine import media, requests
from glowplug_agent.engine.http import Request
from glowplug_agent.warmup import capacity, prefills, sampler
from glowplug_agent.warmup.actions import Batch, PlannedStep, Together
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.media_steps import only_transcribes
from glowplug_agent.warmup.needs import NotApplicableError, need, need_a_route


@dataclass(frozen=True)
class Sizes:
    prompt_tokens: int
    answer_tokens: int
    # A batch has this many sequences at most, so that most engines run the same one.
    sequences: int
    batch_tokens: int


GPU = Sizes(prompt_tokens=1024, answer_tokens=16, sequences=256, batch_tokens=8)
# Also for an engine without the plugin, whose device is not known.
CPU = Sizes(prompt_tokens=64, answer_tokens=8, sequences=8, batch_tokens=4)
# Each is answered with a vector, and writing more of those would time little but the API server.
POOLED_SEQUENCES = 64
CLIP_SECONDS = 5
# No draft guesses such an answer. Otherwise the number of steps would depend on what the model says.
_UNGUESSABLE = requests.ENDLESS | requests.SEEDED


@dataclass(frozen=True)
class Part:
    """One thing to time. `make` returns the requests of one run, which are sent at once."""

    name: str
    size: int
    make: Callable[[], Sequence[Request]] = field(repr=False)


def parts(engine: Engine, left_out: Collection[str] = ()) -> list[Part]:
    """The parts that fit the engine. One whose like a step in `left_out` would have warmed is left out.

    Raises NotApplicableError if there is none.
    """
    if only_transcribes(engine):
        need(Step.TRANSCRIPTION not in left_out, "The step `transcription` was left out.")
        # These routes cannot fix an answer's length, or make clips share a step.
        return [Part("prefill", CLIP_SECONDS, lambda: [_transcription(engine)])]
    if "generate" in engine.tasks:
        need_a_route(engine)
    need(prefills.takes_prompts(engine), "No built-in request fits the model.")
    sizes, found = GPU if engine.measured and not engine.cpu else CPU, []
    for build, step in ((_prefill, Step.LONG_PROMPT), (_decode, None), (_batch, Step.FULL_BATCH)):
        with contextlib.suppress(NotApplicableError):
            found += [] if step in left_out else [build(engine, sizes)]
    need(found, "The steps `long-prompt` and `full-batch` were left out.")
    return found


def rehearsal(engine: Engine, left_out: Collection[str]) -> list[PlannedStep]:
    """One run of each part for `verify`, whose proof then covers the probe. A CPU has nothing to prove."""
    if engine.cpu or Step.SPEED in left_out:
        return []
    try:
        runs = [Together(part.make()) for part in parts(engine, left_out)]
    except NotApplicableError:
        return []
    return [PlannedStep(Step.SPEED, runs, tolerant=True)]


def _fit(engine: Engine, request: Request) -> Request:
    return engine.dialect.fit_request(request, tokenizer=engine.tokenizer)


def _prompts(engine: Engine, lengths: Sequence[int]) -> list[Request]:
    # The client gives each request a new `cache_salt`, so no run finds its prompt in the prefix cache.
    request = prefills.prompts(engine, lengths, prefills.Target(engine.model))
    assert request
    return [_fit(engine, request)]


def _prefill(engine: Engine, sizes: Sizes) -> Part:
    length = min(sizes.prompt_tokens, capacity.longest_prompt(engine), capacity.tokens_at_once(engine))
    return Part("prefill", length, lambda: _prompts(engine, [length]))


def _answering(engine: Engine, name: str, tokens: int) -> tuple[str, Request]:
    """A part's name, and its request for an answer of `tokens`."""
    need(
        "generate" in engine.tasks and tokens <= engine.max_model_len - 2, "It cannot answer at that length."
    )
    if not engine.limits.speculative:
        return name, _fit(engine, sampler.short(engine, max_tokens=tokens))
    # Drafting in vain is slower than not drafting, and says nothing of how fast users' answers are.
    return f"speculative-{name}", _fit(engine, sampler.short(engine, max_tokens=tokens, **_UNGUESSABLE))


def _decode(engine: Engine, sizes: Sizes) -> Part:
    name, request = _answering(engine, "decode", sizes.answer_tokens)
    return Part(name, sizes.answer_tokens, lambda: [request])


def _batch(engine: Engine, sizes: Sizes) -> Part:
    count = min(sizes.sequences, capacity.largest_batch(engine))
    if "generate" not in engine.tasks:
        inputs = min(count, POOLED_SEQUENCES)
        return Part("batch", inputs, lambda: _prompts(engine, [2] * inputs))
    name, request = _answering(engine, "batch", sizes.batch_tokens)
    batch = Batch(count, request)
    return Part(name, count, lambda: [*batch.requests(sizes.batch_tokens, engine.sequences_per_request)])


def _transcription(engine: Engine) -> Request:
    # vLLM keeps the encoder's output for a clip that it has heard.
    clip = media.wav(CLIP_SECONDS, seed=secrets.randbits(24))
    first, second = (
        requests.transcription(engine.model, clip, language=language, max_completion_tokens=1)
        for language in ("en", None)
    )
    return replace(first, fallbacks=(second,))
