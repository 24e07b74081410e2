"""Undoes the edits of a child that an apply cannot, since it never removes another manager's fields."""

from typing import Any

from glowplug_operator.api import names
from glowplug_operator.api.types import Json


def _replacing(live: Any, wanted: Any) -> Any:
    """A merge patch. The API server fills in again the defaults that it removes."""
    if not (isinstance(live, dict) and isinstance(wanted, dict)):
        return wanted
    return dict.fromkeys(live) | {key: _replacing(live.get(key), value) for key, value in wanted.items()}


def moved_port(live: Json, service: Json) -> Json | None:
    """Ports are merged by number, so an apply would add a second one of the same name, and be refused."""
    [ours], ports = service["spec"]["ports"], live["spec"].get("ports", [])
    others = [port for port in ports if port.get("name") != ours["name"]]
    keys = [(port["port"], port.get("protocol", "TCP")) for port in ports if port not in others]
    if keys in ([], [(ours["port"], "TCP")]):
        return None
    return {"spec": {"ports": [ours, *(port for port in others if port["port"] != ours["port"])]}}


def additions(applied: Json, deployment: Json) -> Json | None:
    """`applied` is the answer to an apply. What a webhook adds belongs to no manager, and starts no fight."""
    if not any(
        entry["manager"] != names.MANAGER
        and "f:spec" in entry.get("fieldsV1", {}).get("f:spec", {}).get("f:template", {})
        for entry in applied["metadata"].get("managedFields", [])
    ):
        return None
    pod = _replacing(applied["spec"]["template"]["spec"], deployment["spec"]["template"]["spec"])
    return {"spec": {"template": {"spec": pod}}}
