"""Decides when the pods go back to an earlier template, and when the spec's own is tried again.

The decision is one record, `status.rollback`, and the Deployment follows it. So an operator that dies at any
point has either decided nothing, or finds the record and carries on.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from glowplug_agent.api.status import Phase
from glowplug_agent.api.status import Status as Report
from glowplug_agent.api.text import sanitise
from glowplug_operator.api import names
from glowplug_operator.api.conditions import RETRYING, ROLLED_BACK, ROLLING_BACK, bounded
from glowplug_operator.api.status import REQUESTED, Release, Rollback, RollbackRequest, Status
from glowplug_operator.api.types import RolloutSpec, Spec
from glowplug_operator.manifests.deployment import digest
from glowplug_operator.manifests.pinned_template import spec_hash
from glowplug_operator.policy import failures, releases
from glowplug_operator.policy.diagnosis import TOO_SLOW, Obstacle
from glowplug_operator.policy.facts import EndedPod
from glowplug_operator.policy.rollout import Progress

_FORM = re.compile(r"(Rollback|Retry)(?:@.*)?")
# It leaves room in the condition for what to do next.
_CAUSE_BYTES = 600
# Whoever rolls back by hand wants the bad pods gone, and not a wait for an autoscaler's node.
SURGE_WAIT_SECONDS = 30
_BY_HAND = Obstacle(REQUESTED, "")
_KEEP_THE_LOG = "The rollback removes that pod. To read its log, set rollout.onFailure to Halt and retry."


@dataclass(frozen=True)
class Facts:
    """What a decision on rolling back depends on."""

    spec: Spec
    progress: Progress
    reports: Mapping[str, Report]
    unheard: Collection[str] = ()
    ended: Sequence[EndedPod] = ()
    # The resource's rollback and render annotations.
    request: str | None = None
    render: str | None = None
    # False while the children cannot be applied.
    is_applied: bool = True
    # True if the template that the rollback asks for was not found.
    is_lost: bool = False


@dataclass(frozen=True)
class Decision:
    releases: list[Release]
    rollback: Rollback | None
    request: RollbackRequest | None
    # True if the rollback has just been ended, so that the Deployment is still to get the spec's template.
    is_retry: bool = False


def unchanged(old: Status) -> Decision:
    return Decision(old.releases, old.rollback, old.rollback_request)


def _token(render: str | None) -> str:
    return "" if render is None else digest(render)


def holds(rollback: Rollback | None, spec: Spec, render: str | None) -> Rollback | None:
    """Returns the rollback, unless the user has since changed something that could mend the failure.

    Scaling is no such change, or an autoscaler would bring a bad version back again and again.
    """
    if rollback is None or rollback.spec_hash != spec_hash(spec):
        return None
    if _token(render) != rollback.render:
        return None
    if rollback.cause == TOO_SLOW and spec.rollout.max_slowdown_percent != rollback.max_slowdown_percent:
        return None
    return rollback


def _marked(known: Sequence[Release], template_hash: str, missing_for: str) -> list[Release]:
    change = {"missing_for": missing_for}
    return [each.model_copy(update=change) if each.template_hash == template_hash else each for each in known]


def _begin(decision: Decision, why: Obstacle, target: Release, facts: Facts, now: datetime) -> Decision:
    failed, limit = facts.progress.rollout.release, facts.spec.rollout.max_slowdown_percent
    message = sanitise(why.message, max_bytes=_CAUSE_BYTES)
    rollback = Rollback(
        failed=failed,
        to=target.template_hash,
        cause=why.reason,
        message=f"{message} {_KEEP_THE_LOG}" if why.reason == "Crashing" else message,
        started_at=now.replace(microsecond=0),
        spec_hash=spec_hash(facts.spec),
        render=_token(facts.render),
        max_slowdown_percent=limit if why.reason == TOO_SLOW else None,
    )
    # A version that was warm, and that a user has rolled back, must not be returned to.
    kept = _marked(
        [each for each in decision.releases if each.template_hash != failed], target.template_hash, ""
    )
    return replace(decision, releases=kept, rollback=rollback)


def _target(known: Sequence[Release], facts: Facts) -> Release | None:
    others = [each for each in known if each.template_hash != facts.progress.rollout.release]
    return others[-1] if others else None


def _can_help(target: Release, facts: Facts) -> bool:
    """False if the target was not found, or if its own pods are down: the new version may be the fix."""
    pods = [pod for pod in facts.progress.pods if pod.release == target.template_hash and pod.placed]
    is_up = any(
        pod.ready or getattr(facts.reports.get(pod.uid), "phase", None) is Phase.ASLEEP for pod in pods
    )
    return target.missing_for != facts.progress.rollout.release and (is_up or not pods)


def _answer(decision: Decision, text: str, old: Status, facts: Facts, now: datetime) -> Decision:
    """Carries out a user's request, or says why not."""

    def refuse(problem: str) -> Decision:
        return replace(decision, request=RollbackRequest(text=text, problem=problem))

    accepted = replace(decision, request=RollbackRequest(text=text))
    if not (match := _FORM.fullmatch(text)):
        return refuse("Write Rollback or Retry, then @ANYTHING to ask again.")
    if facts.spec.paused:
        return refuse("spec.paused is true. Set it to false, and ask again.")
    if match[1] == "Retry":
        if decision.rollback is None:
            return refuse("The resource is not rolled back, so its spec is applied already.")
        return replace(accepted, rollback=None, is_retry=True)
    if decision.rollback:
        return refuse("The resource is rolled back already. To go further back, apply that version's spec.")
    if not facts.is_applied:
        return refuse("The spec is not applied: see the Ready condition. Correct that, and ask again.")
    latest = decision.releases[-1].template_hash if decision.releases else ""
    if any(pod.release != latest for pod in facts.progress.pods) and facts.progress.rollout.release == latest:
        return refuse(
            "The pods are returning to the last good version already. Ask again when that has ended."
        )
    # A CRD that is too old to keep the releases could not keep the rollback either.
    if not old.releases or (target := _target(decision.releases, facts)) is None:
        return refuse("No earlier version is known whose pods were all warm. Apply an earlier spec.")
    return _begin(accepted, _BY_HAND, target, facts, now)


def decide(facts: Facts, old: Status, now: datetime) -> Decision:
    spec, progress, known = facts.spec, facts.progress, old.releases
    rollback = holds(old.rollback, spec, facts.render)
    if rollback and facts.is_lost:
        known, rollback = _marked(known, rollback.to, rollback.failed), None
    if rollback is None or rollback.to == progress.rollout.release:
        known = releases.track(known, progress, facts.reports, facts.unheard, now)

    text = bounded(facts.request or "")
    decision = Decision(known, rollback, old.rollback_request if text else None)
    if text and (decision.request is None or decision.request.text != text):
        return _answer(decision, text, old, facts, now)

    is_armed = spec.rollout.on_failure == "Rollback" and facts.is_applied and not spec.paused
    # A version that was once all warm has not failed as a release, whatever happens to a pod later.
    is_new = bool(known) and known[-1].template_hash != progress.rollout.release
    if (
        rollback is None
        and is_armed
        and is_new
        and (target := _target(known, facts))
        and _can_help(target, facts)
    ):
        why = failures.find(progress, facts.reports, facts.ended, spec.rollout, now)
        return _begin(decision, why, target, facts, now) if why else decision
    return decision


def hurried(policy: RolloutSpec, decision: Decision, progress: Progress | None) -> RolloutSpec:
    """Returns the policy with a short surge wait, while a user's rollback replaces pods."""
    if decision.rollback and decision.rollback.cause == REQUESTED and progress and progress.is_rolling_out:
        return policy.model_copy(
            update={"surge_wait_seconds": min(policy.surge_wait_seconds, SURGE_WAIT_SECONDS)}
        )
    return policy


def explain(
    decision: Decision, progress: Progress, otherwise: Obstacle | None, namespace: str, name: str
) -> tuple[Obstacle | None, Rollback | None]:
    """Returns why the resource is not Ready, and the record with its `held_by`.

    `otherwise` is what keeps the Deployment's own template from being Ready.
    """
    if decision.is_retry:
        return Obstacle(RETRYING, "The rollback has ended, and the spec's version is tried again."), None
    if (rollback := decision.rollback) is None:
        return otherwise, None
    cause = "by request." if rollback.cause == REQUESTED else f"after {rollback.cause}. {rollback.message}"
    if progress.rollout.release != rollback.to:
        return Obstacle(ROLLING_BACK, f"Rolling back to template {rollback.to} {cause}"), rollback
    retry = names.command("rollback", namespace, name, "--retry")
    message = (
        f"Rolled back to template {rollback.to} {cause} "
        f"The spec is unchanged: correct it, or try it again with {retry}."
    )
    if left := sum(pod.ready and pod.release != rollback.to for pod in progress.pods):
        message = f"Pods of the version that was given up still serve: {left}. {message}"
    held_by = ""
    if otherwise and otherwise.stalled:
        held_by = otherwise.reason
        message = f"The rollback is held up by {held_by}. {otherwise.message} {message}"
    return Obstacle(ROLLED_BACK, message, stalled=True), rollback.model_copy(update={"held_by": held_by})
