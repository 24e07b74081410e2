"""Adds the agent to the workloads in a user's own file, and takes it out again."""

import re
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from glowplug_agent.api.errors import InputError
from glowplug_agent.api.files import read_source
from glowplug_cli.inject import (
    deadline,
    document,
    groups,
    kinds,
    passed_over,
    patches,
    probes,
    wiring,
    workloads,
)
from glowplug_cli.inject.choice import Choice, is_named, near_misses, reason_to_skip
from glowplug_cli.inject.options import Options
from glowplug_cli.inject.workloads import Template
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
        nodes = (node for root in roots for node in objects_in(root))
        self.objects = [node for node in nodes if isinstance(node.value, dict) and "kind" in node.value]
        if not self.objects:
            raise InputError(
                f"{path}: holds no Kubernetes object. For a kustomization or chart, inject its output."
            )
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


class _Outcome(NamedTuple):
    """One workload's containers that get the agent, its warnings, and the time that its pods get to start."""

    containers: list[str]
    warnings: list[str]
    start_seconds: int = 0


def _reason_to_leave(item: Json, templates: list[Template]) -> str | None:
    if any(names.NAME_LABEL in template.notes("labels") for template in templates):
        return f"it is a {names.KIND}'s and has the agent."
    if owner := workloads.controller_of(item):
        return f"{owner} made it and would undo a change. Inject into the object at the top of its owners."
    if item["kind"] in kinds.RUNTIMES and (item.get("spec") or {}).get("multiModel"):
        return "ModelMesh runs it, and calls no OpenAI API. Use a runtime without `multiModel`."
    return None


def _chosen(template: Template, given: Template, choice: Choice) -> dict[str, str]:
    """Returns the vLLM container of each pod that has one. `given` is the template as the file has it."""
    before = wiring.chosen_before(given)
    picks = {pod: choice.of(template, pod, before.get(pod)) for pod in template.pods}
    return {pod: name for pod, name in picks.items() if name is not None}


def _inject_into(item: Json, present: Json, choice: Choice, options: Options, role: patches.Role) -> _Outcome:
    """Adds the agent to `item`, which is `present` without one."""
    templates = workloads.templates(item)
    if reason := _reason_to_leave(item, templates):
        has_vllm = any(template.has_presets for template in templates) or passed_over.has_vllm(item)
        return _Outcome([], [f"left as it is, since {reason}"] if has_vllm else [])
    containers: list[str] = []
    warnings, start = passed_over.workers_of_runtime(item), 0
    earlier = workloads.templates(present)
    choices = [(each, _chosen(each, given, choice)) for each, given in zip(templates, earlier, strict=True)]
    # Before any template is changed, since each plan reads the others.
    plans = [
        groups.of_workload(each, choices, options) if chosen else groups.Plan() for each, chosen in choices
    ]
    for (template, chosen), given, plan in zip(choices, earlier, plans, strict=True):
        warnings += near_misses(template, chosen)
        if not chosen:
            continue
        patches.refuse(template, role)
        for pod, name in chosen.items():
            for engine in template.containers(pod):
                if engine["name"] == name and wiring.is_gated(engine, options):
                    start = max(start, probes.start_seconds(engine, options.config))
        image = options.agent_image or wiring.agent_image(given)
        warnings += wiring.add(template, chosen, replace(options, agent_image=image), joins=plan.joins)
        warnings += plan.warnings
        containers += chosen.values()
    if start:
        deadline.extend(item, start)
    return _Outcome(list(dict.fromkeys(containers)), list(dict.fromkeys(warnings)), start)


class _Injection:
    """One run of `inject` over a file, which gathers the report."""

    def __init__(self, path: str, options: Options) -> None:
        self._path, self._options, self._file = path, options, _File(path)
        self._choice = Choice(options.containers, self._file.templates)
        self._role = patches.role_of(path)
        self._report: list[str] = []
        # By title, the start time of each workload that has the agent.
        self._injected: dict[str, int] = {}
        self._left_out: list[Node] = []
        for wish in options.skip:
            if not any(is_named(node.value, wish) for node in self._file.objects):
                raise InputError(f"--skip {wish}: {path} has no such workload. Give its NAME or KIND/NAME.")

    def _workload(self, item: Json, node: Node) -> None:
        title = workloads.title(item)
        if reason := reason_to_skip(item, workloads.templates(item), self._options.skip):
            change = ", and no longer has the agent" if document.injected(node.value) else ""
            self._report.append(f"{title} is left out by {reason}{change}.")
            self._left_out.append(node)
            return
        with self._file.locating_errors(node):
            outcome = _inject_into(item, node.value, self._choice, self._options, self._role)
        if outcome.containers:
            self._injected[title] = outcome.start_seconds
            state = "already has" if _covers(node.value, item) else "gets"
            self._report.append(
                f"{title} {state} the agent, for {' and '.join(map(repr, outcome.containers))}."
            )
        self._report += [f"Warning: {title}: {warning}" for warning in outcome.warnings]

    def _document(self, root: Node) -> None:
        original = self._file.without_agent(root)
        wanted = unshared(original.root.value)
        for item, node in zip(workloads.find(wanted), _workloads(root), strict=True):
            self._workload(item, node)
        loses_agent = len(document.injected(wanted)) < len(document.injected(root.value))
        if _covers(root.value, wanted) and not loses_agent:
            return
        with self._file.locating_errors(root):
            text, aliases = document.with_agent(original, wanted)
        self._file.replace(root, text)
        if aliases:
            self._report.append(
                f"Warning: {self._path}, line {root.line}: values now stand in place of "
                f"{', '.join(aliases)}, where only the alias or only its anchor had to change. "
                "--remove puts them back."
            )

    def _explain_nothing(self) -> None:
        for node in self._file.objects:
            if workloads.is_workload(node.value) and node not in self._left_out:
                with self._file.locating_errors(node):
                    for template in workloads.templates(node.value):
                        patches.refuse(template, self._role)
        self._report += [
            f"{workloads.title(node.value)} gets the agent from the operator."
            for node in self._file.objects
            if node.value["kind"] == names.KIND
        ]
        if not self._report:
            remedy = "If a workload runs it, name its container with --container."
            self._report.append(f"Warning: {self._path}: nothing changed: found no vLLM. {remedy}")
        elif not self._left_out:
            self._report.append(f"Warning: {self._path}: nothing changed.")

    def run(self) -> Result:
        for root in self._file.documents:
            self._document(root)
        for item in (node.value for node in self._file.objects):
            if not reason_to_skip(item, [], self._options.skip) and (
                warning := passed_over.warning(item, self._injected)
            ):
                self._report.append(f"Warning: {workloads.title(item)}: {warning}")
        if not self._injected:
            self._explain_nothing()
        return Result(self._file.content(), self._report)


def inject_file(path: str, options: Options) -> Result:
    """Adds the agent to each vLLM workload in a YAML or JSON file, or in standard input if `path` is `-`.

    The file on disk is not written. A workload that already has the agent is updated to match `options`.
    Raises `InputError` if the file cannot be parsed, or if a pod cannot take the agent.
    """
    return _Injection(path, options).run()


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
