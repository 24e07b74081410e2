"""Builds the conditions of a status, and the events that announce them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from glowplug_agent.api.text import sanitise
from glowplug_operator.api.types import Condition, Subject

READY, RECONCILING, STALLED, DRIFTING = "Ready", "Reconciling", "Stalled", "Drifting"
REPAIRING, OUTDATED = "Repairing", "Outdated"
# The reasons of `Ready` and `Stalled` from when a rollback is decided, and from when the Deployment has it.
ROLLING_BACK, ROLLED_BACK = "RollingBack", "RolledBack"
RETRYING = "Retrying"
# The most that an event's note can hold.
MAX_MESSAGE_BYTES = 1024


@dataclass(frozen=True)
class Claim:
    """What a decision says of one condition. `condition` adds the time and the generation."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    subject: Subject | None = None


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool


def bounded(text: str) -> str:
    """Sanitises text, and cuts it to the length that an event can hold."""
    return sanitise(text, max_bytes=MAX_MESSAGE_BYTES)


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
        subject=claim.subject,
    )
