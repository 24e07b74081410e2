"""Adds the agent to the workloads in a user's own file, and takes it out again."""

import re
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from glowplug_agent.api.errors import InputError
from glowplug_agent.api.files import read_source
from glowplug_cli.inject import document, wiring, workloads
from glowplug_cli.inject.choice import Choice, near_misses
from glowplug_cli.inject.options import Options
from glowplug_cli.yamledit.documents import locating_errors, objects_in, parse
from glowplug_cli.yamledit.editor import Edit, Editor, apply, line_end
from glowplug_cli.yamledit.emit import column
from glowplug_cli.yamledit.parser import Node, unshared
from glowplug_operator.api import names
from glowplug_operator.api.types import Json


class Result(NamedTuple):
    """The whole new file, in its original encoding, and the lines that tell the user what changed."""

    content: bytes
    report: list[str]


def _workloads(root: Node) -> list[Node]:
    return [node for node in objects_in(root) if workloads.is_workload(node.value)]


class _File:
    """A user's file and the pending edits to it. Only documents that hold a workload are edited."""

    def __init__(self, path: str) -> None:
        self._path, self._source = path, read_source(path)
        self._edits: list[Edit] = []
        roots = parse(self._source.text, path, strict=False)
        if not any(node.child("kind") for root in roots for node in objects_in(root)):
            raise InputError(f"{path}: holds no Kubernetes object.")
        newline = re.search(r"\r\n?|\n", self._source.text)
        self._newline = newline[0] if newline else "\n"
        self.documents = [root for root in roots if _workloads(root)]
        self.templates = []
        for node in (node for root in self.documents for node in _workloads(root)):
            with self.locating_errors(node):
                self.templates += workloads.templates(node.value)

    def locating_errors(self, node: Node) -> AbstractContextManager[None]:
        title = workloads.title(node.value) if workloads.is_workload(node.value) else None
        return locating_errors(self._path, node, title)

    def _span(self, root: Node) -> tuple[int, int]:
        text = self._source.text
        if root.style == "flow":
            return root.start, root.end
        return root.start - column(text, root.start), line_end(text, root)

    def without_agent(self, root: Node) -> Editor:
        with self.locating_errors(root):
            return document.without_agent(self._source.text[slice(*self._span(root))], self._newline)

    def replace(self, root: Node, text: str) -> None:
        self._edits.append(Edit(*self._span(root), text))

    def content(self) -> bytes:
        return self._source.encode(apply(self._source.text, self._edits))


def _covers(present: Any, wanted: Any) -> bool:
    """Whether `present` has all of `wanted`. It may have more: API server defaults, or the layout."""
    if isinstance(present, dict) and isinstance(wanted, dict):
        return all(_covers(present.get(key), value) for key, value in wanted.items())
    if isinstance(present, list) and isinstance(wanted, list):
        return len(present) == len(wanted) and all(map(_covers, present, wanted))
    return wanted is None or present == wanted


def _inject_into(item: Json, present: Json, choice: Choice, options: Options) -> tuple[list[str], list[str]]:
    """Adds the agent to `item`, which is `present` without one. Returns container names and warnings."""
    if owner := workloads.controller_of(item):
        return [], [f"left as it is, since {owner} made it and would undo a change."]
    containers: list[str] = []
    warnings: list[str] = []
    for template, given in zip(workloads.templates(item), workloads.templates(present), strict=True):
        if names.NAME_LABEL in template.notes("labels"):
            return [], [f"left as it is, since it is a {names.KIND}'s and has the agent."]
        before = wiring.chosen_before(given)
        picks = {pod: choice.of(template, pod, before.get(pod)) for pod in template.pods}
        if chosen := {pod: name for pod, name in picks.items() if name is not None}:
            image = options.agent_image or wiring.agent_image(given)
            warnings += wiring.add(template, chosen, replace(options, agent_image=image))
            containers += chosen.values()
        else:
            warnings += near_misses(template)
    return list(dict.fromkeys(containers)), list(dict.fromkeys(warnings))


def inject_file(path: str, options: Options) -> Result:
    """Adds the agent to each vLLM workload in a YAML or JSON file, or in standard input if `path` is `-`.

    The file on disk is not written. A workload that already has the agent is updated to match `options`.
    Raises `InputError` if the file cannot be parsed, or if a pod cannot take the agent.
    """
    file = _File(path)
    choice, report, any_found = Choice(options.containers, file.templates), [], False
    for root in file.documents:
        original = file.without_agent(root)
        wanted = unshared(original.root.value)
        for item, node in zip(workloads.find(wanted), _workloads(root), strict=True):
            with file.locating_errors(node):
                containers, warnings = _inject_into(item, node.value, choice, options)
            title, any_found = workloads.title(item), any_found or bool(containers)
            if containers:
                state = "already has" if _covers(node.value, item) else "gets"
                report.append(f"{title} {state} the agent, for {' and '.join(map(repr, containers))}.")
            report += [f"Warning: {title}: {warning}" for warning in warnings]
        if not _covers(root.value, wanted):
            with file.locating_errors(root):
                text, aliases = document.with_agent(original, wanted)
            file.replace(root, text)
            if aliases:
                report.append(
                    f"Warning: {path}, line {root.line}: values now stand in place of {', '.join(aliases)}, "
                    "where only the alias or only its anchor had to change. --remove puts them back."
                )
    if not any_found:
        kinds = f"{', '.join(workloads.KINDS[:-1])} or {workloads.KINDS[-1]}"
        remedy = "If it is in one, name it with --container."
        report.append(f"Warning: {path}: nothing changed: found no vLLM in a {kinds}. {remedy}")
    return Result(file.content(), report)


def remove_from_file(path: str) -> Result:
    """Undoes `inject_file`: byte for byte, unless the file was edited since, and then the edits are kept.

    The file on disk is not written. Raises `InputError` if it cannot be parsed or its record is damaged.
    """
    file, report = _File(path), []
    for root in file.documents:
        if items := document.injected(root.value):
            file.replace(root, file.without_agent(root).text)
            report += [f"{workloads.title(item)} no longer has the agent." for item in items]
    nothing = f"Warning: {path}: nothing changed: no workload in it has been through inject."
    return Result(file.content(), report or [nothing])
