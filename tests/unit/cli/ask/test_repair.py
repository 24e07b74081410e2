"""`glowplug repair` against the real reconciler, in the simulated cluster."""

import asyncio
import os
import re
import signal

import pytest

from glowplug_cli.ask import follow
from glowplug_operator.api import names
from tests.unit.cli.status.scenes import pod
from tests.unit.cli.status.test_command import kubeconfig

WITHDRAW = "`kubectl annotate vllmd/m -n ns glowplug.dev/repair-`"


@pytest.mark.parametrize(
    ("faults", "replicas", "options", "results", "pods"),
    [
        (["", "flush"], 2, "", ["Rewarm"], ["m-2"]),
        (["", "leak"], 2, "", ["Restart"], ["m-2"]),
        (["flush", "leak"], 3, "", ["Restart"], ["m-2"]),
        (["leak"], 1, "", ["Replace"], ["m-1"]),
        (["", "flush"], 2, "--action restart", ["Restart"], ["m-2"]),
        (["leak", "flush"], 2, "--pod m-2", ["Rewarm"], ["m-2"]),
        (["leak"], 2, "--pod m-2", ["Rewarm"], ["m-2"]),
        ([], 2, "", ["Rewarm"] * 2, ["m-1", "m-2"]),
        ([], 1, "--action Replace", ["Replace"], ["m-1"]),
        ([], 2, "--action Restart", ["Restart"] * 2, ["m-1", "m-2"]),
    ],
)
def test_what_is_left_out_is_the_drifting_pod_and_the_mildest_repair(
    api, faults, replicas, options, results, pods
):
    world = api.start(*faults, replicas=replicas)
    result = api.run(f"repair m {options}")
    assert result.exit_code == 0, result.output
    assert world.results == [f"{action} Succeeded" for action in results]
    assert [repair.pod for repair in world.status.repairs] == pods
    assert results[0] in result.stdout.splitlines()[0]


def test_each_step_and_the_result_are_printed_once(api):
    api.start("leak", "flush")
    lines = api.run("repair m").stdout.splitlines()
    assert lines[0].startswith("Pod m-1 drifts (Leaking). A Rewarm cannot help")
    assert lines[0].endswith("other drifting pods: m-2.")
    steps = [re.match(r"Restart of pod m-1: (\w+)", line)[1] for line in lines[2:-1]]
    assert steps == ["Ordering", "Working", "Checking", "Succeeded"]
    assert lines[-1] == "Repaired 1 pod of ns/m."


def test_nothing_is_asked_of_a_resource_with_no_ready_pod(api):
    world = api.start(replicas=1)
    world.alive[0].set_ready(False)
    asyncio.run(world.run(5))
    result = api.run("repair m")
    assert (result.exit_code, "ns/m has no Ready pod" in result.stderr, api.patches) == (1, True, [])


def test_the_same_command_asks_again_and_outlasts_the_ten_records_that_the_status_keeps(api):
    world = api.start(replicas=11)
    assert api.run("repair m --all").stdout.endswith("Repaired 11 pods of ns/m.\n")
    for _ in range(2):
        assert api.run("repair m --pod m-1").stdout.count("Succeeded") == 1
    assert len(world.done) == 13


def test_a_replace_that_falls_back_to_a_restart_succeeds(api):
    world = api.start(gpus=2)
    result = api.run("repair m --action Replace --pod m-1")
    assert (result.exit_code, world.results) == (0, ["Replace Failed", "Restart Succeeded"])
    assert "no room for one more pod" in result.stdout
    assert "Restart of pod m-1, in place of the Replace: Succeeded" in result.stdout


def test_a_failure_names_the_pods_that_were_left_and_the_next_command_is_stronger(api):
    world = api.start("flush pin")
    result = api.run("repair m --all")
    assert (result.exit_code, world.results) == (1, ["Rewarm Failed"])
    assert "`glowplug repair m -n ns --action Restart --pod m-1`" in result.stderr
    assert "Not repaired: m-2." in result.stderr
    assert "Its last Rewarm failed" in api.run("repair m").stdout
    assert world.results[-1] == "Restart Succeeded"


def test_one_failure_fails_the_command_although_the_other_pods_are_repaired(api):
    world = api.start("leak")
    result = api.run("repair m --all")
    assert (result.exit_code, world.results) == (1, ["Rewarm Failed", "Rewarm Succeeded"])


def test_a_cancelled_repair_fails_with_the_reason(api):
    world = api.start("deaf")
    api.after[3] = lambda: world.edit(paused=True)
    result = api.run("repair m --pod m-1")
    assert (result.exit_code, result.stderr) == (
        1,
        "Error: The Rewarm of pod m-1 was cancelled. spec.paused is true.\n",
    )


def test_a_held_request_says_why_once_and_goes_on_when_it_may(api):
    world = api.start(replicas=1)
    api.after[5] = lambda: world.edit(replicas=2)
    result = api.run("repair m --action Restart")
    assert result.exit_code == 0
    assert result.stdout.count("It is the last Ready pod") == 1
    assert result.stdout.count("`glowplug repair m -n ns --action Replace --pod m-1`") == 1


def test_a_pod_that_leaves_before_its_turn_is_not_called_repaired(api):
    world = api.start()
    world.forbids_evictions = True
    api.after[3] = lambda: world.remove(world.replicas[:1], 1)
    result = api.run("repair m --action Restart --pod m-1")
    assert (result.exit_code, "Not repaired: m-1. A pod left" in result.stderr) == (1, True)


def test_an_earlier_requests_repair_and_its_fallback_are_not_taken_for_this_ones(api):
    world = api.start(gpus=2)
    world.annotate(names.REPAIR_ANNOTATION, "Replace")
    asyncio.run(world.run(10))
    result = api.run("repair m --action Rewarm --pod m-2")
    assert world.results == ["Replace Failed", "Restart Succeeded", "Rewarm Succeeded"]
    assert "This replaces Replace, which had 1 pod to go." in result.stdout
    assert re.search(r"Waiting\. .*Replace of pod m-1", result.stdout)
    assert result.stdout.endswith("Repaired 1 pod of ns/m.\n")


@pytest.mark.parametrize("read", [1, 3])
@pytest.mark.parametrize(
    ("other", "words"), [("Rewarm@2", "Another request, Rewarm@2,"), (None, "withdrawn")]
)
def test_a_request_that_is_replaced_or_removed_fails(api, read, other, words):
    world = api.start()
    api.after[read] = lambda: world.annotate(names.REPAIR_ANNOTATION, other)
    result = api.run("repair m --action Restart --all")
    assert (result.exit_code, words in result.stderr) == (1, True)
    assert ("The Restart of pod m-1 goes on. Not repaired: m-2." in result.stderr) == (read == 3)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("repair n", "Namespace ns has no VLLMDeployment named n. It has m."),
        ("repair m -n other", "Try -n, or `glowplug status -A`"),
        ("repair m --pod m-9", "Give --pod one of: m-1, m-2."),
        ("repair m-2 --context here", "Run `glowplug repair m -n ns --pod m-2 --context here`."),
        ("repair own", "`kubectl delete pod POD -n ns`"),
        ("rollback own-0", "`kubectl rollout undo deployment/own -n ns`"),
    ],
)
def test_a_wrong_name_gets_the_remedy_and_changes_nothing(api, line, words):
    api.start()
    api.other_pods = [pod("own-0", "own", "ns", names.WORKLOAD_LABEL)]
    result = api.run(line)
    assert (result.exit_code, result.stderr.count("\n"), api.patches) == (1, 1, [])
    assert words in result.stderr


@pytest.mark.parametrize("verb", ["get", "patch"])
def test_a_missing_right_is_named(api, verb):
    api.start()
    api.forbidden = {verb.upper()}
    assert f"Ask for the right to `{verb}` vllmdeployments in ns" in api.run("repair m --all").stderr


@pytest.mark.parametrize("forbidden", ["pods", "status"])
def test_the_operators_verdict_is_enough_without_the_right_to_read_pods_or_agents(api, forbidden):
    world = api.start("", "leak")
    asyncio.run(world.run(80))
    api.forbidden = {forbidden}
    assert api.run("repair m").exit_code == 0
    assert world.done == [("Restart", "m-2")]


def test_the_operators_refusal_is_the_error(api):
    api.start()
    api.forbidden = {"pods"}
    result = api.run("repair m --pod m-9")
    assert (result.exit_code, "refused the request. The resource has no pod called m-9" in result.stderr) == (
        1,
        True,
    )


def test_an_operator_that_does_not_answer_is_not_waited_for(api, monkeypatch):
    monkeypatch.setattr(follow, "ANSWER_SECONDS", 0)
    api.start()
    api.has_operator = False
    result = api.run("repair m --all")
    assert result.exit_code == 1
    assert "Check that it runs and watches namespace ns" in result.stderr
    assert WITHDRAW in result.stderr


def test_nothing_is_asked_while_the_crd_cannot_keep_the_answer(api):
    world = api.start()
    world.pruned = ("repairs", "repairRequest")
    del world.objects[names.KIND]["status"]["repairs"]
    # The operator finds out with its next write, which the first request causes.
    for _ in range(2):
        result = api.run("repair m --all")
        assert (result.exit_code, "apply this release's crds/" in result.stderr, len(api.patches)) == (
            1,
            True,
            1,
        )


def test_passing_errors_and_an_expired_token_are_survived(api, tmp_path):
    def rotate():
        api.token = "fresh"
        kubeconfig(tmp_path / "config", api.url, user={"token": "fresh"}, namespace="ns")

    api.start()
    api.after = {1: lambda: 500, 2: lambda: 429, 4: lambda: 404, 6: rotate}
    result = api.run("repair m --action Restart --pod m-1")
    assert (result.exit_code, result.stderr.count("etcd is away")) == (0, 1)


@pytest.mark.parametrize(("code", "outage", "words"), [(404, 60, "ns/m was deleted."), (503, 0, WITHDRAW)])
def test_a_lasting_error_ends_the_command(api, monkeypatch, code, outage, words):
    monkeypatch.setattr(follow, "OUTAGE_SECONDS", outage)
    api.start()
    api.after = dict.fromkeys(range(2, 9), lambda: code)
    result = api.run("repair m --all")
    assert (result.exit_code, words in result.stderr) == (1, True)


@pytest.fixture
def terminal():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("options", "code"), [("--no-wait", 0), ("--timeout 0.05s", 1), ("", 130)])
def test_the_request_outlives_the_command(api, terminal, monkeypatch, options, code):
    monkeypatch.setattr(follow, "POLL_SECONDS", 0.01)
    world = api.start(replicas=1)
    if not options:
        api.after[2] = lambda: os.kill(os.getpid(), signal.SIGINT)
    result = api.run(f"repair m --action Restart {options}")
    assert (result.exit_code, WITHDRAW in result.stderr) == (code, code != 0)
    assert world.objects[names.KIND]["metadata"]["annotations"][names.REPAIR_ANNOTATION].startswith(
        "Restart@"
    )
