"""The alerts about whole resources under `promtool test rules`, fed by the operator's own exporter."""

import pytest
from prometheus_client import generate_latest

from glowplug_agent.server.metrics import exposition
from glowplug_operator.telemetry import metrics
from tests.rigs import grafana
from tests.unit.monitoring.resource_stories import FULL, LOST, SHORT, STORIES, UNDONE
from tests.unit.monitoring.series import SCRAPES_A_MINUTE, run_rules, samples_of, selector
from tests.unit.monitoring.statuses import cold

RESOURCE = {"namespace": "ml", "deployment": "llama"}


def of_operator(state):
    target = {"job": "glowplug-operator", "namespace": "ops", "pod": state.leader, "instance": state.leader}
    named = RESOURCE.values()
    try:
        if state.exported:
            flags = {"stalled": state.stalled, "rolled_back": state.rolled_back}
            metrics.show_state(*named, desired=state.desired, ready=state.ready, **flags)
        for cause in state.rollbacks:
            metrics.ROLLBACKS.labels(*named, cause).inc()
        samples = samples_of(generate_latest(metrics.REGISTRY), target)
    finally:
        metrics.forget(*named)
    # The registry may also hold what other tests have left.
    ours = {name: value for name, value in samples.items() if 'deployment="llama"' in name}
    return ours | {selector(name, **target): 1 for name in ("up", "glowplug_operator_leader")}


def scraped(state):
    samples = of_operator(state) if state.leader else {}
    for number, (phase, ready) in enumerate(state.agents):
        status = cold(phase).model_copy(update={"ready": ready})
        samples |= samples_of(exposition(status), RESOURCE | {"pod": f"llama-{number}"})
    return samples


@pytest.mark.parametrize(
    ("alert", "story"), [(alert, story) for alert in STORIES for story in STORIES[alert]]
)
def test_a_resource_raises_the_alerts_that_its_story_calls_for(tmp_path, alert, story):
    # With the operator's `pod` or `instance` among its labels, a new leader would make it another alert.
    firing = 'count by (alertname, deployment, instance) (ALERTS{alertstate="firing", namespace=~"ml|"})'
    scrapes, checks = [], []
    for minutes, state, *alerts in STORIES[alert][story]:
        scrapes += [scraped(state)] * round(minutes * SCRAPES_A_MINUTE)
        expected = {
            selector(
                "", alertname=f"Glowplug{name}", **{} if name == "OperatorDown" else {"deployment": "llama"}
            ): 1
            for name in alerts
        }
        checks.append((len(scrapes), firing, expected))
    run_rules(tmp_path, scrapes, checks)


def test_the_dashboard_shows_one_state_for_a_resource(tmp_path):
    expr = grafana.fill(dict(grafana.queries())["State"]["expr"])
    shown = [(FULL, 1), (SHORT, 2), (LOST, 3), (UNDONE.but(leader="two"), 4), (UNDONE.but(stalled=True), 3)]
    checks = [(count, expr, {selector("", **RESOURCE): code}) for count, (_, code) in enumerate(shown, 1)]
    run_rules(tmp_path, [scraped(state) for state, _ in shown], checks)
