"""Reconciles the pods of one workload that has the agent from `glowplug inject` or the webhook."""

import asyncio
import logging
from collections.abc import Mapping
from datetime import datetime

from glowplug_agent.api.status import Order
from glowplug_agent.api.status import Status as Report
from glowplug_operator.api import names
from glowplug_operator.api.admission import Injector, lacks_agent
from glowplug_operator.api.conditions import Event
from glowplug_operator.api.types import Json
from glowplug_operator.controller.admitted_pods import AdmittedPods
from glowplug_operator.controller.agent_scraper import RecentReports
from glowplug_operator.controller.siblings import SiblingAnnotations
from glowplug_operator.controller.vllmdeployment import Services
from glowplug_operator.kube.cache import INJECTED
from glowplug_operator.kube.cluster import ClusterError
from glowplug_operator.policy import drift, facts
from glowplug_operator.policy.facts import Pod
from glowplug_operator.policy.repair import injected_pods
from glowplug_operator.policy.repair.steps import RECEIPT_SECONDS
from glowplug_operator.telemetry import metrics

log = logging.getLogger(__name__)


def _has_agent(pod: Json) -> bool:
    labels = pod["metadata"].get("labels", {})
    # A pod that asks for the agent may have opted out again, by an annotation.
    return not lacks_agent(pod) and (names.WORKLOAD_LABEL in labels or names.INJECT_LABEL not in labels)


class InjectedPodsReconciler:
    """Tells pods of siblings, reports drift as events, and Rewarms those that opt in. It has no status."""

    is_blocked = False
    written_version: str | None = None

    def __init__(self, services: Services, namespace: str, name: str, inject: Injector | None = None) -> None:
        self._cluster, self._scraper = services.cluster, services.scraper
        self._namespace, self._name = namespace, name
        self._pods: list[Pod] = []
        self._admitted = AdmittedPods(inject)
        self._recent = RecentReports()
        self._siblings = SiblingAnnotations(services.cluster, INJECTED, namespace)
        self._opted_in = frozenset[str]()
        # These three are by pod UID.
        self._pending_verdicts: dict[str, drift.PendingVerdict] = {}
        self._announced: dict[str, str] = {}
        self._exhausted: set[str] = set()
        self._awaited: tuple[Pod, Order, datetime] | None = None

    @property
    def has_pods_on_the_way(self) -> bool:
        return self._awaited is not None or self._siblings.is_awaited

    async def gather(self) -> bool:
        """Reads the workload's pods from the cache. Returns False if none is left."""
        items = await self._cluster.injected_pods(self._namespace, self._name)
        self._admitted.see(items)
        self._pods = facts.live_pods([item for item in items if _has_agent(item)])
        self._opted_in = frozenset(
            item["metadata"]["uid"]
            for item in items
            if item["metadata"].get("annotations", {}).get(names.DRIFT_ACTION_ANNOTATION) == "Rewarm"
        )
        uids = {pod.uid for pod in self._pods}
        self._announced = {uid: reason for uid, reason in self._announced.items() if uid in uids}
        return bool(items)

    async def report(self, now: datetime) -> None:
        heard = [pod for pod in self._pods if pod.ready or pod.takes_siblings]
        answers = await asyncio.gather(*map(self._scraper.read, heard))
        self._recent.update(heard, answers, now)
        if await self._siblings.update(self._pods, self._recent.reports, now, share=True):
            # An order needs the pod's new version.
            await self.gather()

        # A group's leader reports its workers' ranks too.
        workers = {uid for uid, report in self._recent.reports.items() if report.leader}
        ready = [pod for pod in self._pods if pod.ready and pod.uid not in workers]
        answered = {pod.uid: report for pod, report in zip(heard, answers, strict=True) if report}
        reports = {pod.uid: answered[pod.uid] for pod in ready if pod.uid in answered}
        _, self._pending_verdicts = drift.assess(
            ready, reports, self._pending_verdicts, None, injected_pods.POLICY, now
        )
        choice = injected_pods.choose(self._pods, self._opted_in, reports, self._pending_verdicts, now)

        verdicts = drift.tally(ready, reports, self._pending_verdicts)
        metrics.show(self._namespace, self._name, verdicts, exhausted=bool(choice.exhausted))
        metrics.WITHOUT_AGENT.labels(self._namespace, self._name).set(self._admitted.without_agent)

        await self._admitted.report(lambda pod, event: self._post(pod, event, now))
        await self._announce_result(reports, now, is_final=choice.order is not None)
        for pod in ready:
            await self._announce_verdict(pod, reports.get(pod.uid), now)
        self._exhausted &= set(self._announced)
        for pod in choice.exhausted:
            if pod.uid not in self._exhausted:
                limit = injected_pods.POLICY.max_attempts
                message = f"It still drifts after {limit} Rewarms in 24 hours. Restart it."
                await self._post(pod, Event("AttemptsExhausted", message, warning=True), now)
                self._exhausted.add(pod.uid)
        if choice.order:
            await self._send_order(*choice.order, now)

    async def _post(self, pod: Pod, event: Event, now: datetime) -> None:
        subject = {"apiVersion": "v1", "kind": "Pod", "namespace": self._namespace, "name": pod.name}
        await self._cluster.post_event(subject | {"uid": pod.uid}, event, now)
        log.info("%s/%s: %s: %s", self._namespace, pod.name, event.reason, event.message)

    async def _announce_verdict(self, pod: Pod, report: Report | None, now: datetime) -> None:
        pending = self._pending_verdicts.get(pod.uid)
        if pending and pending.confirmed:
            verdict = pending.finding.verdict.value
            if self._announced.get(pod.uid) != verdict:
                await self._post(pod, Event(verdict, pending.finding.message, warning=True), now)
                self._announced[pod.uid] = verdict
        elif pod.uid in self._announced and report and report.ready and not drift.blind_spot(pod, report):
            await self._post(pod, Event("Steady", "The pod's memory no longer drifts.", warning=False), now)
            del self._announced[pod.uid]

    async def _send_order(self, pod: Pod, order: Order, now: datetime) -> None:
        annotations = {names.ORDER_ANNOTATION: order.model_dump_json()}
        metadata = {"uid": pod.uid, "resourceVersion": pod.version, "annotations": annotations}
        try:
            await self._cluster.patch(INJECTED, self._namespace, pod.name, {"metadata": metadata})
        except ClusterError as error:
            # The watch brings the change, and with it another reconcile.
            if error.code in (404, 409):
                return
            raise
        self._awaited = pod, order, now
        await self.gather()
        verdict = self._pending_verdicts[pod.uid].finding.verdict.value
        await self._post(pod, Event("Rewarm", f"Rewarming the pod, which is {verdict}.", warning=False), now)

    async def _announce_result(self, reports: Mapping[str, Report], now: datetime, *, is_final: bool) -> None:
        """Posts the awaited order's result. `is_final` is true if the next order is about to be sent."""
        if self._awaited is None:
            return
        pod, order, since = self._awaited
        report = reports.get(pod.uid)
        receipt = report.order if report and report.order and report.order.id == order.id else None
        if all(pod.uid != other.uid for other in self._pods):
            result, message = "Cancelled", "The pod went away during the Rewarm."
        elif receipt and receipt.state != "Running":
            result, message = receipt.state, f"Rewarm {receipt.state.lower()}. {receipt.message}"
        elif report and not receipt and (now - since).total_seconds() >= RECEIPT_SECONDS:
            result, message = "Failed", f"The agent did not take the order in {RECEIPT_SECONDS} s."
        elif is_final or (now - since).total_seconds() >= injected_pods.WORK_SECONDS:
            waited = f"{(now - since).total_seconds():.0f} s"
            result, message = "Failed", f"The Rewarm had no result after {waited}. Restart the pod."
        else:
            return
        await self._post(pod, Event(f"Repair{result}", message, warning=result == "Failed"), now)
        metrics.REPAIRS.labels(self._namespace, self._name, "Rewarm", result).inc()
        self._awaited = None
