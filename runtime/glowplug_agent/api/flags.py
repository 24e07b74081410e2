"""Reads vLLM's command line, for the agent, the operator and `inject`."""

import re
from collections.abc import Iterator, Sequence

NAME = r"--?[A-Za-z][\w.+-]*"
IGNORED_CONFIG = "vLLM does not read a file given as `--config=FILE`"


def read(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each flag, with dashes for underscores, and the text after its `=` or else the next item."""
    for index, item in enumerate(args):
        name, equals, value = item.partition("=")
        if re.fullmatch(NAME, name):
            yield name.replace("_", "-"), value if equals else "".join(args[index + 1 : index + 2])


def has(args: Sequence[str], flag: str) -> bool:
    return flag in dict(read(args))


def last_value(args: Sequence[str], *names: str) -> str:
    """Returns the value of the last flag that has one of these names, or "" if there is none."""
    return next((value for name, value in reversed(list(read(args))) if name in names), "")


def setting(words: Sequence[str], flag: str, shortest: str, *short: str) -> str | None:
    """Returns a flag's last value, or None if it is absent or negated. argparse also takes a prefix."""
    found = None
    for name, value in read(words):
        plain = name.replace("--no-", "--", 1)
        if plain in short or (plain.startswith(shortest) and flag.startswith(plain)):
            found = value if plain == name else None
    return found


def is_multi_port(args: Sequence[str]) -> bool:
    """Whether each data-parallel rank gets an API server and a port of its own."""
    return setting(args, "--data-parallel-multi-port-external-lb", "--data-parallel-mu", "-dpm") is not None


def is_headless(args: Sequence[str]) -> bool:
    return "--headless" in args


def is_ignored_config(item: str) -> bool:
    return item.startswith("--config=")


def spans_nodes(script: str) -> bool:
    """Whether a multi-node flag appears anywhere in a shell script, even inside `${X:+--headless}`."""
    return bool(re.search(r"--(headless|nnodes|data[-_]parallel[-_]address)\b", script))
