"""Changes a document's text so that it holds other data, and touches only what differs.

A library that loads and dumps would reflow the rest: quotes, indents, long lines and line ends.
"""

import difflib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from glowplug_cli.yamledit.emit import Style, column, is_block, margin_before
from glowplug_cli.yamledit.parser import Entry, Node, Parser, inherited
from glowplug_operator.manifests.yaml_text import inline, quoted

_LINE_END = re.compile(r"[^\r\n]*(\r\n|\r|\n|$)")
_GONE: Any = object()


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def apply(text: str, edits: Iterable[Edit]) -> str:
    """The edits are in order and do not overlap."""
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
    """Where the line after the node's last begins."""
    if text[node.end - 1] in "\r\n":
        return node.end
    found = _LINE_END.match(text, node.end)
    assert found
    return found.end()


def _identity(item: Any) -> str:
    return repr(item["name"] if isinstance(item, dict) and "name" in item else item)


def _aligned(old: list[Any], new: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    """What becomes of each old item, and the new items that go before each index."""
    if len(old) == len(new):
        return new, {}
    fates, added = [_GONE] * len(old), {}
    matcher = difflib.SequenceMatcher(None, [*map(_identity, old)], [*map(_identity, new)], autojunk=False)
    for action, first, last, new_first, new_last in matcher.get_opcodes():
        if action == "equal":
            fates[first:last] = new[new_first:new_last]
        elif new_last > new_first:
            added[last] = new[new_first:new_last]
    return fates, added


class Editor:
    """Works out edits to one document."""

    def __init__(self, text: str, newline: str) -> None:
        parser = Parser(text)
        [self.root] = parser.documents()
        self.text, self.newline, self._comments = text, newline, parser.comments
        self._manner = Style.of(text, self.root, newline)
        self._edits: list[Edit] = []
        # What each node that stays will hold, for the aliases that follow it.
        self._holds: dict[Node, Any] = {}
        # The aliases that had to give way to their values.
        self.written_out: list[Node] = []

    def edits_for(self, data: Any) -> list[Edit]:
        self._edits, self._holds, self.written_out = [], {}, []
        self._update(self.root, data)
        return sorted(self._edits, key=lambda edit: (edit.start, edit.end))

    def _update(self, node: Node, value: Any) -> bool:
        """Returns False, having edited nothing, if the node must be replaced as a whole."""
        if node.kind == "alias":
            stays = node.target in self._holds and self._holds[node.target] == value
            self.written_out += [] if stays else [node]
            return stays
        if node.kind == "mapping" and isinstance(value, dict):
            fates, added = self._matched(node, value)
        elif node.kind == "sequence" and isinstance(value, list):
            fates, added = _aligned(node.value, value)
        elif node.value is value or (node.kind == "scalar" and node.value == value):
            fates, added = [], {}
        else:
            return False
        if (fates or added) and all(fate is _GONE for fate in fates):
            return False
        (self._update_flow if node.style == "flow" else self._update_block)(node, fates, added)
        self._holds[node] = value
        return True

    def _now(self, node: Node) -> Any:
        """What the value of a `<<` will be, or `_GONE` if an anchor that it needs is."""
        if node.kind == "sequence":
            parts = [self._now(entry.node) for entry in node.entries]
            return _GONE if _GONE in parts else parts
        return self._holds.get(node.target, _GONE) if node.target else node.value

    def _matched(self, node: Node, value: dict[Any, Any]) -> tuple[list[Any], dict[int, Any]]:
        last = {entry.key.value: entry for entry in node.entries if entry.key and not entry.merges}
        fates: list[Any] = []
        given: dict[Any, Any] = {}
        for entry in node.entries:
            assert entry.key
            if not entry.merges:
                repeated = last[entry.key.value] is not entry and entry.key.value in value
                fates.append(entry.node.value if repeated else value.get(entry.key.value, _GONE))
            elif (merged := self._now(entry.node)) is not _GONE and inherited(merged).keys() <= value.keys():
                fates.append(merged)
                given |= inherited(merged)
            else:
                fates.append(_GONE)
                self.written_out.append(entry.node)
        missing = {
            key: item for key, item in value.items() if key not in last and given.get(key, _GONE) != item
        }
        return fates, {len(fates): missing} if missing else {}

    # Outside brackets.

    def _update_block(self, node: Node, fates: list[Any], added: dict[int, Any]) -> None:
        if not fates:
            return
        first = node.entries[0]
        margin, gap = column(self.text, first.start), 2
        if first.key is None and not self.text[first.start + 1 : first.node.start].strip(" "):
            gap = max(2, first.node.start - first.start)
        if 0 in added:
            self._insert(self._above(first.start), self._manner.block(added[0], margin, gap))
        for index, (entry, fate) in enumerate(zip(node.entries, fates, strict=True), 1):
            if fate is _GONE:
                self._delete(entry, margin)
            elif not self._update(entry.node, fate):
                self._replace(entry, fate, margin)
            if index in added:
                self._append(entry.node, self._manner.block(added[index], margin, gap))

    def _above(self, index: int) -> int:
        """The start of this line, or of the comments above it, which belong to it."""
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
        # The file has no last line end. One more must not become part of a `|` scalar.
        leaf = last_leaf(node)
        if leaf.style in ("|", ">") and leaf in self._holds:
            header = re.compile(r"([|>])[+-]?([0-9]?)[+-]?").search(self.text, leaf.start)
            assert header
            if (edit := Edit(*header.span(), header.expand(r"\1\2-"))) not in self._edits:
                self._edits.append(edit)
        return self._edits.append(Edit(index, index, "".join(self.newline + line for line in lines)))

    def _cut(self, start: int, end: int, margin: int) -> None:
        """Takes out whole lines, and leaves the comments that were on them."""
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
        old, manner = entry.node, self._manner
        start = self.text.index(":", entry.key.end) + 1 if entry.key else entry.start + 1
        head, lines = "", []
        if not is_block(value):
            head = " " + inline(value, old.style)
        else:
            lines = manner.below(value, margin) if entry.key else manner.block(value, margin + 2)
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

    # Within brackets, and so in JSON.

    def _update_flow(self, node: Node, fates: list[Any], added: dict[int, Any]) -> None:
        entries = node.entries
        if not entries:
            return
        margin = margin_before(self.text, entries[0].start)
        comma = ", " if margin is None else f",{self.newline}{margin}"

        def spelled(items: Any) -> list[str]:
            if isinstance(items, list):
                return [self._manner.flow(item, margin) for item in items]
            return [f"{quoted(key)}: {self._manner.flow(item, margin)}" for key, item in items.items()]

        first_kept = next(index for index, fate in enumerate(fates) if fate is not _GONE)
        leading = [part for index in sorted(added) if index <= first_kept for part in spelled(added[index])]
        if leading or first_kept:
            text = "".join(part + comma for part in leading)
            self._edits.append(Edit(entries[0].start, entries[first_kept].start, text))
        for index in range(first_kept, len(entries)):
            entry, fate = entries[index], fates[index]
            old = entry.node
            if fate is _GONE:
                self._edits.append(Edit(entries[index - 1].node.end, old.end, ""))
            elif not self._update(old, fate):
                text = self._manner.flow(fate, margin)
                if entry.key and old.start == old.end:
                    self._edits.append(Edit(entry.key.end, old.end, f": {text}"))
                else:
                    self._edits.append(Edit(old.start, old.end, text))
            if index + 1 in added:
                text = "".join(comma + part for part in spelled(added[index + 1]))
                self._edits.append(Edit(old.end, old.end, text))
