"""How a decision becomes a condition or an event."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from glowplug_operator.api.types import Condition

READY, RECONCILING, STALLED, DRIFTING = "Ready", "Reconciling", "Stalled", "Drifting"
REPAIRING, OUTDATED = "Repairing", "Outdated"
# The most that an event's note can hold.
MAX_MESSAGE_BYTES = 1024


@dataclass(frozen=True)
class Claim:
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool


def bounded(text: str) -> str:
    """Text from pods and from users becomes one printable line of limited length."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * MAX_MESSAGE_BYTES]).split())
    data = line.encode()
    if len(data) <= MAX_MESSAGE_BYTES:
        return line
    return data[: MAX_MESSAGE_BYTES - 3].decode(errors="ignore") + "..."


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def condition(kind: str, claim: Claim, old: Condition | None, generation: int, now: datetime) -> Condition:
    return Condition(
        type=kind,
        status=claim.status,
        reason=claim.reason,
        message=bounded(claim.message),
        last_transition_time=old.last_transition_time
        if old and old.status == claim.status
        else timestamp(now),
        observed_generation=generation,
    )
