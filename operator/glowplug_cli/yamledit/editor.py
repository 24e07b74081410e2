"""Edits a YAML document's text to match new data, and touches only what differs.

A library that loads and dumps would reformat the rest: quotes, indents, long lines and line endings.
"""

import difflib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from glowplug_cli.yamledit.emit import Style, column, is_block, margin_before
from glowplug_cli.yamledit.parser import Entry, Node, Parser, inherited
from glowplug_operator.manifests.yaml_text import inline, quoted

_LINE_END = re.compile(r"[^\r\n]*(\r\n|\r|\n|$)")
_DELETED: Any = object()


class Edit(NamedTuple):
    """Replaces the characters from `start` to `end` with `text`."""

    start: int
    end: int
    text: str


def apply(text: str, edits: Iterable[Edit]) -> str:
    """Applies edits, which must be in order and must not overlap."""
    parts, done = [], 0
    for edit in edits:
        parts += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join(parts) + text[done:]


def last_leaf(node: Node) -> Node:
    while node.entries and node.style is None:
        node = node.entries[-1].node
    return node


def line_end(text: str, node: Node) -> int:
    """Returns the index at which the line after the node begins."""
    if text[node.end - 1] in "\r\n":
        return node.end
    found = _LINE_END.match(text, node.end)
    assert found
    return found.end()


def _identity(item: Any) -> str:
    return repr(item["name"] if isinstance(item, dict) and "name" in item else item)


def _aligned(old: list[Any], new: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    """Matches two lists. Returns each old item's new value, and the items to insert before each index."""
    if len(old) == len(new):
        return new, {}
    values, added = [_DELETED] * len(old), {}
    matcher = difflib.SequenceMatcher(None, [*map(_identity, old)], [*map(_identity, new)], autojunk=False)
    for action, first, last, new_first, new_last in matcher.get_opcodes():
        if action == "equal":
            values[first:last] = new[new_first:new_last]
        elif new_last > new_first:
            added[last] = new[new_first:new_last]
    return values, added


class Editor:
    """Computes the text edits that make one document hold other data."""

    def __init__(self, text: str, newline: str) -> None:
        parser = Parser(text)
        [self.root] = parser.documents()
        self.text, self.newline, self._comments = text, newline, parser.comments
        self._style = Style.of(text, self.root, newline)
        self._edits: list[Edit] = []
        # The new value of each node that is kept, to check the aliases that refer to it.
        self._kept: dict[Node, Any] = {}
        # The aliases that had to be replaced by their values.
        self.written_out: list[Node] = []

    def edits_for(self, data: Any) -> list[Edit]:
        self._edits, self._kept, self.written_out = [], {}, []
        self._update(self.root, data)
        return sorted(self._edits, key=lambda edit: (edit.start, edit.end))

    def _update(self, node: Node, value: Any) -> bool:
        """Edits a node in place. Returns False, having edited nothing, if it must be replaced whole."""
        if node.kind == "alias":
            stays = node.target in self._kept and self._kept[node.target] == value
            self.written_out += [] if stays else [node]
            return stays
        if node.kind == "mapping" and isinstance(value, dict):
            values, added = self._matched(node, value)
        elif node.kind == "sequence" and isinstance(value, list):
            values, added = _aligned(node.value, value)
        elif node.value is value or (node.kind == "scalar" and node.value == value):
            values, added = [], {}
        else:
            return False
        if (values or added) and all(new_value is _DELETED for new_value in values):
            return False
        (self._update_flow if node.style == "flow" else self._update_block)(node, values, added)
        self._kept[node] = value
        return True

    def _merged(self, node: Node) -> Any:
        """Returns what a `<<` key will merge in, or `_DELETED` if an anchor that it needs is deleted."""
        if node.kind == "sequence":
            parts = [self._merged(entry.node) for entry in node.entries]
            return _DELETED if _DELETED in parts else parts
        return self._kept.get(node.target, _DELETED) if node.target else node.value

    def _matched(self, node: Node, value: dict[Any, Any]) -> tuple[list[Any], dict[int, Any]]:
        """Does for a mapping what `_aligned` does for a list."""
        last = {entry.key.value: entry for entry in node.entries if entry.key and not entry.merges}
        values: list[Any] = []
        given: dict[Any, Any] = {}
        for entry in node.entries:
            assert entry.key
            if not entry.merges:
                repeated = last[entry.key.value] is not entry and entry.key.value in value
                values.append(entry.node.value if repeated else value.get(entry.key.value, _DELETED))
                continue
            merged = self._merged(entry.node)
            if merged is not _DELETED and inherited(merged).keys() <= value.keys():
                values.append(merged)
                given |= inherited(merged)
            else:
                values.append(_DELETED)
                self.written_out.append(entry.node)
        missing = {
            key: item for key, item in value.items() if key not in last and given.get(key, _DELETED) != item
        }
        return values, {len(values): missing} if missing else {}

    # Block style.

    def _update_block(self, node: Node, values: list[Any], added: dict[int, Any]) -> None:
        if not values:
            return
        first = node.entries[0]
        margin, gap = column(self.text, first.start), 2
        if first.key is None and not self.text[first.start + 1 : first.node.start].strip(" "):
            gap = max(2, first.node.start - first.start)
        if 0 in added:
            self._insert(self._above(first.start), self._style.block(added[0], margin, gap))
        for index, (entry, new_value) in enumerate(zip(node.entries, values, strict=True), 1):
            if new_value is _DELETED:
                self._delete(entry, margin)
            elif not self._update(entry.node, new_value):
                self._replace(entry, new_value, margin)
            if index in added:
                self._append(entry.node, self._style.block(added[index], margin, gap))

    def _above(self, index: int) -> int:
        """Returns the start of this line, or of the comment lines directly above it."""
        index -= column(self.text, index)
        for start, end in reversed(self._comments):
            line = start - column(self.text, start)
            if self.text[end:index] in ("\n", "\r\n", "\r") and not self.text[line:start].strip():
                index = line
        return index

    def _insert(self, index: int, lines: list[str]) -> None:
        self._edits.append(Edit(index, index, "".join(line + self.newline for line in lines)))

    def _append(self, node: Node, lines: list[str]) -> None:
        index = line_end(self.text, node)
        if self.text[index - 1] in "\r\n":
            return self._insert(index, lines)
        # The file has no final newline. The one that we add must not become part of a `|` scalar.
        leaf = last_leaf(node)
        if leaf.style in ("|", ">") and leaf in self._kept:
            header = re.compile(r"([|>])[+-]?([0-9]?)[+-]?").search(self.text, leaf.start)
            assert header
            if (edit := Edit(*header.span(), header.expand(r"\1\2-"))) not in self._edits:
                self._edits.append(edit)
        return self._edits.append(Edit(index, index, "".join(self.newline + line for line in lines)))

    def _cut(self, start: int, end: int, margin: int) -> None:
        """Deletes whole lines, but keeps their comments."""
        for first, last in self._comments:
            if start <= first < end:
                line = first - column(self.text, first)
                alone = line >= start and not self.text[line:first].strip()
                self._edits.append(Edit(start, line, "") if alone else Edit(start, first, " " * margin))
                start = last + (2 if self.text.startswith("\r\n", last) else 1)
        if start < end:
            self._edits.append(Edit(start, end, ""))

    def _delete(self, entry: Entry, margin: int) -> None:
        start = entry.start - margin
        if self.text[start : entry.start].strip():
            # It shares its line with a dash, which stays.
            start = entry.start
            self._edits.append(Edit(start, start, self.newline))
        self._cut(start, line_end(self.text, entry.node), margin)

    def _replace(self, entry: Entry, value: Any, margin: int) -> None:
        old, style = entry.node, self._style
        start = self.text.index(":", entry.key.end) + 1 if entry.key else entry.start + 1
        head, lines = "", []
        if not is_block(value):
            head = " " + inline(value, old.style)
        else:
            lines = style.below(value, margin) if entry.key else style.block(value, margin + 2)
        found = _LINE_END.match(self.text, start)
        assert found
        if old.end <= found.start(1):
            self._edits.append(Edit(start, old.end, head))
        else:
            comment = next((first for first, _ in self._comments if start <= first < found.end()), None)
            stop = found.start(1) if comment is None else comment
            self._edits.append(Edit(start, stop, head if comment is None else f"{head} "))
            self._cut(found.end(), line_end(self.text, old), margin)
        if lines:
            self._append(old, lines)

    # Flow style, which includes JSON.

    def _update_flow(self, node: Node, values: list[Any], added: dict[int, Any]) -> None:
        entries = node.entries
        if not entries:
            return
        margin = margin_before(self.text, entries[0].start)
        comma = ", " if margin is None else f",{self.newline}{margin}"

        def formatted(items: Any) -> list[str]:
            if isinstance(items, list):
                return [self._style.flow(item, margin) for item in items]
            return [f"{quoted(key)}: {self._style.flow(item, margin)}" for key, item in items.items()]

        first_kept = next(index for index, new_value in enumerate(values) if new_value is not _DELETED)
        leading = [part for index in sorted(added) if index <= first_kept for part in formatted(added[index])]
        if leading or first_kept:
            text = "".join(part + comma for part in leading)
            self._edits.append(Edit(entries[0].start, entries[first_kept].start, text))
        for index in range(first_kept, len(entries)):
            entry, new_value = entries[index], values[index]
            old = entry.node
            if new_value is _DELETED:
                self._edits.append(Edit(entries[index - 1].node.end, old.end, ""))
            elif not self._update(old, new_value):
                text = self._style.flow(new_value, margin)
                if entry.key and old.start == old.end:
                    self._edits.append(Edit(entry.key.end, old.end, f": {text}"))
                else:
                    self._edits.append(Edit(old.start, old.end, text))
            if index + 1 in added:
                text = "".join(comma + part for part in formatted(added[index + 1]))
                self._edits.append(Edit(old.end, old.end, text))
