"""What a group's leader tells its workers, and when it gives up the group."""

from glowplug_agent.api.status import Phase
from glowplug_agent.engine import startup
from glowplug_agent.group.protocol import Standing
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.lifecycle.state import Leave

# A plugin whose connection broke is back within a second. The leader is unready from the first moment.
ENDED_SECONDS = 5.0


def _leave_of(agent: Agent) -> Leave | None:
    leave = agent.journal.leave
    return leave if leave and leave.boot == agent.facts.boot else None


def standing_of(agent: Agent, node: int) -> Standing:
    record, leave = agent.record, _leave_of(agent)
    ids = {worker.id for worker in agent.members.workers if worker.node == node}
    standing = Standing(
        ready=agent.ready,
        serving=agent.may_have_served and not (leave and leave.drained),
        baselines={key: it for key, it in record.baselines.items() if key in ids},
        first_baselines={key: it for key, it in record.first_baselines.items() if key in ids},
        compiles={key: it for key, it in record.compiles.items() if key in ids},
    )
    if agent.phase is Phase.WARM and record.report:
        server = sum(stage.seconds for stage in startup.stages(agent.members) if stage.name == "server")
        standing.warmup_seconds = server + record.report.seconds
    return standing


def reason_to_leave(agent: Agent, now: float) -> Leave | None:
    """Returns a new `Leave` if a node's rank has died, or its pod is being stopped."""
    assert agent.leader
    boot, leave, processes, group = agent.facts.boot, _leave_of(agent), agent.members, agent.leader.group
    if boot is None:
        return None
    dead = [node for node, at in processes.ended.values() if now - at >= ENDED_SECONDS]
    if dead and not (leave and leave.drained):
        why = f"A vLLM process on {group.host(dead[0])} has stopped, so the group is being restarted."
        # Its requests will never end, so there is nothing to drain.
        return Leave(boot=boot, why=why, drained=True, hung=True, stopping=bool(leave and leave.stopping))
    if agent.leader.leaving and not leave:
        why = f"{group.host(min(agent.leader.leaving))} is stopping, so the group is finishing its requests."
        return Leave(boot=boot, why=why, drained=not agent.may_have_served, stopping=False)
    return None
