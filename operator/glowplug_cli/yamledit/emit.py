"""Formats new YAML values in the style of the text around them."""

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
    """Returns the indentation before `index`, or None if other text precedes it on its line."""
    start = index
    while start and text[start - 1] in " \t":
        start -= 1
    return text[start:index] if text[start - 1 : start] in "\r\n" else None


def is_block(value: Any) -> bool:
    return isinstance(value, dict | list) and bool(value)


def _indents(text: str, node: Node) -> Iterator[tuple[str, int]]:
    for entry in node.entries if node.style is None else ():
        if entry.key and entry.node.entries and entry.node.style is None:
            yield entry.node.kind, column(text, entry.node.entries[0].start) - column(text, entry.start)
        yield from _indents(text, entry.node)


@dataclass(frozen=True)
class Style:
    """A document's line ending and indentation."""

    newline: str
    # How far a mapping and a sequence are indented below their key.
    indent: int
    dash_indent: int
    # One level of indentation in flow style, where it may be a tab.
    unit: str

    @classmethod
    def of(cls, text: str, root: Node, newline: str) -> Self:
        usual: dict[str, int] = {}
        for (kind, step), _ in Counter(_indents(text, root)).most_common():
            usual.setdefault(kind, step)
        unit = re.search(r"[\r\n]([ \t]+)\S", text)
        return cls(newline, usual.get("mapping", 2), usual.get("sequence", 2), unit[1] if unit else "  ")

    def below(self, value: Any, margin: int) -> list[str]:
        """Returns the lines of a collection whose key is at column `margin`."""
        return self.block(value, margin + (self.indent if isinstance(value, dict) else self.dash_indent))

    def block(self, value: Any, margin: int, gap: int = 2) -> list[str]:
        """Returns a collection's lines in block style. `gap` is the distance from a dash to its item."""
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
        """Returns a value in flow style: on one line, or on several if there is a `margin` to indent by."""
        if margin is None:
            return quoted(value)
        return quoted(value, indent=self.unit).replace("\n", self.newline + margin)
