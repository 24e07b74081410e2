"""What `glowplug status -o json` prints. Within one `version`, fields are only added."""

from typing import Literal

from pydantic import AwareDatetime, Field, field_serializer

from glowplug_agent.api.status import Model, Worker
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.types import Condition, Notice

# The phase of a pod whose ranks are warmed by its leader's agent.
WORKER_PHASE = "Worker"


def own_ranks(report: Report) -> list[Worker]:
    """Leaves out the ranks that a group's leader reports for its worker pods."""
    return [worker for worker in report.workers if not worker.node]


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
    # In a worker pod of a LeaderWorkerSet, its leader pod.
    leader: str | None = None
    node: str | None = None
    created_at: AwareDatetime | None = None
    # The agent's phase, `Worker`, or what Kubernetes says if the agent cannot be read.
    phase: str
    ready: bool
    restarts: int = 0
    message: str = ""
    drift: Drift | None = None
    last_repair: LastRepair | None = None
    suggestions: list[Suggestion] = Field(default_factory=list)
    agent: Report | None = None

    @property
    def replica(self) -> str:
        """The pod that stands for this one's replica, and takes its repairs."""
        return self.leader or self.name

    @property
    def has_server(self) -> bool:
        """Whether it may get requests. A worker pod does only if it has an API server of its own."""
        return not self.leader or bool(self.agent and self.agent.engine)

    @field_serializer("agent")
    def _with_each_rank_once(self, agent: Report | None) -> Report | None:
        return agent and agent.model_copy(update={"workers": own_ranks(agent)})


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
    # What a VLLMDeployment asks for: how many replicas, and how many pods each of them spans.
    replicas: int | None = None
    nodes: int | None = None
    conditions: list[Condition] = Field(default_factory=list)
    warnings: list[Notice] = Field(default_factory=list)
    rollback: RollbackView | None = None
    requests: list[RequestView] = Field(default_factory=list)
    # Each leader is followed by its workers.
    pods: list[PodView] = Field(default_factory=list)

    @property
    def has_groups(self) -> bool:
        return (self.nodes or 1) > 1 or any(pod.leader for pod in self.pods)


class Overview(Model):
    version: int = 1
    context: str
    # None means all namespaces.
    namespace: str | None
    time: AwareDatetime
    # What could not be read, with the remedy.
    notes: list[str] = Field(default_factory=list)
    workloads: list[Workload] = Field(default_factory=list)
