"""Decides whether the agents in a LeaderWorkerSet's pods work together, so that all its ranks are proved.

A leader that expects its workers' agents fails its warm-up without them. So it is all the pods or none.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from glowplug_cli.inject import engines, wiring
from glowplug_cli.inject.options import Options
from glowplug_cli.inject.workloads import Template, name_of, value_at
from glowplug_operator.api import owners
from glowplug_operator.api.types import Json

# `Default` is LeaderWorkerSet's older name for `None`.
_NEVER_RECREATES = ("None", "Default")


class Plan(NamedTuple):
    joins: bool = False
    warnings: tuple[str, ...] = ()


def _engine(template: Template, pod: str, name: str | None) -> Json | None:
    """Returns the chosen container. One of KServe's presets may not be in the file."""
    found = (each for each in template.containers(pod) if each["name"] == name)
    return None if name is None else next(found, {"name": name})


def _can_lead(engine: Json | None, options: Options) -> bool:
    return engine is not None and wiring.is_gated(engine, options) and not engines.hides_the_plugin(engine)


def _can_follow(engine: Json | None, options: Options) -> bool:
    if engine is None or options.observe_only or engines.hides_the_plugin(engine):
        return False
    return engines.has_no_server(engine) or wiring.is_gated(engine, options)


def _cautions(template: Template, workers: Sequence[Json | None], *, joins: bool) -> tuple[str, ...]:
    group = value_at(template.owner, ("spec", "leaderWorkerTemplate"))
    if isinstance(group, dict) and group.get("size", 1) == 1:
        return ()
    if None in workers:
        flag = template.switches.choose(workload=name_of(template.owner))
        return (
            "its worker pods get no agent, so only the leader's own ranks are proved warm. "
            f"If they run vLLM, name their container with {flag}.",
        )
    if joins and (policy := value_at(group, ("restartPolicy",))) in _NEVER_RECREATES:
        return (
            f"with `restartPolicy: {policy}`, a leader that loses a worker restarts alone, and the group "
            "is not made again. Use RecreateGroupOnPodRestart.",
        )
    return ()


def of_workload(
    template: Template, choices: Sequence[tuple[Template, Mapping[str, str]]], options: Options
) -> Plan:
    """Plans the group of `template`. `choices` are all its workload's, with each pod's vLLM container."""
    if template.owner["kind"] == "Pod":
        return of_pod(template, choices[0][1]["spec"], options)
    if not template.is_group:
        return Plan()
    # KServe has a whole group in one template, and another for prefill.
    members = [(each, chosen) for each, chosen in choices if each is template or not each.has_presets]
    leader, *workers = (_engine(each, pod, chosen.get(pod)) for each, chosen in members for pod in each.pods)
    if not _can_lead(leader, options):
        return Plan()
    joins = all(_can_follow(each, options) for each in workers)
    return Plan(joins, _cautions(template, workers, joins=joins))


def of_pod(template: Template, container: str, options: Options) -> Plan:
    """Plans for one pod, whose group cannot be seen, and is taken to have the agent too."""
    # A worker gets this label from LeaderWorkerSet's webhook, which may be called after ours.
    is_leader = template.notes("labels").get(owners.WORKER_INDEX_LABEL) == "0"
    can_join = _can_lead if is_leader else _can_follow
    return Plan(template.is_group and can_join(_engine(template, "spec", container), options))
