"""Terminal output for `check` and `status`."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Literal

from rich.console import Console

from glowplug_agent.api.text import sanitise

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")


def printable(text: str) -> str:
    """Sanitises what a server sent, and leaves out its colour codes."""
    return text if text.isprintable() else sanitise(_ESCAPES.sub("", text))


def console(*, stderr: bool = False) -> Console:
    """Makes a console that reads no markup in text. rich honours FORCE_COLOR, TERM and COLUMNS."""
    stream = sys.stderr if stderr else sys.stdout
    if reconfigure := getattr(stream, "reconfigure", None):
        reconfigure(errors="replace")
    # Under NO_COLOR rich would still write the codes for bold and dim.
    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    return Console(stderr=stderr, color_system=colours, markup=False, emoji=False, highlight=False)


@contextlib.contextmanager
def output() -> Iterator[Console]:
    """Yields a console whose output is written at the end, without trailing spaces."""
    screen = console()
    with screen.capture() as captured:
        yield screen
    screen.file.write(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE))
    screen.file.flush()
