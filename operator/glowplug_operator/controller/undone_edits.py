"""Notices when applying a child undoes somebody's edit of it, so that an event can say so."""

from glowplug_operator.api import names
from glowplug_operator.api.conditions import Event
from glowplug_operator.api.types import Json
from glowplug_operator.manifests.deployment import digest

REASON = "EditUndone"


def _fields(child: Json) -> dict[str, str]:
    """Hashes each field that an event may name. An event never holds a value, which may be a secret."""
    found = {f"spec.{key}": value for key, value in child["spec"].items()}
    if template := found.get("spec.template"):
        # `kubectl rollout restart` is never undone.
        annotations = template["metadata"].get("annotations", {}) | {names.RESTARTED_ANNOTATION: None}
        found["spec.template"] = [template["spec"], template["metadata"].get("labels"), annotations]
    return {
        path: digest(value) for path, value in (found | {"labels": child["metadata"].get("labels")}).items()
    }


def _differing(one: dict[str, str], other: dict[str, str]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


class UndoneEdits:
    """Remembers each child as the operator left it. A field that differs from that was edited by another."""

    def __init__(self, namespace: str, name: str) -> None:
        self._namespace, self._name = namespace, name
        self._left: dict[str, dict[str, str]] = {}
        # Those still to be posted.
        self.events: list[Event] = []

    def found_in_place(self, kind: str, live: Json) -> None:
        if kind not in self._left:
            self._left[kind] = _fields(live)

    def patched(self, kind: str, field: str, value: object) -> None:
        if kind in self._left:
            self._left[kind][f"spec.{field}"] = digest(value)

    def applied(self, kind: str, before: Json | None, after: Json, *, wants_no_change: bool) -> None:
        """A new operator remembers nothing. If it `wants_no_change`, every difference is an edit."""
        left = self._left.get(kind)
        self._left[kind] = result = _fields(after)
        if before is None:
            if left is not None:
                self._announce(f"The {kind} was deleted, and has been made again.")
            return
        seen = _fields(before)
        edited = (
            _differing(left, seen) if left is not None else set(seen | result) if wants_no_change else set()
        )
        if undone := sorted(edited & _differing(seen, result)):
            back = names.command("rollback", self._namespace, self._name)
            hint = f" To return to the previous version, run {back}." if "spec.template" in undone else ""
            self._announce(f"An edit of the {kind}'s {', '.join(undone)} has been undone.", hint)

    def _announce(self, what: str, hint: str = "") -> None:
        event = Event(
            REASON, f"{what} It follows this resource, so edit the resource instead.{hint}", warning=True
        )
        if event not in self.events:
            self.events.append(event)
