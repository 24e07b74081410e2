"""What somebody who was paged needs of `glowplug status`."""

import html
import json
import re

import pytest

from glowplug_agent.api.speed import SpeedReport, Timing
from glowplug_agent.api.status import Load, Phase
from glowplug_operator.api import names
from tests.unit.cli.status.scenes import ROLLBACK, condition, gpu, pod, report, resource
from tests.unit.cli.status.test_command import api as api
from tests.unit.cli.status.test_command import kubeconfig, pods, status, words

RETRY = "glowplug rollback llama -n prod --retry"
REWARM = "glowplug repair llama -n prod --action Rewarm --pod llama-a"


def both():
    """The words of the terminal's report, and of the page."""
    return words(), re.sub(r"<[^>]+>", "", words("--html", "-"))


def workload():
    return json.loads(status("-o", "json").stdout)["workloads"][0]


def test_sick_workloads_and_pods_come_first_in_every_format(api):
    api.lists["pods"] = [pod("alpha-a", "alpha"), pod("llama-a"), pod("llama-b", conditions=[])]
    api.lists["pods"] += [pod("llama-c"), pod("llama-d", conditions=[]), pod("zulu-a", "zulu")]
    stalled = [condition("Stalled", "True", "PodRefused", "No.")]
    api.lists[names.PLURAL] = [resource("alpha"), resource(), resource("zulu", conditions=stalled)]
    api.agents = dict.fromkeys(["alpha-a", "llama-a", "zulu-a"], report())
    api.agents |= {"llama-b": report(phase=Phase.WARMING), "llama-d": report(phase=Phase.FAILED)}
    api.agents["llama-c"] = report(gpu(counts={"device_frees": 1}))
    order = ["llama-c", "llama-d", "llama-b", "llama-a", "zulu-a", "alpha-a"]
    assert list(pods()) == order
    for shown in both():
        assert sorted(order, key=shown.index) == order


def test_a_pod_shows_its_queue_its_kv_cache_and_its_speed_against_the_serving_version(api):
    timings = [Timing(name="prefill", size=2048, seconds=0.0452), Timing(name="batch", size=256, seconds=2.5)]
    speed = SpeedReport(device="H100", timings=timings, slowdowns={"prefill": 104.0, "batch": -3.0})
    load = Load(running=0, waiting=1200, kv_cache_tokens=483_328, kv_cache_usage=0.874)
    api.agents["llama-a"] = report(speed=speed, load=load)
    for shown in both():
        assert re.search("Queue ?0 running, 1,200 waiting", shown)
        assert re.search("KV cache ?483,328 tokens, 87% in use", shown)
        assert "prefill 45 ms (2,048 tokens), batch 2.50 s (256 sequences)" in shown
        assert "prefill 104% slower, batch 3% faster" in shown
    assert pods()["llama-a"]["agent"]["load"]["kvCacheTokens"] == 483_328
    speed.comparison, load.kv_cache_tokens = "Its GPU is another model.", None
    assert "KV cache 87% in use" in words()
    assert "Compared Its GPU is another model." in words()


def test_an_agent_without_those_figures_has_no_such_rows(api):
    api.agents["llama-a"] = report().model_dump_json(exclude={"speed", "load"})
    for shown in both():
        assert not re.search("Queue|Speed|Compared|tokens", shown)


@pytest.mark.parametrize("advice", ["", f" Run `{REWARM}`."])
@pytest.mark.parametrize("agent", [403, report(gpu(counts={"device_frees": 1}))], ids=["unread", "read"])
def test_a_verdict_comes_with_its_command_once(api, agent, advice):
    drifting = condition("Drifting", "True", "Flushed", f"Pod llama-a, engine 0, rank 0: emptied.{advice}")
    api.lists[names.PLURAL], api.agents["llama-a"] = [resource(conditions=[drifting])], agent
    # The verdict's own message leaves the action to the command.
    command = r"glowplug repair llama -n prod (?:--action Rewarm )?--pod llama-a"
    assert [len(re.findall(command, shown)) for shown in both()] == [1, 1]
    assert pods()["llama-a"]["drift"]["command"] == REWARM


@pytest.mark.parametrize("is_advised", [False, True], ids=["alone", "beside the operator's"])
def test_each_command_goes_to_the_cluster_that_was_read(api, tmp_path, monkeypatch, is_advised):
    monkeypatch.chdir(tmp_path)
    kubeconfig(tmp_path / "other", api.url, api.ca_file, name="far away")
    conditions = [
        condition("Drifting", "True", "Flushed", f"Pod llama-a: emptied.{f' Run `{REWARM}`.' * is_advised}"),
        condition("Stalled", "True", "RolledBack", f"Gone back.{f' Run `{RETRY}`.' * is_advised}"),
    ]
    refused = {"text": "Boot", "problem": "Bad."}
    api.lists[names.PLURAL] = [resource(conditions=conditions, rollback=ROLLBACK, repairRequest=refused)]
    api.agents["llama-a"] = report(gpu(counts={"device_frees": 1}))
    for options in ([], ["--html", "-"], ["-o", "json"]):
        shown = html.unescape(words("--context", "far away", "--kubeconfig", "other", *options))
        for command in (REWARM, RETRY, "kubectl annotate vllmd/llama -n prod glowplug.dev/repair-"):
            assert shown.count(f"{command} --context 'far away' --kubeconfig other") == 1


def test_an_injected_pod_is_not_advised_a_command_that_needs_a_resource(api):
    api.lists = {"pods": [pod("llama-a", label=names.WORKLOAD_LABEL)], names.PLURAL: []}
    api.agents["llama-a"] = report(gpu(counts={"device_frees": 1}))
    assert "Drift Flushed" in words()
    assert "glowplug repair" not in words()


@pytest.mark.parametrize(
    ("reason", "message", "serving", "state"),
    [
        ("RollingBack", "Going back.", 1, "Under way"),
        ("RolledBack", "Gone back.", 0, "Under way"),
        ("RolledBack", f"It answered wrongly. Run `{RETRY}`.", 1, "Complete"),
    ],
)
def test_a_rollback_shows_its_state_and_its_cause_and_the_next_command_once(
    api, reason, message, serving, state
):
    conditions = [condition("Ready", "False", reason, message)]
    conditions += [condition("Stalled", str(reason == "RolledBack"), reason, message)]
    api.lists[names.PLURAL] = [resource(conditions=conditions, rollback=ROLLBACK, readyReplicas=serving)]
    for shown in both():
        assert re.search(rf"Rollback\.? {state}, begun .* ago \(WarmupFailed\)", shown)
        assert shown.count("It answered wrongly.") == shown.count(RETRY) == 1
    assert workload()["rollback"]["state"] == ("RolledBack" if state == "Complete" else "RollingBack")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"repairRequest": {"text": "Boot", "problem": "Bad."}}, "repair=Boot was refused. Bad."),
        ({"rollbackRequest": {"text": "Undo", "problem": "Bad."}}, "rollback=Undo was refused. Bad."),
        (
            {"repairRequest": {"text": "Restart", "pods": ["a"], "waiting": "New."}},
            "repair=Restart waits. New.",
        ),
        (
            {"repairRequest": {"text": "Restart", "pods": ["a"]}},
            "repair=Restart waits. Of an older operator.",
        ),
        ({"repairRequest": {"text": "Restart"}, "rollbackRequest": {"text": "Retry"}}, None),
    ],
)
def test_a_request_that_is_refused_or_held_says_why(api, fields, shown):
    held = condition("Repairing", "False", "LastReadyPod", "Of an older operator.")
    api.lists[names.PLURAL] = [resource(conditions=[held], **fields)]
    assert len(workload()["requests"]) == bool(shown)
    for text in both():
        assert shown in text if shown else "glowplug.dev/" not in text
