"""The status of a `VLLMDeployment`. It holds all that a restarted operator needs to carry on.

A new field takes its empty value from a `default_factory`, which puts no default in the CRD.
"""

import re
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, ModelWrapValidatorHandler, model_validator

from glowplug_agent.api.speed import Speed
from glowplug_agent.api.status import Model
from glowplug_operator.api import names
from glowplug_operator.api.salvage import salvage

_STORED_SUBJECT = re.compile(r"Pod (?P<pod>[^,]+), (?:engine (?P<engine>\d+), rank (?P<rank>\d+):)?")


class Subject(Model):
    """The part of a pod that a drift verdict is about."""

    model_config = ConfigDict(frozen=True)

    pod: str = Field(description="The pod's name.")
    engine: int | None = Field(None, description="The data-parallel engine. Absent for the whole container.")
    rank: int | None = Field(None, description="The worker's rank. Absent for the whole container.")

    def __str__(self) -> str:
        part = "container vllm" if self.rank is None else f"engine {self.engine}, rank {self.rank}"
        return f"Pod {self.pod}, {part}"


class Condition(Model):
    type: str = Field(description="`Ready`, `Reconciling`, `Stalled`, `Drifting`, `Repairing` or `Outdated`.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field(description="Why, for a person, with the remedy if there is one.")
    last_transition_time: str = Field(
        description="When `status` last changed.", json_schema_extra={"format": "date-time"}
    )
    observed_generation: int = Field(description="The `metadata.generation` that it describes.")
    subject: Subject | None = Field(None, description="What drifts, while `Drifting` is true.")

    @model_validator(mode="after")
    def _recovers_its_subject(self) -> Self:
        """An older operator writes no `subject`, and an older CRD drops it. The message then names it."""
        if self.subject is None and (self.type, self.status) == ("Drifting", "True"):
            found = _STORED_SUBJECT.match(self.message)
            self.subject = Subject.model_validate(found.groupdict()) if found else None
        return self


class Notice(Model):
    """A warning in the status."""

    reason: str = Field(description="The reason of the event that announced it.")
    message: str = Field(description="What is wrong, and the remedy.")


REQUESTED = "Requested"

Result = Literal["Succeeded", "Failed", "Cancelled"]


class Action(StrEnum):
    """The repairs, from the least disruptive to the most."""

    REWARM = "Rewarm"
    RESTART = "Restart"
    REPLACE = "Replace"


class Step(StrEnum):
    """The steps of a running repair. See `policy.repair.steps`."""

    ORDERING = "Ordering"
    WORKING = "Working"
    SURGING = "Surging"
    RETIRING = "Retiring"
    CHECKING = "Checking"


class Repair(Model):
    """One repair. It is stored in the status, so that a restarted operator can carry on with it."""

    id: str = Field(description="Also the id of the order that the agent gets.")
    action: Action = Field(description="What is done.")
    cause: str = Field(description=f"The verdict, or `{REQUESTED}`.")
    pod: str = Field(description="The pod's name.")
    pod_uid: str = Field(description="Its UID.")
    boot: str = Field(description="The boot of its engine.")
    replacement: str = Field("", description="The pod that took its place.")
    fallback: bool = Field(False, description="True for a `Restart` that stands in for a `Replace`.")
    state: Literal["Running", Result] = Field("Running", description="Whether it has ended, and how.")
    step: Step = Field(description="How far it has come.")
    started_at: AwareDatetime = Field(description="When it started.")
    changed_at: AwareDatetime = Field(description="When it reached its step, or ended.")
    message: str = Field("", description="Why it failed or was cancelled.")


class RepairRequest(Model):
    text: str = Field(description="The annotation's value.")
    pods: list[str] = Field(default_factory=list, description="The pods that are still to be repaired.")
    repair: str = Field("", description="The id of its latest repair.")
    problem: str = Field("", description="Why it is not carried out.")
    waiting: str = Field(default_factory=str, description="Why its next repair has not started.")


class RolloutRecord(Model):
    template_hash: str = Field(description="The template that is being rolled out.")
    room: int = Field(description="How many pods the cluster has been able to schedule.")
    replacing_first: bool = Field(description="True once `Auto` has given up waiting for a spare GPU.")


class Release(Model):
    """A pod template whose pods were all warm. The Deployment's ReplicaSet holds the template itself."""

    template_hash: str = Field(description=f"Its pods' annotation `{names.TEMPLATE_ANNOTATION}`.")
    speeds: list[Speed] = Field(
        default_factory=list, description="The median of its pods' speed probes, for each GPU model."
    )
    spec_hash: str = Field(
        default_factory=str, description="The spec that it was made from, if that is known."
    )
    missing_for: str = Field(
        default_factory=str, description="The failed template whose rollback did not find this one."
    )


class Rollback(Model):
    """While it is in the status, the Deployment has the template `to` in place of the spec's."""

    failed: str = Field(description="The hash of the spec's template, which was given up.")
    to: str = Field(description="The hash of the template that runs in its place.")
    cause: str = Field(description=f"The reason of the failure, or `{REQUESTED}`.")
    message: str = Field(default_factory=str, description="The failure, with its remedy.")
    started_at: AwareDatetime = Field(description="When it was decided.")
    spec_hash: str = Field(description="The spec that it holds back. Another one is rolled out.")
    render: str = Field(
        default_factory=str, description=f"A hash of the annotation `{names.RENDER_ANNOTATION}` at the time."
    )
    max_slowdown_percent: int | None = Field(None, description="The limit, if the version was too slow.")
    held_by: str = Field(
        default_factory=str, description="The reason that stalls the pods of `to`, if one does."
    )


class RollbackRequest(Model):
    text: str = Field(description="The annotation's value.")
    problem: str = Field(default_factory=str, description="Why it was not carried out.")


class Status(Model):
    observed_generation: int = Field(0, description="The `metadata.generation` that was last acted on.")
    replicas: int = Field(0, description="Pods that exist, old and new.")
    ready_replicas: int = Field(0, description="Pods that are in the Service.")
    updated_replicas: int = Field(0, description="Pods that run the present spec.")
    overdue_replicas: int = Field(
        0, description="Pods that have been unready or refused for `disruptionBudget.waitSeconds`."
    )
    selector: str = Field("", description="The pods' label selector, for autoscalers.")
    conditions: list[Condition] = Field(
        default_factory=list,
        description="The resource's state.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    warnings: list[Notice] = Field(
        default_factory=list, description="Suspect `args`, and what a Ready pod's warm-up could not do."
    )
    rollout: RolloutRecord | None = Field(None, description="Present while pods of an older spec are left.")
    repairs: list[Repair] = Field(default_factory=list, description="Recent repairs, the latest last.")
    repair_request: RepairRequest | None = Field(
        None, description=f"The state of the repair asked for by the annotation `{names.REPAIR_ANNOTATION}`."
    )
    releases: list[Release] = Field(
        default_factory=list, description="The last two templates whose pods were all warm, the latest last."
    )
    rollback: Rollback | None = Field(None, description="Present while the pods are rolled back.")
    rollback_request: RollbackRequest | None = Field(
        None, description=f"What became of the annotation `{names.ROLLBACK_ANNOTATION}`."
    )

    @model_validator(mode="wrap")
    @classmethod
    def _keeps_what_it_can_read(cls, stored: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A newer operator or a hand edit may have left a value that is invalid here. Only that is lost."""
        # A repair with an unknown state or step still counts as an attempt, and orders nothing more.
        return salvage(validate, stored, {"state": "Failed", "step": Step.CHECKING})[0]

    @property
    def running_repair(self) -> Repair | None:
        return self.repairs[-1] if self.repairs and self.repairs[-1].state == "Running" else None

    def condition(self, kind: str) -> Condition | None:
        return next((item for item in self.conditions if item.type == kind), None)
