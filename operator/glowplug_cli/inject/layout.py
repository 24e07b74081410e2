"""Records a document's original formatting, so that `--remove` can restore it byte for byte.

The annotation is on the workload, since any edit changes it, and on the template that would restart pods.
"""

import contextlib
import json
import zlib

from pydantic import Field

from glowplug_agent.api.config import Strict
from glowplug_cli.inject import undo
from glowplug_cli.yamledit.editor import Edit, apply
from glowplug_operator.api import names
from glowplug_operator.api.types import Json


class Layout(Strict):
    """The text edits that restore the key order, spacing, quotes and aliases that undoing the data loses."""

    # Of the text that the edits apply to. They are skipped for any other.
    checksum: int = 0
    edits: list[tuple[int, int, str]] = Field(default_factory=list)
    # The undo record for adding this annotation itself.
    undo: Json = Field(default_factory=dict)

    def restore(self, text: str) -> str:
        fits = self.checksum == zlib.crc32(text.encode())
        return apply(text, (Edit(*edit) for edit in self.edits)) if fits else text


def _within(text: str, start: int, end: int, edits: list[Edit]) -> str:
    inside = (Edit(e.start - start, e.end - start, e.text) for e in edits if start <= e.start <= e.end <= end)
    return apply(text[start:end], inside)


def _common_prefix_length(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)


def between(original: str, forth: list[Edit], back: list[Edit]) -> Layout:
    """Returns the edits that are still needed to get `original` after applying `forth` and then `back`."""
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
            head = _common_prefix_length(have, want)
            tail = _common_prefix_length(have[head:][::-1], want[head:][::-1])
            at = start + shift
            layout.edits.append((at + head, at + len(have) - tail, want[head : len(want) - tail]))
        shift += len(have) - (end - start)
    return layout


def attach(owner: Json, layout: Layout) -> None:
    """Stores the layout in an annotation of the workload."""
    before = dict(owner["metadata"])
    annotations = owner["metadata"]["annotations"] = {**(before.get("annotations") or {})}
    annotations[names.LAYOUT_ANNOTATION] = ""
    layout.undo = undo.record(before, owner["metadata"])
    annotations[names.LAYOUT_ANNOTATION] = json.dumps(layout.model_dump(), separators=(",", ":"))


def detach(owner: Json) -> Layout | None:
    """Removes the layout's annotation from the workload, and returns the layout."""
    text = (owner["metadata"].get("annotations") or {}).pop(names.LAYOUT_ANNOTATION, None)
    # A damaged annotation is ignored, since only formatting is lost.
    with contextlib.suppress(ValueError):
        layout = Layout.model_validate_json(str(text))
        undo.take_back(owner["metadata"], undo.read(layout.undo))
        return layout
    return None
