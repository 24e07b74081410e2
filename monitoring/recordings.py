"""Recording rules for vLLM's metrics without the warm-up's requests.

vLLM is scraped only while its pod is Ready, so a first warm-up is over before the first sample. After a
restart or a wake, though, a rate's window can hold a sample from each side of a warm-up.
"""

from dataclasses import dataclass

from monitoring.labels import POD, VLLM_JOB

# The agent reports unreadiness before Kubernetes does. With `unless`, a missing agent removes no series.
NOT_READY = f"unless on ({POD}) glowplug_ready == 0"
# Longer than a rate's window, since the agent and vLLM are not scraped at the same moment.
WARMED_AGAIN = f"unless on ({POD}) changes(glowplug_warmup_end_timestamp_seconds[90s]) > 0"


@dataclass(frozen=True)
class Recording:
    name: str
    description: str
    expr: str


def _level(metric: str) -> str:
    return f"sum by ({POD}) (vllm:{metric}{{{VLLM_JOB}}})\n{NOT_READY}"


def _rate(metric: str, labels: str = POD) -> str:
    return f"sum by ({labels}) (rate(vllm:{metric}{{{VLLM_JOB}}}[1m]))\n{NOT_READY}\n{WARMED_AGAIN}"


RECORDINGS = [
    Recording("pod:glowplug_requests_running:sum", "Requests in the batch.", _level("num_requests_running")),
    Recording("pod:glowplug_requests_waiting:sum", "Requests in the queue.", _level("num_requests_waiting")),
    Recording(
        "pod:glowplug_kv_cache_usage_ratio:max",
        "How full the KV cache of the fullest engine is, from 0 to 1.",
        f"max by ({POD}) (vllm:kv_cache_usage_perc{{{VLLM_JOB}}})\n{NOT_READY}",
    ),
    Recording(
        "pod:glowplug_requests:rate1m", "Requests finished each second.", _rate("request_success_total")
    ),
    Recording(
        "pod:glowplug_generation_tokens:rate1m",
        "Tokens generated each second.",
        _rate("generation_tokens_total"),
    ),
    Recording(
        "pod:glowplug_time_to_first_token_seconds_bucket:rate1m",
        "The histogram of the time to the first token, by `le`.",
        _rate("time_to_first_token_seconds_bucket", f"{POD}, le"),
    ),
    Recording(
        "pod:glowplug_inter_token_latency_seconds_bucket:rate1m",
        "The histogram of the time between tokens, by `le`.",
        _rate("inter_token_latency_seconds_bucket", f"{POD}, le"),
    ),
]
