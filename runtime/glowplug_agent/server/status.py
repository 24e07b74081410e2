"""Puts together the document at `/status`."""

import os
import time

from glowplug_agent.api import names
from glowplug_agent.api.status import Arena, LateCompile, Phase, Status, Worker
from glowplug_agent.engine import startup
from glowplug_agent.engine.plugin_reports import ArenaReport, WorkerReport
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.warmup.messages import arena_problem
from glowplug_agent.warmup.progress import warnings_of
from glowplug_plugin import __version__


def status_of(agent: Agent, *, history: bool = False) -> Status:
    phase, ready, boot = agent.phase, agent.ready, agent.facts.boot
    status = Status(
        agent_version=__version__,
        pod_uid=os.environ.get(names.POD_UID_ENV),
        phase=phase,
        ready=ready,
        message=agent.message,
        boot=boot,
        leader=agent.relay.group.host(0) if agent.relay and agent.standing else None,
        stage=agent.stage if phase is Phase.STARTING else None,
        caches=agent.caches.status(agent.engine_state()),
        startup=startup.stages(agent.members),
        order=agent.journal.receipt,
        orders_ended=agent.journal.ended,
        hangs=agent.journal.hangs,
        plugin_errors=agent.members.errors,
        workers=[_worker(agent, report, agent.is_in_service) for report in agent.members.workers],
    )
    for worker, report in zip(status.workers, agent.members.workers, strict=True):
        worker.history = agent.lookout.history(report.id, time.monotonic()) if history else []
    # The figures outlast a sleep, after which only the last steps run again.
    if boot == agent.record.boot or phase is Phase.FAILED:
        status.speed = agent.record.speed
    if run := agent.warmup:
        status.engine, status.warmup = run.engine.summary() if run.engine else None, run.progress.report
    elif boot == agent.record.boot or phase is Phase.FAILED:
        status.engine, status.warmup = agent.record.engine, agent.record.report
        status.warnings = [*agent.health.warnings, *warnings_of(agent.record.report)]
        status.warmed_at = agent.record.ended_at
    return status


def _arena(report: ArenaReport) -> Arena:
    sizes = report.model_dump(include={"size_bytes", "peak_bytes"})
    return Arena(**sizes, problem=arena_problem(report), short_of_memory=report.short_of_memory)


def _worker(agent: Agent, report: WorkerReport, ready: bool) -> Worker:
    compiled_in_time = agent.record.compiles.get(report.id, report.compiles)
    late = (each for each in report.recent_compiles if each.number > compiled_in_time)
    return Worker(
        engine=report.engine,
        rank=report.rank,
        device=report.device,
        node=report.node,
        age_seconds=round(agent.members.age(report), 3),
        graphs=report.graphs,
        largest_batch=report.largest_batch,
        sample=report.sample,
        baseline=agent.record.baselines.get(report.id) if ready else None,
        first_baseline=agent.record.first_baselines.get(report.id) if ready else None,
        trend=agent.lookout.trend(report.id) if ready else None,
        memory=report.memory,
        limit_bytes=report.limit_bytes,
        arena=_arena(report.arena) if report.arena else None,
        late_compile_count=report.compiles - compiled_in_time,
        late_compiles=[LateCompile(**each.model_dump(exclude={"number"})) for each in late],
        unseen_compilers=report.unseen_compilers,
        kernels=report.kernels,
        model_compile=report.model_compile,
    )
