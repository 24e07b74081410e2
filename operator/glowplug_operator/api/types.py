"""The `VLLMDeployment` resource. `make generate` writes the CRD and the field reference from it."""

import json
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from glowplug_agent.api.config import FILE_NAME, Lifecycle, Strict, WarmupOptions
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.status import Model
from glowplug_operator.api import names
from glowplug_operator.api.quantity import amount
from glowplug_operator.api.salvage import salvage

Json = dict[str, Any]

NAME_PATTERN = r"^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
NAME_RULE = (
    "the name also names a Service: use at most 63 lower-case letters, digits and dashes, "
    "start with a letter and do not end with a dash"
)
_OBJECT_NAME = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
_ONE_SOURCE = "give value or valueFrom, not both"
_SIZE = r"^([0-9]+(\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)$"
_STORED_SUBJECT = re.compile(r"Pod (?P<pod>[^,]+), (?:engine (?P<engine>\d+), rank (?P<rank>\d+):)?")


def _quoted(value: object) -> object:
    # YAML has already turned 1.10 into 1.1 and `on` into true, so the user's text is lost.
    if isinstance(value, bool | float):
        raise ValueError("YAML reads this as a number or a boolean; put it in quotes")
    if not isinstance(value, int | str):
        raise ValueError("should be text; if it is JSON, put it in quotes")
    return value


def _text(value: object) -> object:
    if isinstance(value, int | float):
        raise ValueError("YAML reads this as a number or a boolean; put it in quotes")
    return value


def _size(value: object) -> object:
    if not (isinstance(value, str) and re.fullmatch(_SIZE, value)):
        raise ValueError("should be a size with its unit, such as 512Mi or 1Gi")
    return value


Text = Annotated[str, BeforeValidator(_text)]


class EnvVar(Strict):
    model_config = Strict.model_config | {
        "json_schema_extra": {
            "x-kubernetes-validations": [
                {"rule": "!has(self.value) || !has(self.valueFrom)", "message": _ONE_SOURCE}
            ]
        }
    }

    name: str = Field(min_length=1, max_length=253, description="The variable's name.")
    value: Text | None = Field(None, description="Its value, in which `$(NAME)` is an earlier variable's.")
    value_from: Json | None = Field(
        None, description="Where its value comes from, such as a `secretKeyRef`, as in a container."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.value is not None and self.value_from is not None:
            raise ValueError(_ONE_SOURCE)
        return self


class Cache(Strict):
    claim_name: str | None = Field(
        None,
        pattern=_OBJECT_NAME,
        max_length=253,
        description="A PersistentVolumeClaim in the same namespace, for the weights and the compile caches. "
        "Replicas and resources may share it. Without it, they last as long as the pod.",
    )
    share: bool | None = Field(
        None,
        description="Whether warm pods hand their compile caches to new pods of this resource and image. "
        "If it is not set they do, unless there is a `claimName`. Editing it restarts nothing.",
    )


class ConfigMapKey(Strict):
    name: str = Field(pattern=_OBJECT_NAME, max_length=253, description="A ConfigMap in the same namespace.")
    key: str = Field(
        pattern=r"^[-._a-zA-Z0-9]+$", max_length=253, description="The key that holds the JSON Lines."
    )


class RequestsSource(Strict):
    config_map_key_ref: ConfigMapKey = Field(description="The ConfigMap and its key.")
    files: list[Annotated[str, Field(pattern=FILE_NAME, max_length=253)]] | None = Field(
        None, max_length=64, description="Other keys of that ConfigMap, which a request's `file` may name."
    )


class WarmupSpec(WarmupOptions):
    requests_from: RequestsSource | None = Field(
        None, description="More requests of your own, one JSON object a line."
    )


class DriftSpec(Strict):
    max_growth: Annotated[str, Field(pattern=_SIZE, max_length=20), BeforeValidator(_size)] = Field(
        "512Mi",
        description="How far a rank's GPU memory may grow before that is `Fragmenting`, `Leaking` or "
        "`OutsideTorch`. A size with its unit.",
    )
    for_seconds: int = Field(
        60, ge=0, le=86400, description="How long a verdict must hold before `Drifting` reports it."
    )
    action: Literal["Report", "Rewarm", "Restart", "Replace"] = Field(
        "Report",
        description="The strongest repair allowed. The least disruptive that can help is tried first.",
    )
    cooldown_seconds: int = Field(
        1800, ge=0, le=86400, description="How long after one repair ends the next may start."
    )
    max_attempts: int = Field(3, ge=1, le=10, description="How many repairs one pod may get in 24 hours.")

    @property
    def max_growth_bytes(self) -> int:
        return int(amount(self.max_growth))


class RolloutSpec(Strict):
    strategy: Literal["Auto", "Surge", "ReplaceFirst"] = Field(
        "Auto",
        description="`Surge` warms a new pod before an old one leaves. `ReplaceFirst` removes an old one "
        "first. `Auto` surges, and replaces first if there is no room, but never takes the only pod.",
    )
    surge_wait_seconds: int = Field(
        300,
        ge=0,
        le=86400,
        description="How long an extra pod may wait for a node or for quota, before `Auto` replaces first "
        "or a `Replace` repair becomes a `Restart`. A pod with no node leaves "
        "the resource `Reconciling` for three times as long.",
    )


class BudgetSpec(Strict):
    enabled: bool = Field(
        True,
        description="Turn it off if you have your own. While another covers the pods, this one covers none.",
    )
    max_unavailable: int = Field(
        1, ge=1, le=10000, description="How many pods may be out of the Service for evictions and repairs."
    )
    wait_seconds: int = Field(
        3600,
        ge=1,
        le=604800,
        description="A pod that has been unready or refused for this long no longer holds up evictions.",
    )


class Spec(Strict):
    # A new field defaults to None: see "Add a spec field" in docs/contributing.md.
    model: Text = Field(
        pattern=r"^[^-\s]",
        max_length=1024,
        description="What `vllm serve` loads: a name on the Hugging Face Hub, or a path in the container.",
    )
    image: str = Field(
        pattern=r"^\S+$",
        max_length=1024,
        description="A vLLM image whose entry point is `vllm serve`, as the official ones' is.",
    )
    replicas: int = Field(1, ge=0, le=10000, description="How many pods to run.")
    gpus: int = Field(
        1,
        ge=0,
        le=64,
        description="GPUs for each pod; 0 for a CPU image. Above 1 it is also the tensor-parallel size, "
        "unless `args` set a parallel size or name a `--config` file.",
    )
    args: list[Annotated[int | str, BeforeValidator(_quoted)]] = Field(
        default_factory=list,
        max_length=512,
        description="Flags for `vllm serve`, passed on untouched. Put decimals, booleans and JSON in quotes.",
    )
    env: list[EnvVar] = Field(
        default_factory=list,
        max_length=256,
        description="The `vllm` container's environment. It wins over glowplug's defaults.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )
    cache: Cache | None = Field(None, description="How weights and compile caches outlast a pod.")
    warmup: WarmupSpec = Field(default_factory=WarmupSpec, description="What happens before a pod is Ready.")
    drift: DriftSpec = Field(
        default_factory=DriftSpec,
        description="When a pod counts as drifting, and what is done about it. Editing it restarts nothing.",
    )
    rollout: RolloutSpec = Field(default_factory=RolloutSpec, description="How pods are replaced.")
    disruption_budget: BudgetSpec = Field(default_factory=BudgetSpec, description="The PodDisruptionBudget.")
    paused: bool = Field(False, description="Pods keep running, and nothing is changed or repaired.")
    lifecycle: Lifecycle = Field(
        default_factory=Lifecycle, description="How a pod is drained, and when its engine counts as hung."
    )
    pod_template: Json = Field(
        default_factory=dict,
        description="A partial pod template, merged by name over the generated one. "
        "The containers are `vllm` and `glowplug`.",
    )

    @model_validator(mode="after")
    def _sets_each_variable_once(self) -> Self:
        variables = [entry.name for entry in self.env]
        if repeated := [name for name in variables if variables.count(name) > 1]:
            raise ValueError(f"env sets {repeated[0]} twice; remove one")
        return self

    @property
    def shares_caches(self) -> bool:
        cache = self.cache or Cache()
        # A claim holds the caches already.
        return cache.claim_name is None if cache.share is None else cache.share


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


class RolloutRecord(Model):
    template_hash: str = Field(description="The template that is being rolled out.")
    room: int = Field(description="How many pods the cluster has been able to schedule.")
    replacing_first: bool = Field(description="True once `Auto` has given up waiting for a spare GPU.")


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


class Metadata(Model):
    name: Text
    namespace: Text | None = None
    uid: str | None = None
    generation: int = 0
    labels: Json = Field(default_factory=dict)
    annotations: Json = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_name_a_service(self) -> Self:
        if not re.fullmatch(NAME_PATTERN, self.name):
            raise ValueError(NAME_RULE)
        return self


class Resource(Strict):
    api_version: str
    kind: str
    metadata: Metadata
    spec: Spec


def _without_nulls(value: Any) -> Any:
    """Drops nulls, such as a bare `args:`, as the API server does outside schemaless fields."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in ("podTemplate", "body", "valueFrom") else _without_nulls(item)
        for key, item in value.items()
        if item is not None
    }


def _fields(document: Mapping[str, Any]) -> Json:
    if document.get("apiVersion") != names.API_VERSION:
        raise InputError.at("apiVersion", f"should be {names.API_VERSION}.")
    fields: Json = _without_nulls({key: value for key, value in document.items() if key != "status"})
    return fields


def _validate(fields: Json) -> Resource:
    try:
        text = json.dumps(fields, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError(
            "holds a value that JSON cannot, such as .inf or !!binary. Put it in quotes."
        ) from None
    return Resource.model_validate_json(text, strict=True, by_name=False)


def parse(document: Mapping[str, Any]) -> Resource:
    """Validates a resource as strictly as the API server does. Raises `InputError`, naming the field."""
    try:
        return _validate(_fields(document))
    except ValidationError as error:
        raise InputError.from_validation(error) from None


def parse_stored(document: Mapping[str, Any]) -> tuple[Resource, list[str]]:
    """Validates a resource from the API server, whose CRD may be newer than this release.

    Unknown fields and unknown choices are left out, and their paths are returned. Anything else that is
    invalid raises `InputError`.
    """
    # Surge is the one strategy that never takes a serving pod away first.
    substitutes, unknown = {"strategy": "Surge"}, ("extra_forbidden", "enum", "literal_error")
    try:
        resource, paths = salvage(_validate, _fields(document), substitutes, only=unknown)
    except ValidationError as error:
        raise InputError.from_validation(error) from None
    # A defaulted field of a list's items is named once.
    dotted = (".".join(part for part in path if isinstance(part, str)) for path in paths)
    return resource, sorted(set(dotted))
