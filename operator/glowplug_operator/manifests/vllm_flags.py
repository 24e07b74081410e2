"""Reads the little that the operator must know from vLLM's flags. It never rewrites them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from glowplug_operator.api.types import Notice

# The flags that decide how many GPUs an engine uses. argparse takes any unambiguous prefix of a long one.
_LONG_SIZES = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--data-parallel-size-local",
    "--prefill-context-parallel-size",
)
_SHORT_SIZES = ("-tp", "-pp", "-dp", "-dpl", "-pcp")
_FLAG = r"--?[A-Za-z][\w.+-]*"
VARIABLE = re.compile(r"\$\(([^)]+)\)")


def _flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each flag, with dashes for underscores, and what would be its value."""
    for index, item in enumerate(args):
        name, equals, value = item.partition("=")
        if re.fullmatch(_FLAG, name):
            yield name.replace("_", "-"), value if equals else "".join(args[index + 1 : index + 2])


def has(args: Sequence[str], flag: str) -> bool:
    return any(name == flag for name, _ in _flags(args))


def chooses_parallelism(args: Sequence[str]) -> bool:
    return any(
        name in (*_SHORT_SIZES, "--config")
        or (len(name) > 3 and any(s.startswith(name) for s in _LONG_SIZES))
        for name, _ in _flags(args)
    )


def port(args: Sequence[str], env: Mapping[str, str]) -> int | None:
    """The last `--port`, if its number can be known before the container runs."""
    values = [value for name, value in _flags(args) if name in ("--por", "--port")]
    text = VARIABLE.sub(lambda match: env.get(match[1], match[0]), values[-1]) if values else ""
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536 else None


def _problem(item: str) -> str | None:
    # Only a flag's name is ever repeated: its value may be a key.
    if item.startswith("--config="):
        return (
            "vLLM does not read a file given as `--config=FILE`. Write `--config` and the file as two items"
        )
    if joined := re.match(rf"({_FLAG})\s+\S", item):
        flag = joined[1][:64]
        return (
            f"vLLM rejects a flag and its value in one item with a space. Write `{flag}=VALUE`, or two items"
        )
    if re.fullmatch(rf"""(?:{_FLAG}=)?(['"])\s*[{{\[].*[}}\]]\s*\1""", item, re.DOTALL):
        return "no shell removes the quotes around this JSON, so vLLM rejects it. Remove the inner pair"
    return None


def suspects(args: Sequence[str]) -> list[Notice]:
    """The items that vLLM will reject or silently ignore."""
    return [
        Notice(reason="SuspectArgs", message=f"spec.args[{index}]: {problem}.")
        for index, item in enumerate(args)
        if (problem := _problem(item))
    ]
