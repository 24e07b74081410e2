"""`glowplug repair` and `glowplug rollback` for a resource whose replicas are groups of pods."""

import copy

import pytest
from aiohttp import web

from glowplug_operator.api import names
from tests.unit.cli.status.scenes import ROLLBACK, condition, gpu, group, group_reports, resource
from tests.unit.cli.status.test_command import kubeconfig
from tests.unit.cli.status.test_groups import FLUSHED, REPAIR


class Script:
    """An API server with one group. Each read after a request gives the next of `statuses`."""

    def __init__(self):
        self.resource = resource(spec={"nodes": 2}, readyReplicas=1, releases=[])
        self.pods, self.agents = group(), group_reports("llama-0", gpu(), FLUSHED)
        self.statuses, self.asked = [], None

    async def __call__(self, request):
        *_, parent, _, last = request.path.split("/")
        if last == "pods":
            return web.json_response({"items": self.pods}, status=200 if self.pods else 403)
        if last == "status":
            return web.Response(text=self.agents[parent.partition(":")[0]].model_dump_json())
        if request.method == "PATCH":
            self.resource["metadata"] |= (await request.json())["metadata"]
            [self.asked] = self.resource["metadata"]["annotations"].values()
        elif self.asked:
            status = copy.deepcopy(self.statuses.pop(0))
            is_repair = names.REPAIR_ANNOTATION in self.resource["metadata"]["annotations"]
            status.setdefault("repairRequest" if is_repair else "rollbackRequest", {})["text"] = self.asked
            self.resource["status"] = status
        return web.json_response(self.resource)


@pytest.fixture
def script(api, serve, tmp_path, monkeypatch):
    script = Script()
    monkeypatch.setenv("KUBECONFIG", kubeconfig(tmp_path / "group", serve(script)))
    return script


@pytest.mark.parametrize("options", ["", "--pod llama-0", "--pod llama-0-1"])
def test_a_workers_repair_is_asked_of_its_leader(api, script, options):
    result = api.run(f"repair llama --no-wait {options}")
    assert script.asked.startswith("Rewarm/llama-0@")
    assert result.stdout.startswith("Pod llama-0-1 drifts (Flushed).")


@pytest.mark.parametrize("options", ["", "--pod llama-0-1"])
def test_the_only_group_gets_a_restart_and_no_replace_even_if_its_pods_cannot_be_listed(api, script, options):
    shown = condition("Drifting", "True", "Leaking", "It leaks.") | {"subject": {"pod": "llama-0-1"}}
    script.pods, script.resource["status"]["conditions"] = [], [shown]
    assert "Replace" not in api.run(f"repair llama --no-wait {options}").stdout
    assert script.asked.startswith("Restart/llama-0@")


@pytest.mark.parametrize("options", ["", "--all", "--pod llama-0"])
def test_a_replace_is_refused_before_it_is_asked(api, script, options):
    result = api.run(f"repair llama --action Replace {options}")
    assert (result.exit_code, script.asked) == (1, None)
    assert "cannot be replaced. Use --action Restart" in result.stderr


def test_ready_workers_do_not_make_a_group_ready(api, script):
    script.pods[0]["status"]["conditions"] = []
    script.agents = group_reports("llama-0", gpu(), gpu(rank=1))
    assert "has no Ready group" in api.run("repair llama").stderr


def test_a_restart_is_followed_from_its_wait_until_the_group_is_made_again(api, script):
    held = condition("Repairing", "False", "LastReadyPod", "It is the last Ready group.")
    remade = REPAIR | {"replacement": "llama-0", "step": "Checking"}
    script.statuses = [
        {"repairRequest": {"pods": ["llama-0"]}, "conditions": [held]},
        *({"repairs": [each]} for each in (REPAIR, remade, remade | {"state": "Succeeded"})),
    ]
    result = api.run("repair llama --action Restart --pod llama-0-1")
    assert (result.exit_code, "Replace" in result.output) == (0, False)
    assert "Waiting. It is the last Ready group." in result.stdout
    assert result.stdout.splitlines()[-2:] == [
        "Restart of group llama-0: Succeeded after 0 s. Its pods were made again.",
        "Repaired 1 group of prod/llama.",
    ]


def test_a_failed_rewarm_of_the_only_group_leads_to_a_restart(api, script):
    script.statuses = [{"readyReplicas": 1, "repairs": [REPAIR | {"action": "Rewarm", "state": "Failed"}]}]
    assert "--action Restart --pod llama-0`" in api.run("repair llama").stderr


def test_a_rollback_counts_groups(api, script):
    stalled = [condition("Stalled", "True", "RolledBack", "It was.")]
    script.statuses = [{"rollback": ROLLBACK, "conditions": stalled, "readyReplicas": n} for n in (0, 1)]
    result = api.run("rollback llama")
    assert (result.exit_code, "Serving: 1 of 1 wanted." in result.stdout) == (0, True)
