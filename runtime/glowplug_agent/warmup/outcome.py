"""The one rule that turns what a step's requests got back into its outcome. It does no I/O."""

import re
from collections.abc import Sequence

from glowplug_agent.api.config import Step
from glowplug_agent.api.status import Outcome
from glowplug_agent.engine.http import RequestError
from glowplug_agent.warmup import messages

_NO_TEMPLATE = re.compile(r"provide a chat template")
# vLLM's words for a feature that this model or these flags rule out.
_RULED_OUT = re.compile(
    r"not (yet )?support|unsupported|only (enabled|supported)|requires --|--kv-sharing-fast-prefill", re.I
)
_TOO_LONG = re.compile(r"maximum (model|context) length|encoder cache size")
# The steps whose requests have no option.
_PLAIN_STEPS = (Step.COMPLETIONS, Step.CHAT)
# The steps whose prompts cannot be cut to the model's length. A user's would not fit either.
_UNCUT_STEPS = (Step.IMAGES, Step.VIDEO, Step.AUDIO, Step.TOOL_CALLS)
# The steps whose work any plain request can ask for, however the server dislikes the form of ours.
_CORE_STEPS = (Step.SAMPLER_KERNELS, Step.LONG_PROMPT, Step.FULL_BATCH)


def lacks_template(refusal: RequestError) -> bool:
    return bool(_NO_TEMPLATE.search(str(refusal)))


def users_may_ask(refusal: RequestError, *, plain: bool = False) -> bool:
    """Whether the server may accept a user's request of the kind that it refused us, and be cold for it.

    A `plain` request asks for nothing that can be ruled out, so its "not supported" is only about its form.
    """
    if refusal.is_closed_route or lacks_template(refusal):
        return False
    if messages.lacks_decoder(refusal):
        # vLLM blames the file, and calls it unsupported.
        return True
    return plain or refusal.is_denial or not _RULED_OUT.search(str(refusal))


def decide(
    step: str,
    *,
    tokens: int,
    answers: int = 0,
    refusals: Sequence[RequestError] = (),
    warnings: Sequence[str] = (),
    note: str = "",
) -> tuple[Outcome, str]:
    """Returns a step's outcome and its detail. `tokens` were generated or, by a pooling model, taken in."""
    plain = step in _PLAIN_STEPS or (step in _CORE_STEPS and not tokens)
    cold = [
        refusal
        for refusal in refusals
        if users_may_ask(refusal, plain=plain)
        and not (step in _UNCUT_STEPS and _TOO_LONG.search(str(refusal)))
    ]
    if cold or warnings:
        # The last warning is about the largest batch, so it is the most useful.
        said = [*warnings[-1:], *([messages.refused(step, cold)] if cold else [])]
        return Outcome.WARNING, " ".join(said)
    if tokens:
        return Outcome.PASSED, f"{note} {len(refusals)} refused: {refusals[0]}.".strip() if refusals else note
    if refusals:
        return Outcome.SKIPPED, messages.NO_TEMPLATE if lacks_template(refusals[0]) else f"{refusals[0]}."
    return Outcome.SKIPPED, f"{note} {messages.NO_TOKEN}".strip() if answers else note
