"""The command line of vLLM's container: how the model is passed, and whether it arrives."""

import re
from itertools import pairwise, takewhile
from pathlib import PurePosixPath

from glowplug_agent.api import unwarmable
from glowplug_operator.api.types import Json, Spec
from glowplug_operator.manifests import shell, versions, vllm_flags

# These take a model by position and ignore it.
_MODULE = re.compile(r"vllm[./]entrypoints[./](?!cli\b)")
# Up to this version, the entry point of vLLM's images is such a module.
_LAST_MODULE_IMAGE = (0, 11, 0)
# So is that of Red Hat's. `vllm serve` takes --model too, should they change.
_MODULE_IMAGE = re.compile(r"(^|/)(rhaiis/vllm-|modh/vllm[:@]|rhoai/odh-vllm-)")
_SHELLS = ("sh", "bash", "ash", "dash", "zsh")
_STARTS_VLLM = re.compile(r"\bvllm((-rs)?\s+(serve|launch|render|run-batch)\b|[./]entrypoints)")
# Far more than any real command has.
_MAX_WORDS, _MAX_STARTS = 4096, 8


def items(container: Json) -> list[str]:
    return [*(container.get("command") or []), *(container.get("args") or [])]


def _script_index(given: list[str]) -> int | None:
    """Returns where the script of a `sh -c` is."""
    shell = next((n for n, item in enumerate(given) if PurePosixPath(item).name in _SHELLS), len(given))
    options = list(takewhile(re.compile(r"-[a-z-]+|pipefail").fullmatch, given[shell + 1 : -1]))
    has_script = any("c" in option and not option.startswith("--") for option in options)
    return shell + 1 + len(options) if has_script else None


def script(container: Json) -> str:
    """Returns the script that the container gives to a shell, without its remarks, or "" if it gives none."""
    given = items(container)
    return "" if (index := _script_index(given)) is None else shell.without_remarks(given[index])


def _words(container: Json, text: str) -> list[str]:
    """Returns the words of a part of the script, with the items that it takes as `$0` and `$@`."""
    given = items(container)
    if (index := _script_index(given)) is None:
        return given[:_MAX_WORDS]
    rest = given[index + 1 :]
    first = rest[:1] if re.search(r"\$\{?0", text) else []
    others = rest[1:] if re.search(r"\$\{?[@*1-9]", text) else []
    return [*shell.words(text), *first, *others][:_MAX_WORDS]


def words(container: Json) -> list[str]:
    """Returns the command's words. A shell's script is split, accurately enough to find flags."""
    return _words(container, script(container))


def expanded(container: Json, part: str | None = None) -> list[str]:
    """Like `words`, with the values that `env` gives. `part` stands in for the whole script."""
    found = _words(container, shell.expand(script(container) if part is None else part, container))
    # As one text, so that the limit on expansions holds for all the words. No argument can hold a NUL.
    return shell.expand("\0".join(found), container).split("\0")


def vllm_words(container: Json) -> list[list[str]]:
    """Returns the expanded words of each command that starts vLLM. Other programs have the same flags."""
    starts = [each for each in shell.commands(script(container)) if _STARTS_VLLM.search(each)]
    return [expanded(container, each) for each in starts[-_MAX_STARTS:] or [""]]


def obstacle(container: Json) -> unwarmable.Obstacle | None:
    """Returns what keeps the agent from warming vLLM, whichever branch a script takes."""
    found = [unwarmable.find(each) for each in vllm_words(container)]
    return found[-1] if all(found) else None


def _needs_model_flag(spec: Spec, engine: Json) -> bool:
    if command := engine.get("command"):
        return bool(_MODULE.search(" ".join(command)))
    image = engine.get("image") or spec.image
    version = versions.of(image)
    return version <= _LAST_MODULE_IMAGE if version else bool(_MODULE_IMAGE.search(image))


def args(spec: Spec, engine: Json) -> list[str]:
    """Returns the model and the flags. `engine` is the container from `podTemplate`."""
    own = [str(item) for item in spec.args]
    sizes = {} if vllm_flags.chooses_parallelism(own) else {"tensor": spec.gpus, "pipeline": spec.nodes or 1}
    is_named = vllm_flags.has([*" ".join(engine.get("command") or []).split(), *own], "--model")
    flag = ["--model"] if _needs_model_flag(spec, engine) and not is_named else []
    # `vllm serve` refuses a second model.
    model = [] if ("serve", spec.model) in pairwise(engine.get("command") or []) else [*flag, spec.model]
    return [*model, *(f"--{kind}-parallel-size={size}" for kind, size in sizes.items() if size > 1), *own]


def _takes_model(spec: Spec, engine: Json) -> bool:
    found, given = expanded(engine), items(engine)
    if (index := _script_index(given)) is not None and given[index] in (spec.model, "--model"):
        return False
    if any(map(_MODULE.search, found)) or _needs_model_flag(spec, engine):
        return vllm_flags.has(found, "--model") and _names_model(spec, engine, found)
    return _names_model(spec, engine, found)


def _names_model(spec: Spec, engine: Json, found: list[str]) -> bool:
    # An entry point of the user's own may read it from a variable.
    values = [entry.get("value") for entry in engine.get("env") or []]
    given = [*found, *items(engine)] if vllm_flags.VARIABLE.search(spec.model) else found
    return spec.model in values or any(spec.model in (word, word.partition("=")[2]) for word in given)


def dropped(spec: Spec, engine: Json) -> list[str]:
    """Names the fields of the spec that do not reach vLLM in the rendered container `engine`."""
    found = words(engine)
    arrives = {
        "spec.model": _takes_model(spec, engine),
        "spec.args": {str(item) for item in spec.args} <= set(found),
        "the tensor-parallel size from spec.gpus": spec.gpus <= 1
        or vllm_flags.chooses_parallelism([*found, *map(str, spec.args)]),
    }
    return [field for field, does in arrives.items() if not does]
