import pytest
from aiohttp.test_utils import TestClient, TestServer

from glowplug_operator.kube.cache import Owner
from glowplug_operator.manager import health

OWNER, PODS, SERVICES = Owner("ns", "m"), ("Pod", None), ("Service", None)


@pytest.mark.parametrize(
    ("running", "watches", "active_at", "wanted"),
    [
        ({}, {}, 0, None),
        ({OWNER: 990}, {PODS: 940}, 0, None),
        ({OWNER: 0}, {PODS: 998}, 970, None),
        ({OWNER: 800}, {PODS: 998}, 800, "The reconcile of ns/m has been stuck for 200 s."),
        ({}, {PODS: 600, SERVICES: 999}, 999, "The watch of each Pod has not been renewed for 400 s."),
    ],
    ids=["standby", "settled", "requests keep timing out", "stuck reconcile", "dead watch"],
)
def test_liveness_fails_only_when_attempts_have_stopped(running, watches, active_at, wanted):
    assert health.stall(1000, running, watches, active_at) == wanted


@pytest.mark.parametrize(("why", "code"), [(None, 200), ("Stuck.", 503)])
async def test_probes_and_metrics_are_served(why, code):
    app = health.application(lambda: why, lambda: why is None)
    async with TestClient(TestServer(app, host="127.0.0.1")) as client:
        assert [(await client.get(path)).status for path in ("/healthz", "/readyz")] == [code, code]
        text = await (await client.get("/metrics")).text()
    assert 'glowplug_operator_scrapes_total{result="unreachable"}' in text
    assert "_created" not in text
