"""Turns a request that carries a file into a multipart form."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from glowplug_agent.api.config import FILE_FIELD


@dataclass(frozen=True)
class Upload:
    """A file that a request carries."""

    name: str
    content: bytes = field(repr=False)


def form(fields: Mapping[str, Any], file: Upload) -> aiohttp.FormData:
    """Makes the form. A list repeats its field, a null is left out, and what is not text goes as JSON."""
    data = aiohttp.FormData()
    for name, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                data.add_field(name, item if isinstance(item, str) else json.dumps(item))
    # A stream is sent piece by piece, so a thousand requests at once share one copy of the file.
    data.add_field(FILE_FIELD, io.BytesIO(file.content), filename=file.name)
    return data
