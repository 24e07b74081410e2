"""What `glowplug status -o json` prints. Within one `version`, fields are only added."""

from typing import Literal

from pydantic import AwareDatetime, Field

from glowplug_agent.api.status import Model
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.types import Condition, Notice


class Drift(Model):
    """One pod's drift, in the form of a `Drifting` condition."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    # The `glowplug repair` command for the verdict. An injected pod has none.
    command: str | None = None


class LastRepair(Model):
    action: str
    state: str
    # Only a VLLMDeployment's status has these two.
    cause: str | None = None
    time: AwareDatetime | None = None
    message: str = ""


class Suggestion(Model):
    reason: Literal["Tight", "Wasted"]
    # A flag of vLLM, or a field of its container.
    setting: str
    value: str
    message: str


class PodView(Model):
    name: str
    node: str | None = None
    created_at: AwareDatetime | None = None
    # The agent's phase, or what Kubernetes says if the agent cannot be read.
    phase: str
    ready: bool
    restarts: int = 0
    message: str = ""
    drift: Drift | None = None
    last_repair: LastRepair | None = None
    suggestions: list[Suggestion] = Field(default_factory=list)
    agent: Report | None = None


class RollbackView(Model):
    # `RolledBack` once all the pods run the earlier version and serve.
    state: Literal["RollingBack", "RolledBack"]
    cause: str
    message: str
    # The hashes of the spec's template, and of the one that runs in its place.
    failed: str
    to: str
    started_at: AwareDatetime
    # The command that tries the spec again.
    command: str


class RequestView(Model):
    """A request in an annotation that was refused, or has to wait."""

    annotation: str
    text: str
    state: Literal["Refused", "Waiting"]
    message: str
    # The command that removes the annotation.
    command: str


class Workload(Model):
    namespace: str
    name: str
    kind: Literal["VLLMDeployment", "Injected"]
    model: str | None = None
    # What a VLLMDeployment asks for.
    replicas: int | None = None
    conditions: list[Condition] = Field(default_factory=list)
    warnings: list[Notice] = Field(default_factory=list)
    rollback: RollbackView | None = None
    requests: list[RequestView] = Field(default_factory=list)
    pods: list[PodView] = Field(default_factory=list)


class Overview(Model):
    version: int = 1
    context: str
    # None means all namespaces.
    namespace: str | None
    time: AwareDatetime
    # What could not be read, with the remedy.
    notes: list[str] = Field(default_factory=list)
    workloads: list[Workload] = Field(default_factory=list)
