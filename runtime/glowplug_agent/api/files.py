"""Reads a user's text file, up to a size limit."""

import codecs
import sys
from pathlib import Path
from typing import NamedTuple

from glowplug_agent.api.errors import InputError

MAX_BYTES = 8 << 20
_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    b"": "utf-8",
}


class Source(NamedTuple):
    """A file's text, and what it takes to write it back as it was saved."""

    text: str
    encoding: str
    mark: bytes

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding)


def read_source(path: str) -> Source:
    """Reads a file, or standard input for `-`, as UTF-8 or as the UTF-16 that PowerShell writes."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB.")
    mark = next(mark for mark in _ENCODINGS if data.startswith(mark))
    data, encoding = data.removeprefix(mark), _ENCODINGS[mark]
    try:
        return Source(data.decode(encoding), encoding, mark)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
