"""The alerts. Those about a pod read only the pods, so they work with the operator down.

Drift is measured against the baseline and not with `increase`, so an alert lasts until its repair.
"""

from dataclasses import dataclass
from typing import Literal

from monitoring import resource_queries
from monitoring.labels import AGENT_JOB, OPERATOR_JOB, POD, RESOURCE, VLLM_JOB, WORKER

# The chart replaces this text with `monitoring.rules.maxGrowthMiB`.
MAX_GROWTH = "(512 * 2^20)"

THE_POD = "Pod {{ $labels.namespace }}/{{ $labels.pod }}"
THE_RANK = THE_POD + ", engine {{ $labels.engine }}, rank {{ $labels.rank }}"
THE_RESOURCE = "VLLMDeployment {{ $labels.namespace }}/{{ $labels.deployment }}"
ARGUMENTS = "{{ $labels.deployment }} -n {{ $labels.namespace }}"
BYTES = "{{ $value | humanize1024 }}B"


@dataclass(frozen=True)
class Alert:
    name: str
    severity: Literal["info", "warning", "critical"]
    wait: str
    summary: str
    description: str
    expr: str


def _by(labels: str, *lines: str) -> str:
    """Keeps only `labels`, so that an alert has the same identity whichever of its clauses holds."""
    return "\n".join([f"max by ({labels}) (", *(f"  {line}" for line in lines), ")"])


def _since_baseline(counter: str) -> str:
    return f"glowplug_allocator_{counter}_total - glowplug_allocator_baseline_{counter}"


def _while_firing(name: str, labels: str) -> str:
    """Applies a looser clause only while the alert fires, to stop it flapping.

    `keep_firing_for` would also keep the alert on after a repair.
    """
    return f'and on ({labels}) ALERTS{{alertname="{name}", alertstate="firing"}}'


def _grows(name: str, memory: str) -> str:
    def rise(kind: str) -> str:
        return f'glowplug_floor_{kind}_rise_bytes{{memory="{memory}"}}'

    return _by(
        WORKER,
        f"{rise('lasting')} > {MAX_GROWTH}",
        f"or {rise('steady')} > 4 * {MAX_GROWTH}",
        f"or {rise('recent')} > {MAX_GROWTH} / 2",
        f"  {_while_firing(name, WORKER)}",
    )


FREES, RETRIES = _since_baseline("device_frees"), _since_baseline("retries")
# An observe-only pod had no warm-up, and cannot be rewarmed. A group's worker has that phase, and is warmed.
NOT_OBSERVING = (
    f'unless on ({POD}) (glowplug_phase{{phase="Observing"}} == 1 unless on ({POD}) glowplug_group_worker)'
)
STARTING_OR_WARMING = 'glowplug_phase{phase=~"Starting|Warming"} == 1'

ALERTS = [
    Alert(
        "GlowplugNeverWarm",
        "warning",
        "30m",
        "A pod is taking too long to become warm.",
        f"{THE_POD} is still starting or warming up, and takes no requests.",
        _by(POD, STARTING_OR_WARMING),
    ),
    Alert(
        "GlowplugWarmupFailed",
        "critical",
        # Long enough for an automatic rollback to remove the pod, which then raises only a warning.
        "2m",
        "A pod's warm-up has failed.",
        f"{THE_POD} failed its warm-up. The resource's Stalled condition, and the agent's /status, say why.",
        _by(
            POD,
            'glowplug_phase{phase="Failed"} == 1',
            # The agent tries again, and the alert holds while it does.
            f"or {STARTING_OR_WARMING}",
            f'  and on ({POD}) max_over_time(glowplug_phase{{phase="Failed"}}[20m]) == 1',
            f"  unless on ({POD}) max_over_time(glowplug_warm[20m]) == 1",
        ),
    ),
    Alert(
        "GlowplugThrashing",
        "warning",
        "1m",
        "torch has run out of GPU memory and flushed its cache.",
        f"{THE_RANK}: allocator retries since the baseline: {{{{ $value }}}}. Each stalls every stream.",
        _by(WORKER, f"{RETRIES} > 0", NOT_OBSERVING),
    ),
    Alert(
        "GlowplugFlushed",
        "warning",
        "1m",
        "Something has emptied torch's GPU cache.",
        f"{THE_RANK}: segments freed since the baseline: {{{{ $value }}}}. The pod is no longer warm.",
        _by(WORKER, f"{FREES} > 0", f"unless {RETRIES} > 0", NOT_OBSERVING),
    ),
    Alert(
        "GlowplugFragmenting",
        "warning",
        "1m",
        "torch's GPU cache is fragmenting.",
        f"{THE_RANK}: reserved memory has grown by {BYTES} more than tensors explain.",
        _by(
            WORKER,
            "glowplug_allocator_reserved_bytes - glowplug_allocator_baseline_reserved_bytes",
            f"  - glowplug_allocator_needed_bytes > {MAX_GROWTH}",
            f"and {_since_baseline('large_segments')} >= 8",
            f"unless {FREES} > 0",
            NOT_OBSERVING,
        ),
    ),
    Alert(
        "GlowplugLeaking",
        "warning",
        "1m",
        "Live tensors are accumulating on a GPU.",
        f"{THE_RANK}: live tensors have grown steadily, by {BYTES}.",
        _grows("GlowplugLeaking", "live"),
    ),
    Alert(
        "GlowplugOutsideTorch",
        "warning",
        "1m",
        "A worker's GPU memory is growing outside torch.",
        f"{THE_RANK}: GPU memory that torch does not hold has grown steadily, by {BYTES}.",
        _grows("GlowplugOutsideTorch", "outside"),
    ),
    Alert(
        "GlowplugHostGrowth",
        "critical",
        "1m",
        "A pod's host memory is heading for its limit.",
        f"{THE_POD} will reach its memory limit in {{{{ $value | humanizeDuration }}}} at this rate.",
        _by(
            POD,
            "glowplug_host_time_to_limit_seconds < 3600",
            f"  and on ({WORKER})",
            '    glowplug_floor_steady_rise_bytes{memory="host"} + glowplug_floor_bytes{memory="host"}',
            "    > ignoring (engine, rank, memory) group_left glowplug_host_limit_bytes",
            "or glowplug_host_time_to_limit_seconds < 2 * 3600",
            f"  {_while_firing('GlowplugHostGrowth', POD)}",
        ),
    ),
    Alert(
        "GlowplugHostMemoryNearLimit",
        "warning",
        "5m",
        "A pod's host memory is near its limit.",
        f"{THE_POD} uses {{{{ $value | humanizePercentage }}}} of its memory limit, not counting page cache.",
        _by(POD, "glowplug_host_used_bytes / glowplug_host_limit_bytes > 0.9"),
    ),
    Alert(
        "GlowplugLateCompiles",
        "info",
        "0s",
        "A warm pod has compiled a kernel under traffic.",
        f"{THE_POD}: compiles since it became Ready: {{{{ $value }}}}. Each stalls every stream.",
        _by(
            POD,
            "glowplug_late_compiles_total > 0",
            "and increase(glowplug_late_compiles_total[15m]) > 0",
            NOT_OBSERVING,
        ),
    ),
    Alert(
        "GlowplugEngineHung",
        "warning",
        "0s",
        "An engine hung, and was restarted.",
        f"{THE_POD}: restarts of a hung engine so far: {{{{ $value }}}}.",
        _by(POD, "glowplug_hangs_total", "and increase(glowplug_hangs_total[15m]) > 0"),
    ),
    Alert(
        "GlowplugTelemetryMissing",
        "warning",
        "5m",
        "A pod's metrics are missing, so other alerts cannot fire.",
        f"{THE_POD}: no metrics from its {{{{ $labels.source }}}}.",
        _by(
            f"{POD}, source",
            f'label_replace(up{{{AGENT_JOB}}} == 0, "source", "agent", "", "")',
            f'or label_replace(up{{{VLLM_JOB}}} == 0, "source", "vllm", "", "")',
            "or label_replace(",
            f"  (glowplug_warm == 1 unless on ({POD}) glowplug_host_rss_bytes)",
            # A CPU has no allocator either, but that is no error.
            "  or (glowplug_host_rss_bytes unless glowplug_allocator_reserved_bytes)",
            f"    and on ({POD}) glowplug_plugin_errors > 0",
            "  or glowplug_worker_report_age_seconds >= 10,",
            '  "source", "plugin", "", ""',
            ")",
        ),
    ),
    Alert(
        "GlowplugRepairsExhausted",
        "warning",
        "1m",
        "The operator has given up repairing a drifting model.",
        f"{THE_RESOURCE} drifts, and gets no more repairs.",
        _by(RESOURCE, "glowplug_operator_repairs_exhausted == 1"),
    ),
    Alert(
        "GlowplugPodWithoutAgent",
        "warning",
        "5m",
        "A pod that asks for the agent has none, and serves cold.",
        "Workload {{ $labels.namespace }}/{{ $labels.deployment }} has pods with the label "
        "glowplug.dev/inject and no agent. Their AgentMissing events say why.",
        _by(RESOURCE, "glowplug_operator_pods_without_agent > 0"),
    ),
    Alert(
        "GlowplugOperatorDown",
        "warning",
        "5m",
        "The operator has no leader.",
        "Models keep serving, but no change is applied and no drift is repaired.",
        # By namespace, so that one release's leader does not hide another release's outage.
        f"max by (namespace) (up{{{OPERATOR_JOB}}})\n"
        "  unless on (namespace) glowplug_operator_leader == 1\n"
        f"or absent(up{{{OPERATOR_JOB}}})",
    ),
    # Each of the next four yields to those before it, so their delays must rise in this order.
    Alert(
        "GlowplugNotServing",
        "critical",
        "1m",
        "A model that was serving has no Ready pod.",
        f"{THE_RESOURCE} was serving, and now has no Ready pod. See `kubectl describe vllmd {ARGUMENTS}`.",
        resource_queries.NOT_SERVING,
    ),
    Alert(
        "GlowplugCapacityLost",
        "critical",
        "3m",
        "A model is short of pods, and is stalled.",
        f"{THE_RESOURCE} is stalled, with {{{{ $value }}}} of its replicas not Ready. Its Stalled condition "
        f"says why. If a new version is the cause, run `glowplug rollback {ARGUMENTS}`.",
        resource_queries.CAPACITY_LOST,
    ),
    Alert(
        "GlowplugStalled",
        "warning",
        "5m",
        "A change to a model cannot be rolled out or rolled back.",
        f"{THE_RESOURCE} is stalled. Its Stalled condition says why. Fix that, or leave a bad version with "
        f"`glowplug rollback {ARGUMENTS}`.",
        resource_queries.IS_STALLED,
    ),
    Alert(
        "GlowplugShortOfPods",
        "warning",
        "15m",
        "A model has been short of pods for a long time.",
        f"{THE_RESOURCE} has {{{{ $value }}}} of its replicas not Ready. Its Ready condition says why.",
        resource_queries.SHORT_OF_PODS,
    ),
    Alert(
        "GlowplugRolledBack",
        "warning",
        "1m",
        "A model was rolled back to an earlier version.",
        f"{THE_RESOURCE} was rolled back, and its events say why. If it still is, fix the spec, or try that "
        f"version again with `glowplug rollback {ARGUMENTS} --retry`.",
        resource_queries.WAS_ROLLED_BACK,
    ),
]
