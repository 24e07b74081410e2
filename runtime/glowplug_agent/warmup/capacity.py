"""How much work a built-in request may give an engine, within its limits and its free GPU memory."""

import sys

from glowplug_agent.warmup.engine import Engine

# A prefill on the CPU is slow, and has no allocator to size.
CPU_PROMPT_TOKENS = 256


def _share(engine: Engine) -> float:
    """The share of the largest step that fits in GPU memory. Running out in a step kills the engine."""
    return 1.0 if engine.room_bytes is None else min(1.0, engine.room_bytes / engine.needed_bytes)


def largest_batch(engine: Engine) -> int:
    return max(1, min(int(engine.max_batch * _share(engine)), prompts_admitted(engine, 2)))


def tokens_admitted(engine: Engine) -> int:
    """The most prompt tokens per core that vLLM queues before it answers 503."""
    limit = engine.limits.max_queued_tokens
    return sys.maxsize if limit is None else limit // engine.cores


def step_fits(engine: Engine) -> bool:
    """Whether any step that vLLM may schedule fits in GPU memory."""
    return _share(engine) == 1


def tokens_at_once(engine: Engine) -> int:
    """The most prompt tokens to have in flight. vLLM may put them all in one step."""
    return min(tokens_admitted(engine), sys.maxsize if step_fits(engine) else longest_step(engine))


def prompts_admitted(engine: Engine, length: int) -> int:
    return max(1, tokens_admitted(engine) // length)


def most_prompts(engine: Engine) -> int:
    """The most prompts that one request may have, if all are to run at once."""
    return min(largest_batch(engine), engine.sequences_per_request)


def longest_prompt(engine: Engine) -> int:
    """It leaves room for an answer of two tokens."""
    return max(1, min(engine.max_model_len - 2, tokens_admitted(engine)))


def longest_step(engine: Engine) -> int:
    tokens = engine.limits.max_num_batched_tokens
    return max(2, min(tokens, CPU_PROMPT_TOKENS) if engine.cpu else int(tokens * _share(engine)))
