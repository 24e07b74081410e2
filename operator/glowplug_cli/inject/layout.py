"""What it takes, beyond the data, to give a document back byte for byte: order, spacing, quotes, aliases.

It is kept on the object and not on its pods, because it changes with any edit of the document.
"""

import contextlib
import json
import zlib
from os.path import commonprefix

from pydantic import Field

from glowplug_agent.api.config import Strict
from glowplug_cli.inject import undo
from glowplug_cli.yamledit.editor import Edit, apply
from glowplug_operator.api import names
from glowplug_operator.api.types import Json


class Layout(Strict):
    # Of the text that the edits fit.
    checksum: int = 0
    edits: list[tuple[int, int, str]] = Field(default_factory=list)
    # For the annotation that holds all this.
    undo: Json = Field(default_factory=dict)

    def restore(self, text: str) -> str:
        fits = self.checksum == zlib.crc32(text.encode())
        return apply(text, (Edit(*edit) for edit in self.edits)) if fits else text


def _within(text: str, start: int, end: int, edits: list[Edit]) -> str:
    inside = (Edit(e.start - start, e.end - start, e.text) for e in edits if start <= e.start <= e.end <= end)
    return apply(text[start:end], inside)


def between(original: str, forth: list[Edit], back: list[Edit]) -> Layout:
    """Where `forth` and then `back` do not give the original. It holds only text that `forth` took out."""
    injected, exact, shift = apply(original, forth), [], 0
    for start, end, text in forth:
        exact.append(Edit(start + shift, start + shift + len(text), original[start:end]))
        shift += len(text) - (end - start)
    spans: list[list[int]] = []
    for start, end, _ in sorted(exact + back):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    layout, shift = Layout(checksum=zlib.crc32(apply(injected, back).encode())), 0
    for start, end in spans:
        have, want = _within(injected, start, end, back), _within(injected, start, end, exact)
        if have != want:
            head = len(commonprefix([have, want]))
            tail = len(commonprefix([have[head:][::-1], want[head:][::-1]]))
            at = start + shift
            layout.edits.append((at + head, at + len(have) - tail, want[head : len(want) - tail]))
        shift += len(have) - (end - start)
    return layout


def attach(owner: Json, layout: Layout) -> None:
    before = dict(owner["metadata"])
    annotations = owner["metadata"]["annotations"] = {**(before.get("annotations") or {})}
    annotations[names.LAYOUT_ANNOTATION] = ""
    layout.undo = undo.record(before, owner["metadata"])
    annotations[names.LAYOUT_ANNOTATION] = json.dumps(layout.model_dump(), separators=(",", ":"))


def detach(owner: Json) -> Layout | None:
    text = (owner["metadata"].get("annotations") or {}).pop(names.LAYOUT_ANNOTATION, None)
    # A damaged one costs only the layout.
    with contextlib.suppress(ValueError):
        layout = Layout.model_validate_json(str(text))
        undo.take_back(owner["metadata"], undo.read(layout.undo))
        return layout
    return None
