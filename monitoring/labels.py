"""The labels that a scrape adds, and that every query relies on."""

AGENT_JOB = 'job="glowplug-agent"'
VLLM_JOB = 'job="glowplug-vllm"'
OPERATOR_JOB = 'job="glowplug-operator"'

RESOURCE = "namespace, deployment"
POD = f"{RESOURCE}, pod"
WORKER = f"{POD}, engine, rank"
