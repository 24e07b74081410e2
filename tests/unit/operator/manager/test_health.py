import json
import logging
import sys

import pytest
from aiohttp.test_utils import TestClient, TestServer

from glowplug_operator.kube.cache import Owner
from glowplug_operator.manager import health
from glowplug_operator.telemetry import logs

TURN, PODS, SERVICES = Owner("ns", "m"), ("Pod", None), ("Service", None)


@pytest.mark.parametrize(
    ("turns", "watches", "active_at", "wanted"),
    [
        ({}, {}, 0, None),
        ({TURN: 990}, {PODS: 940}, 0, None),
        ({TURN: 0}, {PODS: 998}, 970, None),
        ({TURN: 800}, {PODS: 998}, 800, "The turn of ns/m has been stuck for 200 s."),
        ({}, {PODS: 600, SERVICES: 999}, 999, "The watch of each Pod has not been renewed for 400 s."),
    ],
    ids=["standby", "settled", "requests keep timing out", "stuck turn", "dead watch"],
)
def test_liveness_fails_only_when_attempts_have_stopped(turns, watches, active_at, wanted):
    assert health.stall(1000, turns, watches, active_at) == wanted


@pytest.mark.parametrize(("why", "code"), [(None, 200), ("Stuck.", 503)])
async def test_probes_and_metrics_are_served(why, code):
    app = health.application(lambda: why, lambda: why is None)
    async with TestClient(TestServer(app, host="127.0.0.1")) as client:
        assert [(await client.get(path)).status for path in ("/healthz", "/readyz")] == [code, code]
        text = await (await client.get("/metrics")).text()
    assert 'glowplug_operator_scrapes_total{result="unreachable"}' in text
    assert "_created" not in text


def record(text, error=None):
    return logging.LogRecord("glowplug_operator", logging.WARNING, "", 0, "Pod says %s", (text,), error)


@pytest.mark.parametrize("formatter", [logs.Text(), logs.Json()])
def test_text_from_a_pod_stays_on_one_bounded_line(formatter):
    line = formatter.format(record("a\nERROR forged\x1b[2J\u2028 %s" + "x" * 100_000))
    assert line.isprintable()
    assert "a\\nERROR forged" in line
    assert len(line) < logs.MAX_MESSAGE + 200


def test_json_line_names_the_resource_and_holds_the_traceback():
    token = logs.RESOURCE.set(("ns", "m"))
    try:
        raise KeyError("bug")
    except KeyError:
        line = json.loads(logs.Json().format(record("hi", sys.exc_info())))
    finally:
        logs.RESOURCE.reset(token)
    assert {
        "level": "warning",
        "message": "Pod says hi",
        "namespace": "ns",
        "deployment": "m",
    }.items() <= line.items()
    assert line["exception"].endswith("KeyError: 'bug'")
