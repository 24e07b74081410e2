"""The `VLLMDeployment` resource. `make generate` writes the CRD and the field reference from it.

The models of its status are in `status`, and are offered here too.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from glowplug_agent.api.config import FILE_NAME, Lifecycle, Strict, WarmupOptions
from glowplug_agent.api.errors import InputError
from glowplug_agent.api.status import Model
from glowplug_operator.api import names
from glowplug_operator.api.blocks import PullSecret, Resources, ServiceSpec, Toleration
from glowplug_operator.api.quantity import amount
from glowplug_operator.api.salvage import salvage
from glowplug_operator.api.status import REQUESTED as REQUESTED
from glowplug_operator.api.status import Action as Action
from glowplug_operator.api.status import Condition as Condition
from glowplug_operator.api.status import Notice as Notice
from glowplug_operator.api.status import Repair as Repair
from glowplug_operator.api.status import RepairRequest as RepairRequest
from glowplug_operator.api.status import Result as Result
from glowplug_operator.api.status import RolloutRecord as RolloutRecord
from glowplug_operator.api.status import Status as Status
from glowplug_operator.api.status import Step as Step
from glowplug_operator.api.status import Subject as Subject
from glowplug_operator.api.values import MAX_ENTRIES, ExtendedResource, Labels, NameOrEmpty, Selector, rules
from glowplug_operator.api.values import Text as Text

Json = dict[str, Any]

NAME_PATTERN = r"^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
NAME_RULE = (
    "the name also names a Service: use at most 63 lower-case letters, digits and dashes, "
    "start with a letter and do not end with a dash"
)
_OBJECT_NAME = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"
_ONE_SOURCE = "give value or valueFrom, not both"
MAX_REPLICAS = 10000
MAX_NODES = 128
# A StatefulSet's name may have 52 characters, and that of a group's workers ends in the group's index.
MAX_GROUP_NAME = 46
GROUP_NAME_RULE = f"with spec.nodes above 1 the name may have at most {MAX_GROUP_NAME} characters; shorten it"
_SAME_KIND = (
    "(has(self.nodes) && self.nodes > 1) == (has(oldSelf.nodes) && oldSelf.nodes > 1)",
    "nodes cannot change between 1 and more, since another kind of workload would run the pods; "
    "create a second resource, move the traffic, and delete this one",
)
_PERCENT = r"^([1-9][0-9]?|100)%$"
_SIZE = r"^([0-9]+(\.[0-9]+)?)(Ki|Mi|Gi|Ti|k|M|G|T)$"


def _quoted(value: object) -> object:
    # YAML has already turned 1.10 into 1.1 and `on` into true, so the user's text is lost.
    if isinstance(value, bool | float):
        raise ValueError("YAML reads this as a number or a boolean; put it in quotes")
    if not isinstance(value, int | str):
        raise ValueError("should be text; if it is JSON, put it in quotes")
    return value


def _size(value: object) -> object:
    if not (isinstance(value, str) and re.fullmatch(_SIZE, value)):
        raise ValueError("should be a size with its unit, such as 512Mi or 1Gi")
    return value


def _surge(value: object) -> object:
    is_count = type(value) is int and 1 <= value <= MAX_REPLICAS
    if not (is_count or (isinstance(value, str) and re.fullmatch(_PERCENT, value))):
        raise ValueError(f"should be a number from 1 to {MAX_REPLICAS} with no quotes, or from 1% to 100%")
    return value


class EnvVar(Strict):
    model_config = Strict.model_config | {
        "json_schema_extra": rules(("!has(self.value) || !has(self.valueFrom)", _ONE_SOURCE))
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
    max_surge: Annotated[int | str, BeforeValidator(_surge)] | None = Field(
        None,
        description="How many extra pods a rollout may warm at once: a number, or a share of `replicas` "
        "such as `25%`. It is 1 if it is not set.",
        json_schema_extra={"minimum": 1, "maximum": MAX_REPLICAS, "pattern": _PERCENT},
    )
    on_failure: Literal["Halt", "Rollback"] | None = Field(
        None,
        description="If a new version cannot start or fails its warm-up, `Halt` stops the rollout there and "
        "`Rollback` returns to the last version whose pods were all warm. It is `Halt` if it is not set.",
    )
    max_slowdown_percent: int | None = Field(
        None,
        ge=0,
        le=10000,
        description="A new version that is slower than the serving one by more than this never becomes "
        "Ready. If it is not set, the comparison is only shown.",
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
    model_config = Strict.model_config | {"json_schema_extra": rules(_SAME_KIND)}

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
    replicas: int = Field(1, ge=0, le=MAX_REPLICAS, description="How many pods to run, or groups of `nodes`.")
    nodes: int | None = Field(
        None,
        ge=1,
        le=MAX_NODES,
        description="How many pods each replica spans. Above 1, a LeaderWorkerSet runs them, and it is also "
        "the pipeline-parallel size, unless `args` set a parallel size or name a `--config` file. It cannot "
        "change between 1 and more.",
    )
    gpus: int = Field(
        1,
        ge=0,
        le=64,
        description="GPUs for each pod; 0 for a CPU image. Above 1 it is also the tensor-parallel size, "
        "unless `args` set a parallel size or name a `--config` file.",
    )
    gpu_resource: ExtendedResource | None = Field(
        None, description=f"What `gpus` counts, such as `amd.com/gpu`. Without it, `{names.GPU_RESOURCE}`."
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
    resources: Resources | None = Field(
        None, description="The `vllm` container's CPU, memory and other resources. GPUs go in `gpus`."
    )
    node_selector: Selector | None = Field(None, description="The labels that a pod's node must have.")
    tolerations: list[Toleration] | None = Field(
        None, max_length=MAX_ENTRIES, description="Taints that the pods tolerate, besides that of their GPUs."
    )
    service_account_name: NameOrEmpty | None = Field(
        None, description="The pods' service account. Its API token is not mounted."
    )
    image_pull_secrets: list[PullSecret] | None = Field(
        None, max_length=MAX_ENTRIES, description="Secrets for pulling the images, in place of the account's."
    )
    common_labels: Labels | None = Field(
        None, description="Labels for the pods and every object that glowplug makes. No selector uses them."
    )
    service: ServiceSpec | None = Field(None, description="The Service. Editing it restarts nothing.")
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
        description="A partial pod template, merged by name over the generated one and the fields above. "
        "The containers are `vllm` and `glowplug`.",
    )

    @model_validator(mode="after")
    def _sets_each_variable_once(self) -> Self:
        variables = [entry.name for entry in self.env]
        if repeated := [name for name in variables if variables.count(name) > 1]:
            raise ValueError(f"env sets {repeated[0]} twice; remove one")
        return self

    @property
    def is_group(self) -> bool:
        """Whether each replica is a group of pods."""
        return (self.nodes or 1) > 1

    @property
    def shares_caches(self) -> bool:
        cache = self.cache or Cache()
        # A claim holds the caches already.
        return cache.claim_name is None if cache.share is None else cache.share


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

    @model_validator(mode="after")
    def _can_name_its_groups(self) -> Self:
        if self.spec.is_group and len(self.metadata.name) > MAX_GROUP_NAME:
            raise ValueError(f"metadata.name: {GROUP_NAME_RULE}")
        return self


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
