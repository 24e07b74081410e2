"""Says why vLLM could not start, in the container's termination message.

More people can read that than a log, and an error's text may quote a key. So the words are ours, and only
figures and the names of flags come from the error.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

from glowplug_plugin import safe_hooks

FILE_ENV = "GLOWPLUG_TERMINATION_LOG"
PREFIX = "glowplug: "

_SIZE = r"[\d.]+ [KMG]iB"
_LESS_MEMORY = (
    "Use a smaller or quantised model, more GPUs, or a lower `--max-model-len` or `--max-num-seqs`."
)
# The first that matches wins. A pattern's groups fill the message.
_CAUSES = (
    (
        "ModelGated",
        r"GatedRepoError|gated repo",
        "The model is gated. Accept its licence on the Hub, and set HF_TOKEN to a token of that account.",
    ),
    (
        "ModelNotFound",
        r"RepositoryNotFoundError|RevisionNotFoundError|HFValidationError|LocalEntryNotFoundError"
        r"|Invalid repository ID or local directory|Cannot find any model weights",
        "The model was not found. Check its name or path, that the Hub can be reached, and HF_TOKEN if it "
        "is private.",
    ),
    (
        "OutOfGPUMemory",
        r"Free memory on device \S* ?\(([\d.]+)/([\d.]+) GiB\)",
        "Only {} of the GPU's {} GiB were free at the start. Stop what else uses it, or lower "
        "`--gpu-memory-utilization`.",
    ),
    (
        "OutOfGPUMemory",
        rf"({_SIZE}) KV cache is needed.*?available KV cache memory \(({_SIZE})",
        "One request of the longest length needs {} of KV cache, and {} is left. Lower `--max-model-len`, "
        "or raise `--gpu-memory-utilization`.",
    ),
    (
        "OutOfGPUMemory",
        rf"out of memory\. Tried to allocate ({_SIZE}).*?capacity of ({_SIZE})",
        "vLLM ran out of GPU memory as it started, asking for {} on a GPU of {}. " + _LESS_MEMORY,
    ),
    (
        "OutOfGPUMemory",
        r"OutOfMemoryError|CUDA (?:error: )?out of memory|No available memory for the cache blocks",
        "vLLM ran out of GPU memory as it started. " + _LESS_MEMORY,
    ),
    (
        "NoGPU",
        r"Failed to infer device type|No CUDA GPUs are available|Found no NVIDIA driver",
        "vLLM sees no GPU. Ask for one, check the node's driver and the pod's runtime class, or use a CPU "
        "image.",
    ),
    (
        "BadFlag",
        r"User-specified max_model_len \((\d+)\) is greater",
        "`--max-model-len` is {}, which is more than the model allows. Lower it.",
    ),
    (
        "BadFlag",
        r"validation errors? for (\w+Config)\b",
        "vLLM rejects the settings of its {}. Its log says which. Correct the flag.",
    ),
)
REASONS = frozenset(reason for reason, _, _ in _CAUSES)


def of_error(error: BaseException) -> tuple[str, str] | None:
    """Returns the reason and the message for a known error, looking through its causes too."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    text = " ".join(f"{type(link).__name__}: {str(link)[:4000]}" for link in chain)
    for reason, pattern, message in _CAUSES:
        if found := re.search(pattern, text, re.DOTALL):
            return reason, message.format(*found.groups())
    return None


def of_usage(complaint: str) -> tuple[str, str]:
    """Returns the reason and the message for an error from argparse."""
    if found := re.match(r"unrecognized arguments: (--?[A-Za-z][\w.-]{0,63})(?:[ =]|$)", complaint):
        return "BadFlag", f"vLLM does not take `{found[1]}` as it is written. Correct it, or remove it."
    if found := re.match(r"argument (--?[\w-]{1,64})", complaint):
        return "BadFlag", f"vLLM rejects the value of `{found[1]}`. Its log says why. Correct it."
    return "BadFlag", "vLLM rejects its command line. Its log says why. Correct the flag."


def _write(cause: tuple[str, str] | None) -> None:
    """Writes the cause unless there is one already. Processes that die later only know that another did."""
    if cause and (name := os.environ.get(FILE_ENV)):
        with Path(name).open("a") as file:
            if file.tell() == 0:
                file.write(f"{PREFIX}{cause[0]}: {cause[1]}")


def note(error: BaseException) -> None:
    _write(of_error(error))


def watch_process() -> None:
    """Hooks argparse's errors and uncaught ones. vLLM loads its plugins before it parses its flags."""
    if not os.environ.get(FILE_ENV):
        return
    error = argparse.ArgumentParser.error

    def refuse(parser: argparse.ArgumentParser, message: str) -> Any:
        safe_hooks.attempt("usage error", lambda: _write(of_usage(message)))
        return error(parser, message)

    argparse.ArgumentParser.error = refuse  # type: ignore[method-assign, assignment]
    safe_hooks.after(sys, "excepthook", lambda _, uncaught, __: note(uncaught))
