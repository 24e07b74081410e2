"""The steps that vary the number of tokens in a step, and the length of a context. It does no I/O.

Mixtures of experts, FP8 layers and LoRA choose a kernel by a step's token count, from tables that differ by
model, GPU and vLLM version. So the sizes here come from the engine's limits, and from no such table.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from glowplug_agent.api.config import Step
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.warmup import capacity
from glowplug_agent.warmup.actions import Action, Ladder, PlannedStep
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.ladder import ALIGNMENT
from glowplug_agent.warmup.messages import MEMORY_REMEDY
from glowplug_agent.warmup.needs import need, need_a_route
from glowplug_plugin.channel import ADAPTER_TAG

# From one rung to the next. The narrowest range that a tuned table gives one kernel spans 1.4.
RATIO = 1.25
# The shares of the warm-up's remaining time after which a ladder stops.
PREFILL_SHARE, CONTEXT_SHARE = 1 / 8, 1 / 30


@dataclass(frozen=True)
class Target:
    """The weights that a request runs on: the base model, an adapter, or the LoRA kernels with no adapter."""

    model: str
    tag: str = ""


def targets(engine: Engine, left_out: Collection[str]) -> list[Target]:
    base = Target(engine.model)
    if Step.LORA in left_out:
        return [base]
    if engine.adapters:
        # The one that vLLM used last, so that none is evicted.
        return [base, Target(engine.adapters[-1])]
    return [base, Target(engine.model, ADAPTER_TAG)] if engine.warms_absent_adapters else [base]


def prompts(engine: Engine, lengths: Sequence[int], target: Target, **options: object) -> Request | None:
    """One request with a prompt of each length, or None if no built-in request fits the model."""
    # They differ, or all but the first would be found in the prefix cache.
    ids = [requests.tokens(length, engine.limits.vocab_size, offset) for offset, length in enumerate(lengths)]
    if "generate" not in engine.tasks:
        # A vector for each token of a full step would be an answer of hundreds of megabytes.
        pooled = requests.pooled(set(engine.tasks) - {"token_embed"}, target.model, ids)
        forms = [pooled, *pooled.fallbacks] if pooled else []
        return requests.first_accepted([replace(form, tag=target.tag, fallbacks=()) for form in forms])
    request = requests.completion(
        target.model, ids[0] if len(ids) == 1 else ids, **{"max_tokens": 1} | options
    )
    return replace(request, tag=target.tag)


def ladder(engine: Engine, rungs: Sequence[Sequence[int]], target: Target, **options: object) -> Ladder:
    def make(lengths: Sequence[int]) -> Action:
        request = prompts(engine, lengths, target, **options)
        assert request
        return engine.dialect.fit(request, tokenizer=engine.tokenizer)

    limits = capacity.longest_prompt(engine), capacity.most_prompts(engine), capacity.tokens_at_once(engine)
    return Ladder(rungs, make, *limits, PREFILL_SHARE)


def largest_step(engine: Engine) -> int:
    """The most tokens that a ladder can bring into one step. Some of its prompts only lead the others."""
    room = capacity.longest_prompt(engine) * max(1, capacity.most_prompts(engine) - 2)
    return max(1, min(capacity.longest_step(engine), room, capacity.tokens_admitted(engine) // 2))


def bands(top: int, ratio: float) -> Iterator[range]:
    """Cuts the sizes from 1 to `top` into ranges, each of which ends `ratio` times higher than it starts."""
    low = 1
    while low <= top:
        high = min(top + 1, max(low + 1, round(low * ratio)))
        yield range(low, high)
        low = high


def _rung(band: range) -> list[int]:
    """The band's last sizes that are odd, a multiple of 16, and half-way between two such multiples."""
    kinds = (lambda size: size % 2, lambda size: size % ALIGNMENT == 0, lambda size: size % ALIGNMENT == 8)
    found = {size for kind in kinds for size in itertools.islice(filter(kind, reversed(band)), 1)}
    return sorted(found or band[-1:])


def takes_prompts(engine: Engine) -> bool:
    """Whether the engine accepts prompts of any length, and runs them through its model."""
    dialect = engine.dialect
    if "generate" in engine.tasks:
        return bool(dialect.completions or dialect.chat) and not dialect.encoder_only
    return prompts(engine, [1], Target(engine.model)) is not None


def _need_long_prompts(engine: Engine, skip: Collection[str]) -> None:
    need(Step.LONG_PROMPT not in skip, "`warmup.skip` names `long-prompt`.")
    need(engine.measured, "It needs the plugin.")
    need(not engine.cpu, "No kernel is compiled for a prompt's size on the CPU.")
    if "generate" in engine.tasks:
        need_a_route(engine)
    need(takes_prompts(engine), "No built-in request fits the model.")


def prefill_sizes(engine: Engine, skip: Collection[str] = ()) -> PlannedStep:
    _need_long_prompts(engine, skip)
    rungs = [_rung(band) for band in bands(largest_step(engine), RATIO)]
    whole = [ladder(engine, rungs, target) for target in targets(engine, skip)]
    # Any first use makes the lasting buffers, and `long-prompt` those of the largest step.
    few = [ladder(engine, [rungs[len(rungs) * 3 // 4][:1]], target) for target in targets(engine, skip)]
    return PlannedStep(Step.PREFILL_SIZES, whole, sweep=True, spot_checks=few)


def full_context(engine: Engine, skip: Collection[str] = ()) -> PlannedStep:
    """Prompts that double up to the model's length. Each extends the last, which the prefix cache holds."""
    _need_long_prompts(engine, skip)
    need_a_route(engine)
    step, longest = engine.limits.max_num_batched_tokens, capacity.longest_prompt(engine)
    need(longest > step, "The longest prompt fits in one step.")
    need(capacity.step_fits(engine), f"A full step does not fit in GPU memory. {MEMORY_REMEDY}")
    rungs = [[longest >> halvings] for halvings in reversed(range((longest // (step + 1)).bit_length()))]
    doubling = ladder(engine, rungs, Target(engine.model), max_tokens=2, cache_salt="glowplug-context")
    action = replace(doubling, one_step=False, time_share=CONTEXT_SHARE)
    return PlannedStep(Step.FULL_CONTEXT, [action], sweep=True, spot_checks=[])
