"""Takes one document's text to its injected form and back, and checks each result before it is used."""

import contextlib
import re
from typing import Any

import yaml

from glowplug_agent.api.errors import InputError
from glowplug_cli.inject import layout, wiring, workloads
from glowplug_cli.yamledit.editor import Edit, Editor, apply
from glowplug_cli.yamledit.parser import unshared
from glowplug_operator.api import names
from glowplug_operator.api.types import Json


def _holding(text: str, newline: str, data: Any) -> Editor | None:
    """An editor for the text, if it holds that data."""
    try:
        editor = Editor(text, newline)
    except yaml.YAMLError:
        return None
    return editor if editor.root.value == data else None


def _edited(editor: Editor, data: Any) -> tuple[Editor, list[Edit]]:
    # A TypeError is a value that cannot be written out, such as !!binary.
    with contextlib.suppress(TypeError):
        edits = editor.edits_for(data)
        if result := _holding(apply(editor.text, edits), editor.newline, data):
            return result, edits
    raise InputError(
        "this document's YAML is of a form that cannot be edited safely. "
        "Pass it through `kubectl create --dry-run=client -o yaml` first."
    )


def injected(data: Any) -> list[Json]:
    return [
        item
        for item in workloads.find(data)
        if not workloads.controller_of(item)
        and any(names.RECORD_ANNOTATION in each.notes("annotations") for each in workloads.templates(item))
    ]


def _stripped(editor: Editor) -> tuple[Any, layout.Layout | None]:
    data, found = unshared(editor.root.value), None
    for item in injected(data):
        found = layout.detach(item) or found
        for template in reversed(workloads.templates(item)):
            wiring.remove(template)
    return data, found


def without_agent(text: str, newline: str) -> Editor:
    editor = Editor(text, newline)
    if not injected(editor.root.value):
        return editor
    data, found = _stripped(editor)
    editor, _ = _edited(editor, data)
    exact = found.restore(editor.text) if found else editor.text
    # The layout is a matter of form, and must never be more.
    return (exact != editor.text and _holding(exact, newline, data)) or editor


def with_agent(editor: Editor, data: Any) -> tuple[str, list[str]]:
    """The editor's text has no agent, and `data` has. Also returns the aliases that were written out."""
    text = editor.text

    def there_and_back(kept: layout.Layout | None) -> tuple[str, layout.Layout]:
        wanted = unshared(data)
        if kept:
            layout.attach(injected(wanted)[0], kept)
        result, forth = _edited(editor, wanted)
        return result.text, layout.between(text, forth, result.edits_for(_stripped(result)[0]))

    result, lost = there_and_back(None)
    if lost.edits:
        # The annotation is an edit too, so the layout is worked out with an empty one in its place.
        result, _ = there_and_back(there_and_back(layout.Layout())[1])
    aliases = (re.findall(r"\*[\w-]+", text[node.start : node.end]) for node in editor.written_out)
    return result, sorted({name for found in aliases for name in found})
