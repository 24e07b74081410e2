"""Removes the API key and header values from text in which a server may have repeated them."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

from glowplug_agent.api.text import sanitise

# A shorter value, such as a tenant's name, is hidden only as a whole word: `ops` leaves "stops" readable.
_SHORT = 8
# At the end of a text, this much of a secret's start counts as the secret.
_STUB = 4


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replaces each secret with `***`: whole or in its parts, as written or escaped, in any case."""
    return _hide(text, _all_forms(secrets))


def excerpt(text: str, secrets: Iterable[str], *, max_bytes: int, is_cut: bool = False) -> str:
    """Returns one short, printable line of a text that may end in the middle of a secret.

    A model stops wherever its tokens run out. `is_cut` says that the caller has left off more.
    """
    forms, lowered = _all_forms(secrets), text.lower()
    sizes = range(_STUB, len(text) + 1)
    stubs = {text[-size:] for size in sizes for form in forms if form.lower().startswith(lowered[-size:])}
    hidden = _hide(text, forms, stubs)
    # A shorter stub cannot be told from ordinary text, so the cut is moved before it.
    return sanitise(hidden[: 1 - _STUB] + "..." if is_cut else hidden, max_bytes=max_bytes, escape=True)


def _all_forms(secrets: Iterable[str]) -> set[str]:
    parts = set()
    for secret in secrets:
        # A server may repeat only the token of `Bearer <token>`, or one cookie of several.
        words = re.split(r"[\s,;=]+", secret.strip())
        parts |= {secret.strip(), words[-1], *(word for word in words if len(word) >= _SHORT)}
    return {form for part in parts if part for form in _forms(part)}


def _hide(text: str, forms: set[str], endings: Iterable[str] = ()) -> str:
    patterns = [rf"{re.escape(ending)}\Z" for ending in endings]
    patterns += (
        re.escape(form) if len(form) >= _SHORT else rf"(?<![a-z0-9]){re.escape(form)}(?![a-z0-9])"
        for form in sorted(forms, key=len, reverse=True)
    )
    return re.sub("|".join(patterns), "***", text, flags=re.IGNORECASE) if forms else text


def _forms(part: str) -> set[str]:
    # Starlette decodes a header as Latin-1.
    read = {part, part.encode(errors="replace").decode("latin-1")}
    escaped = {form for each in read for form in (json.dumps(each)[1:-1], repr(each)[1:-1])}
    return read | escaped | {quote(part, safe="", errors="replace")}
