"""Loads a user's YAML or JSON documents, and finds the line that an error is about."""

import contextlib
import re
from collections.abc import Iterator

import yaml

from glowplug_agent.api.errors import InputError
from glowplug_agent.api.files import read_source
from glowplug_cli.yamledit.parser import Node, Parser

_CAUSES = {
    r"^\s*```": "a Markdown code fence. Remove it",
    r"^[\s-]*([\w\"./-]+:)?\u00a0": "a no-break space, as in text from a web page. Type a plain space",
    r"^\s*(//|/\*)": "a comment of a kind that neither JSON nor YAML has. Remove it",
}


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    """Describes a syntax error. PyYAML seldom names the cause, so the nearby lines are searched for one."""
    stop, lines = error.problem_mark.line if error.problem_mark else 0, re.split(r"\r\n?|\n", text)
    for number in range(max(stop - 2, 0), min(stop + 1, len(lines))):
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, lines[number]):
                return f"line {number + 1}: {cause}"
    began = error.context_mark.line if error.context_mark else stop
    return f"line {stop + 1}: {error.problem}" + (
        f", {error.context} from line {began + 1}" if began < stop else ""
    )


def parse(text: str, path: str, *, strict: bool) -> list[Node]:
    """Returns the YAML or JSON documents of a text, without the empty ones."""
    try:
        return [node for node in Parser(text, strict=strict).documents() if node.value is not None]
    except yaml.MarkedYAMLError as error:
        problem = _explain(error, text)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"line {line}: the control character U+{error.character:04X}. Remove it, or save as UTF-8"
    except (ValueError, OverflowError):
        problem = "an escape in double quotes names no character"
    raise InputError(f"{path}, {problem}.")


def read_documents(path: str) -> list[Node]:
    return parse(read_source(path).text, path, strict=True)


def objects_in(node: Node) -> Iterator[Node]:
    """Yields the document itself, or the items of a `List`."""
    items = node.child("items") if isinstance(node.value, dict) else node
    if items and isinstance(items.value, list):
        for entry in (items.target or items).entries:
            yield from objects_in(entry.node)
    else:
        yield node


def _line_of_field(node: Node, field: str) -> int:
    """Returns the line of a field such as `spec.args[0]`, or of its nearest parent that is in the file."""
    line = node.line
    for key in re.findall(r"[^.\[\]]+", field):
        entries = (node.target or node).entries
        found = [each for n, each in enumerate(entries) if str(each.key.value if each.key else n) == key]
        if not found:
            break
        node, line = found[-1].node, (found[-1].key or found[-1].node).line
    return line


def line_of(node: Node, message: str) -> int:
    """Returns the line of the field that a message starts with, for a caller that has no `InputError`."""
    return _line_of_field(node, re.split("[: ]", message)[0])


@contextlib.contextmanager
def locating_errors(path: str, node: Node, title: object = None) -> Iterator[None]:
    """Puts the file, the line and the object's title in front of an `InputError` about `node`."""
    try:
        yield
    except InputError as error:
        place = f"{path}, line {_line_of_field(node, error.field)}" + (f", {title}" if title else "")
        raise InputError(f"{place}: {error}") from None
