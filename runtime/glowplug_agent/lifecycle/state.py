"""The state that survives a restart of the agent, as files in the shared folder. It holds no API key."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from glowplug_agent.api.speed import Gate, SpeedReport
from glowplug_agent.api.status import EngineSummary, Receipt, Sample, WarmupReport

log = logging.getLogger("glowplug")


class Stored(BaseModel):
    """A model that is kept in a JSON file. A missing or damaged file loads as the defaults."""

    @classmethod
    def load(cls, path: Path) -> Self:
        with contextlib.suppress(OSError, ValueError):
            return cls.model_validate_json(path.read_bytes())
        return cls()

    def save(self, path: Path) -> None:
        try:
            draft = path.with_suffix(".new")
            draft.write_text(self.model_dump_json())
            draft.replace(path)
        except OSError as error:
            log.warning("Cannot write %s (%s). A restarted agent will start afresh.", path, error.strerror)


class Record(Stored):
    """The result of a warm-up."""

    boot: str = ""
    # How many of the engine's processes reported, and how often their caches had been flushed.
    members: int = 0
    flushes: int = 0
    failure: str = ""
    # The warm-up had nothing to send, so the engine is only measured.
    had_no_work: bool = False
    # The steps that the engine died in, on the starts just before this one.
    fatal_steps: list[str] = Field(default_factory=list)
    engine: EngineSummary | None = None
    report: WarmupReport | None = None
    ended_at: float | None = None
    speed: SpeedReport | None = None
    # The gate that keeps the pod unready whatever `onFailure` says, since it is too slow or was not timed.
    held_by: Gate | None = None
    # By worker id. Compiles are counted from the boot's first warm-up, so that their counter never falls.
    baselines: dict[str, Sample] = Field(default_factory=dict)
    first_baselines: dict[str, Sample] = Field(default_factory=dict)
    compiles: dict[str, int] = Field(default_factory=dict)


class Leave(BaseModel):
    """Marks a boot as out of the Service for good: it is drained, and then stopped."""

    boot: str
    why: str
    drained: bool = False
    hung: bool = False
    # True if Kubernetes is stopping the container, false if the agent restarts it. A journal without
    # this field tells it by `why`, so this text must match what older agents wrote.
    stopping: bool = Field(default_factory=lambda old: old.get("why") == "vLLM is shutting down.")


class Journal(Stored):
    """What was done to the pod's engine, over all its boots."""

    receipt: Receipt | None = None
    # In Unix time.
    ordered_at: float = Field(default_factory=time.time)
    ended: dict[str, int] = Field(default_factory=dict)
    hangs: int = 0
    # From then on no limit on its speed holds.
    was_ready: bool = False
    leave: Leave | None = None
