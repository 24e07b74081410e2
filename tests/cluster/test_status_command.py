"""`glowplug status` through the real API server's pod proxy, and under real RBAC."""

import json
from pathlib import Path

import pytest
import yaml

from tests.cluster.workload import until
from tests.rigs.cluster.engines import simulated
from tests.rigs.engine import GLOWPLUG


def status(cluster, *args):
    """As a kubectl plugin, which kubectl finds on PATH."""
    script = 'PATH=$0:$PATH exec kubectl glowplug "$@"'
    return cluster.run("sh", "-c", script, Path(GLOWPLUG).parent, *args)


def only_pod(cluster, *args):
    [workload] = json.loads(status(cluster, "-o", "json", *args))["workloads"]
    [pod] = workload["pods"]
    return workload["kind"], pod


@pytest.fixture(scope="module")
def shown(cluster, workloads):
    workload = workloads("shown", simulated() | {"drift": {"forSeconds": 0}})
    until(workload.is_ready, "a warm pod")
    workload.fault(workload.pod(), "flush")
    workload.wait("Drifting", "Flushed")
    return workload


def test_api_server_stores_the_subject_of_the_verdict_and_of_no_other_condition(shown):
    subjects = {
        each["type"]: each["subject"] for each in shown.get()["status"]["conditions"] if "subject" in each
    }
    assert subjects == {"Drifting": {"pod": shown.pod()["metadata"]["name"], "engine": 0, "rank": 0}}


def test_status_shows_what_the_agent_has_measured(cluster, shown):
    kind, pod = only_pod(cluster, "shown")
    assert (kind, pod["phase"], pod["drift"]["reason"]) == ("VLLMDeployment", "Warm", "Flushed")
    assert pod["agent"]["podUid"] == shown.pod()["metadata"]["uid"]
    assert pod["agent"]["workers"][0]["history"]
    assert "<svg" in status(cluster, "status", "-A", "--html", "-")


def test_a_user_who_may_not_proxy_gets_the_verdict_and_a_note(cluster, shown, tmp_path):
    for command in (
        "create serviceaccount viewer",
        "create role viewer --verb list --resource pods,vllmdeployments.glowplug.dev",
        "create rolebinding viewer --role viewer --serviceaccount default:viewer",
    ):
        cluster.kubectl(*command.split())
    config = yaml.safe_load(cluster.kubectl("config", "view", "--minify", "--flatten"))
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "viewer").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    text = " ".join(status(cluster, "shown", "--kubeconfig", tmp_path / "config").split())
    assert "Drift Flushed" in text
    assert "`pods/proxy`" in text
    assert text.count("glowplug repair shown -n default --action Rewarm --pod shown-") == 1
    assert "Warm-up" not in text
