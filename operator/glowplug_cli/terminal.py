"""What the commands' tables share."""

import contextlib
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import Literal

from rich.console import Console

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")


def printable(text: str) -> str:
    """One line, without what could steer a terminal or turn the text round. For whatever a server sent."""
    if text.isprintable():
        return text
    words = " ".join(_ESCAPES.sub("", text).split())
    return "".join(letter for letter in words if unicodedata.category(letter) not in ("Cc", "Cf", "Cs"))


def console(*, stderr: bool = False) -> Console:
    """It reads no markup in a string. rich itself honours FORCE_COLOR, TERM and COLUMNS."""
    stream = sys.stderr if stderr else sys.stdout
    if reconfigure := getattr(stream, "reconfigure", None):
        reconfigure(errors="replace")
    # Under NO_COLOR rich would still write the codes for bold and dim.
    colours: Literal["auto"] | None = None if os.environ.get("NO_COLOR") else "auto"
    return Console(stderr=stderr, color_system=colours, markup=False, emoji=False, highlight=False)


@contextlib.contextmanager
def output() -> Iterator[Console]:
    """Writes all at once, and without the spaces with which rich fills a table's lines."""
    screen = console()
    with screen.capture() as captured:
        yield screen
    screen.file.write(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE))
    screen.file.flush()
