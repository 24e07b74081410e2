import json
import logging
import sys

import pytest

from glowplug_operator.telemetry import logs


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


def test_kopfs_repeated_message_is_logged_once_a_minute_and_any_other_every_time():
    throttle = logs._OncePerMinute()

    def passes(second, text, name="kopf", **more):
        return throttle.filter(logging.makeLogRecord({"name": name, "msg": text, "created": second, **more}))

    assert [at for at in range(0, 130, 2) if passes(at, f"Try {at} failed: 403")] == [0, 60, 120]
    assert passes(130, "Try 1 failed: no such host")
    assert passes(130, "Try 2 failed: 500")
    assert all(passes(130, f"Try 1 failed: 403 in {namespace}") for namespace in ("team1", "team2"))
    assert all(passes(130, "Handler failed", exc_info=(kind, kind(), None)) for kind in (KeyError, TypeError))
    for name in ("glowplug_operator.controller", "aiohttp.server"):
        assert all(passes(130, "Retrying", name) for _ in range(2))
