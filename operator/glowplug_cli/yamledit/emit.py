"""Writes new values in the manner of the text around them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from glowplug_cli.yamledit.parser import Node
from glowplug_operator.manifests.yaml_text import inline, quoted


def column(text: str, index: int) -> int:
    start = text.rfind("\n", 0, index) + 1
    return index - max(start, text.rfind("\r", start, index) + 1)


def margin_before(text: str, index: int) -> str | None:
    """The blanks that its line starts with, if nothing else is in front of it."""
    start = index
    while start and text[start - 1] in " \t":
        start -= 1
    return text[start:index] if text[start - 1 : start] in "\r\n" else None


def is_block(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _steps(text: str, node: Node) -> Iterator[tuple[str, int]]:
    for entry in node.entries if node.style is None else ():
        if entry.key and entry.node.entries and entry.node.style is None:
            yield entry.node.kind, column(text, entry.node.entries[0].start) - column(text, entry.start)
        yield from _steps(text, entry.node)


@dataclass(frozen=True)
class Style:
    newline: str
    # How far a mapping and a sequence stand in from their key.
    indent: int
    dash_indent: int
    # The same within brackets, where it may be a tab.
    unit: str

    @classmethod
    def of(cls, text: str, root: Node, newline: str) -> Self:
        usual: dict[str, int] = {}
        for (kind, step), _ in Counter(_steps(text, root)).most_common():
            usual.setdefault(kind, step)
        unit = re.search(r"[\r\n]([ \t]+)\S", text)
        return cls(newline, usual.get("mapping", 2), usual.get("sequence", 2), unit[1] if unit else "  ")

    def below(self, value: Any, margin: int) -> list[str]:
        """The lines of a collection whose key stands at `margin`."""
        return self.block(value, margin + (self.indent if isinstance(value, dict) else self.dash_indent))

    def block(self, value: Any, margin: int, gap: int = 2) -> list[str]:
        """The lines of a collection. `gap` is how far an item stands from the start of its dash."""
        lines, pad = [], " " * margin
        if isinstance(value, dict):
            for key, item in value.items():
                head = f"{pad}{inline(key)}:"
                lines += [head, *self.below(item, margin)] if is_block(item) else [f"{head} {inline(item)}"]
            return lines
        for item in value:
            first, *rest = self.block(item, margin + gap) if is_block(item) else [inline(item)]
            lines += [f"{pad}{'-'.ljust(gap)}{first.lstrip(' ')}", *rest]
        return lines

    def flow(self, value: Any, margin: str | None) -> str:
        """On one line, unless the entries around it stand on lines of their own, at `margin`."""
        if margin is None:
            return quoted(value)
        return quoted(value, indent=self.unit).replace("\n", self.newline + margin)
