"""`glowplug status` shows a group of pods as one replica."""

import re

import pytest

from glowplug_agent.api.status import Phase, Receipt
from glowplug_operator.api import names
from tests.unit.cli.status.scenes import condition, gpu, group, group_reports, report, resource
from tests.unit.cli.status.test_command import api as api
from tests.unit.cli.status.test_command import pods, words
from tests.unit.cli.status.test_on_call import both

FLUSHED = gpu(rank=1, counts={"device_frees": 1})
REPAIR = {"id": "1", "action": "Restart", "pod": "llama-0", "podUid": "gone", "cause": "Requested"}
REPAIR |= {"boot": "first", "state": "Running", "step": "Working"}
REPAIR |= dict.fromkeys(("startedAt", "changedAt"), "2026-01-01T00:00:00Z")


def start(api, remote=None, **fields):
    """One group. `remote` is its worker's rank, and `fields` are of its leader's report."""
    api.lists = {"pods": group(), names.PLURAL: [resource(spec={"nodes": 2})]}
    api.agents = group_reports("llama-0", gpu(), remote or gpu(rank=1), **fields)


def test_a_group_counts_once_and_each_rank_is_under_its_own_pod(api):
    start(api)
    for shown in both():
        assert "1 of 1 group ready" in shown
        assert re.findall(r"rank \d|worker of [-\w]+", shown) == ["rank 0", "worker of llama-0", "rank 1"]
        assert not re.search("Observing|wanted|cold", shown)
    assert [
        (
            name,
            pod["leader"],
            pod["phase"],
            pod["drift"]["reason"],
            [each["rank"] for each in pod["agent"]["workers"]],
        )
        for name, pod in pods().items()
    ] == [("llama-0", None, "Warm", "Steady", [0]), ("llama-0-1", "llama-0", "Worker", "Steady", [1])]


def test_a_group_is_ready_only_if_its_leader_is(api):
    start(api, phase=Phase.WARMING, ready=False)
    api.lists["pods"][0]["status"]["conditions"] = []
    assert "0 of 1 group ready" in words()
    assert pods()["llama-0-1"]["drift"] is None


def test_a_worker_that_has_not_started_is_not_said_to_serve_cold(api):
    start(api)
    api.agents["llama-0-1"] = report(phase=Phase.STARTING, ready=False, engine=None)
    assert not re.search("serving cold|gets requests", words())


def test_a_workers_verdict_is_its_own_and_its_repair_is_its_leaders(api):
    start(api, FLUSHED)
    assert [pod["drift"]["reason"] for pod in pods().values()] == ["Steady", "Flushed"]
    for shown in both():
        assert re.findall(r"--action \w+ --pod [-\w]+", shown) == ["--action Rewarm --pod llama-0"]


def test_a_workers_verdict_needs_only_its_leaders_agent(api):
    start(api, FLUSHED)
    api.agents["llama-0-1"] = 502
    assert pods()["llama-0-1"]["drift"]["reason"] == "Flushed"


def test_with_no_report_of_the_leader_a_worker_has_the_operators_verdict(api):
    start(api)
    api.agents["llama-0"] = 502
    shown = condition("Drifting", "True", "Leaking", "It leaks.") | {"subject": {"pod": "llama-0-1"}}
    api.lists[names.PLURAL][0]["status"]["conditions"] = [shown]
    assert pods()["llama-0-1"]["drift"]["command"].endswith("--action Restart --pod llama-0")


def test_a_groups_rewarm_is_not_taken_for_a_flush(api):
    start(api, FLUSHED, order=Receipt(id="1", boot="first", action="Rewarm", state="Running"))
    assert "Flushed" not in words()


def test_a_restart_shows_on_the_leader_that_it_made_again_and_no_other_is_advised(api):
    start(api, FLUSHED)
    api.lists[names.PLURAL][0]["status"]["repairs"] = [REPAIR]
    assert "Restart (Requested) running" in words()
    assert "glowplug repair" not in words()


def test_a_workers_late_compile_is_shown_once_with_its_remedy(api):
    start(api, gpu(rank=1, late_compile_count=1))
    assert words().count("since Ready") == 1
    assert re.search("worker of llama-0.*since Ready on rank 1.*warmup.requests", words())


def test_the_sickest_group_comes_first_with_its_workers_in_order(api):
    api.lists = {"pods": group(0) + group(1, size=11), names.PLURAL: [resource(spec={"nodes": 11})]}
    api.agents = group_reports("llama-0", gpu(), gpu(rank=1))
    api.agents |= group_reports(
        "llama-1", *(gpu(rank=at, counts={"device_frees": at // 10}) for at in range(11))
    )
    assert list(pods()) == ["llama-1", *(f"llama-1-{at}" for at in range(1, 11)), "llama-0", "llama-0-1"]


@pytest.mark.parametrize("name", ["llama-0", "llama-0-1"])
def test_a_pods_name_picks_its_whole_group(api, name):
    start(api)
    api.lists["pods"] += group(1)
    assert list(pods(name)) == ["llama-0", "llama-0-1"]


@pytest.mark.parametrize("phase", [Phase.OBSERVING, Phase.WARM])
def test_an_injected_worker_that_does_not_join_keeps_its_own_phase_and_verdict(api, phase):
    api.lists = {"pods": group(label=names.WORKLOAD_LABEL), names.PLURAL: []}
    api.agents = {"llama-0": report(), "llama-0-1": report(FLUSHED, phase=phase, ready=True)}
    assert "1 of 1 group ready" in words()
    worker = pods()["llama-0-1"]
    assert (worker["phase"], worker["drift"]["reason"], worker["drift"]["command"]) == (
        phase,
        "Flushed",
        None,
    )


def test_injected_servers_whose_leader_has_no_agent_count_as_pods(api):
    api.lists = {"pods": group(size=3, label=names.WORKLOAD_LABEL)[1:], names.PLURAL: []}
    api.agents = dict.fromkeys(["llama-0-1", "llama-0-2"], report())
    assert "2 of 2 pods ready" in words()
