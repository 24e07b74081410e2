"""What a decision about repairs is given, and the parts that it is made of."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from glowplug_agent.api.status import Status as Report
from glowplug_operator.api.types import Action, Spec
from glowplug_operator.policy.drift import PendingVerdict
from glowplug_operator.policy.facts import LONG_AGO, Pod
from glowplug_operator.policy.rollout import Progress


@dataclass(frozen=True)
class Fleet:
    spec: Spec
    progress: Progress
    # These three are by pod UID. A report is from an earlier scrape if its pod is `silent`.
    reports: Mapping[str, Report]
    suspicions: Mapping[str, PendingVerdict]
    silent: Collection[str] = ()
    # When this operator first looked. The time that it was away counts against no deadline.
    watched_since: datetime = LONG_AGO
    # False while the children cannot be applied.
    is_applied: bool = True
    # The API server's objection to a trial eviction: empty if it has none, None if it has not been asked.
    eviction: str | None = None

    @property
    def pods(self) -> Sequence[Pod]:
        return self.progress.pods

    @property
    def serving(self) -> list[Pod]:
        """An agent knows that its pod turns unready seconds before the kubelet does, so it must agree."""
        return [pod for pod in self.pods if pod.ready and (said := self.reports.get(pod.uid)) and said.ready]

    def fresh_report(self, pod: Pod) -> Report | None:
        return None if pod.uid in self.silent else self.reports.get(pod.uid)


@dataclass(frozen=True)
class Hold:
    reason: str
    message: str


@dataclass(frozen=True)
class Start:
    action: Action
    pod: Pod
    cause: str


class DryRunNeededError(Exception):
    """The decision depends on `Fleet.eviction`. A trial is a request, so it is made only when it matters."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod.name)
        self.pod = pod
