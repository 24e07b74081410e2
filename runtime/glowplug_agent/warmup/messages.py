"""What the warm-up says when it falls short: what happened, the figures, and what to change."""

import re
from collections.abc import Sequence

from glowplug_agent.api.config import Step
from glowplug_agent.engine.http import RequestError, WrongAnswerError
from glowplug_agent.engine.plugin_reports import ArenaReport

MEMORY_REMEDY = "Lower `--max-num-seqs` or `--gpu-memory-utilization`."
ALL_SKIPPED = "Nothing was warmed. Take a step out of `warmup.skip`, or add requests to `warmup.requests`."
NO_PLUGIN = (
    "The plugin reports no worker, so the warm-up went by requests alone: no arena, no verification and "
    "no allocator metrics. Check that the container keeps PYTHONPATH, and that VLLM_PLUGINS, if set, "
    "names `glowplug`."
)
JOIN_REMEDY = (
    "Every node of the group needs the agent and the plugin, and the agents must reach each other by name. "
    "See the log of the workers' agents."
)
NO_TEMPLATE = "The model has no chat template."
NO_TOKEN = "Its requests were answered, but no answer counted a token."
STILL_FINDING = (
    "Requests from outside can cause that. If there were none, users may meet cold kernels: raise "
    "`warmup.timeoutSeconds`, or add requests like theirs to `warmup.requests`."
)
UNKNOWN_COMPILER = "This glowplug does not know that version of it: see whether a newer one does."
KEY_REMEDY = (
    "Give the agent the engine's key as VLLM_API_KEY, or the header that a middleware wants in "
    "`warmup.headers`."
)
AUDIO_REMEDY = (
    "vLLM says that when its image has no audio decoder. Use an image with the audio extra "
    "(`pip install 'vllm[audio]'`)"
)
_RESTART = "(for a VLLMDeployment: `glowplug repair NAME --action Restart --pod POD`)"
_NO_DECODER = re.compile(r"Invalid or unsupported audio file|install vllm\[audio\]")


def lacks_decoder(error: RequestError) -> bool:
    """Whether vLLM could not decode a sound. For a built-in request, that means a missing package."""
    return bool(_NO_DECODER.search(str(error)))


def size(count: int) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 1 << 30 else f"{count >> 20} MiB"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def unseen(compilers: Sequence[str]) -> str:
    return (
        f"The plugin sees only the files that {' and '.join(compilers)} writes. Kernels that it loads, or "
        "builds in memory, are not covered."
    )


def _or_skip(step: str) -> str:
    return f", or add `{step}` to `warmup.skip`" if step in set(Step) else ""


def arena_problem(laid: ArenaReport) -> str:
    """Says what is wrong with an arena, with the remedy, or returns nothing."""
    if laid.setting:
        return f"`{laid.setting}` in PYTORCH_CUDA_ALLOC_CONF rules out an arena. Remove that setting."
    # An arena that lacks only some of its margin may well do, and the verifying pass shows whether it does.
    if laid.size_bytes >= laid.peak_bytes:
        return ""
    if laid.pinned:
        return (
            f"A live tensor splits the arena: its largest free block is {size(laid.size_bytes)} and a step "
            f"needs {size(laid.peak_bytes)}. If its memory grows, restart the engine {_RESTART}."
        )
    got, wanted = size(laid.size_bytes), size(laid.wanted_bytes)
    return f"There was room for {got} of an arena of {wanted}. {MEMORY_REMEDY}"


def nothing_sent(tasks: Sequence[str]) -> str:
    return (
        f"No built-in step fits a model for {', '.join(tasks) or 'an unknown task'}, so nothing was warmed. "
        "Add requests that it takes to `warmup.requests`."
    )


def no_work(refusals: Sequence[RequestError]) -> str:
    """Says why a warm-up in which no step got a token has failed."""
    denied = any(refusal.is_denial for refusal in refusals)
    remedy = KEY_REMEDY if denied else "Add a chat that the server accepts to `warmup.requests`."
    if any(map(lacks_decoder, refusals)):
        remedy = f"{AUDIO_REMEDY}."
    reasons = "; ".join(dict.fromkeys(map(str, refusals[:2])))
    return f"Warm-up failed, since no step got a token: {reasons}. {remedy}"


def refused(step: str, refusals: Sequence[RequestError]) -> str:
    """Warns of refused requests whose like a user may be able to send."""
    first = refusals[0]
    if first.is_denial:
        remedy = f"If users can send that, put the header that it needs in `warmup.headers`{_or_skip(step)}."
    elif lacks_decoder(first):
        remedy = f"{AUDIO_REMEDY}{_or_skip(step)}."
    else:
        remedy = f"Users' requests of that kind may be cold. Add one to `warmup.requests`{_or_skip(step)}."
    return f"{len(refusals)} refused: {first}. {remedy}"


def no_route(refusal: RequestError) -> str:
    return (
        f"Neither completions nor chats are accepted ({refusal}), so only your own requests warm the "
        "engine. Add a chat that the server accepts to `warmup.requests`."
    )


def other_adapter(name: str) -> str:
    return (
        f"The adapter `{name}` was loaded from another path before, and stays so. Set `load_inplace: true` "
        f"in the request, or restart the engine {_RESTART}."
    )


def request_failed(step: str, error: RequestError) -> str:
    if isinstance(error, WrongAnswerError):
        remedy = error.remedy
    elif error.is_denial:
        remedy = KEY_REMEDY
    elif lacks_decoder(error):
        remedy = f"{AUDIO_REMEDY}{_or_skip(step) or ', or correct the file'}."
    elif step in set(Step):
        remedy = f"See vLLM's log{_or_skip(step)}."
    else:
        remedy = "Correct the request." if error.is_refusal else "See vLLM's log."
    return f"Warm-up failed in step `{step}`: {error}. {remedy}"


def engine_stopped(step: str, crash: str) -> str:
    if "out of memory" in crash.lower():
        figures = ". ".join(crash.split(". ")[1:3]).rstrip(".")
        return f"Warm-up ran out of GPU memory in step `{step}` ({figures}). {MEMORY_REMEDY}"
    if crash:
        remedy = f"See its log{_or_skip(step)}."
        return f"vLLM stopped in warm-up step `{step}`: {crash.splitlines()[0].rstrip('.')}. {remedy}"
    return (
        f"vLLM stopped in warm-up step `{step}`. See its log. If it was OOMKilled, raise its memory limit "
        "or lower `--max-num-seqs`."
    )


def timed_out(step: str, seconds: int, step_seconds: float) -> str:
    return (
        f"Warm-up timed out after {seconds} s, of which {step_seconds:.0f} s in step `{step}`. "
        f"Raise `warmup.timeoutSeconds`{_or_skip(step)}."
    )
