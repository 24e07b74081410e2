"""The stages of vLLM's own start: which one it is in, and how long each took."""

from glowplug_agent.api.status import Stage
from glowplug_agent.engine.plugin_link import EngineProcesses

# In their order, each with what vLLM does in it.
DOING = {
    "imports": "importing its code and starting its processes",
    "weights": "downloading or loading the weights",
    "profile": "compiling the model and measuring its memory",
    "capture": "warming its own kernels and capturing CUDA graphs",
    "server": "starting its API server",
}
STAGES = tuple(DOING)


def current_stage(processes: EngineProcesses) -> str:
    """The stage that the slowest worker is in."""
    if processes.starting:
        return min((report.stage for report in processes.starting), key=STAGES.index)
    return "server" if processes.own_workers else "imports"


def stages(processes: EngineProcesses) -> list[Stage]:
    """Times the stages that have ended. A stage ends when the slowest process has ended it."""
    # Only this node's, since the times count from its boot.
    times = [each.times for each in processes.servers + processes.rust_servers + processes.own_workers]
    ends = {name: max(at) for name in STAGES if (at := [each[name] for each in times if name in each])}
    began = min((each["process"] for each in times if "process" in each), default=None)
    if began is None:
        return []
    found = []
    for name, ended in ends.items():
        found.append(Stage(name=name, seconds=round(max(0, ended - began), 3)))
        began = max(began, ended)
    return found


def seconds_to_warm(processes: EngineProcesses, warmup_seconds: float) -> float | None:
    """The time of a start and its warm-up, without the weights, which no compile cache speeds up."""
    timed = [stage.seconds for stage in stages(processes) if stage.name != "weights"]
    return round(sum(timed) + warmup_seconds, 3) if timed else None
