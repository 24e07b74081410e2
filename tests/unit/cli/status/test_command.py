"""Against a stand-in for the API server and its pod proxy."""

import asyncio
import json
import os
import re
import sys
from html.parser import HTMLParser

import pytest
from aiohttp import web
from click.testing import CliRunner

from glowplug_agent.api.status import Caches, Phase, Point, Receipt
from glowplug_cli.main import main
from glowplug_cli.status import figures, page, reader, text
from glowplug_operator.api import names
from tests.rigs.engine import free_port
from tests.unit.cli.status.scenes import GIB, condition, gpu, pod, report, resource
from tests.unit.monitoring.statuses import from_a_sibling

TOKEN = "t-0123456789"
EVIL = '\x1b[2J\x1b]0;x\x07\x9b\u202e[/b]:smile:"><script>alert(1)</script>'


class Api:
    """It gives one item a page. An agent is a report, a status code, a body, or None if it hangs."""

    def __init__(self):
        self.lists = {"pods": [pod("llama-a")], names.PLURAL: [resource()]}
        self.agents, self.requests = {"llama-a": report()}, []

    async def __call__(self, request):
        self.requests.append((request.method, request.path))
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return web.json_response({"message": "Unauthorized"}, status=401)
        if proxied := re.search(r"/pods/(.+):9480/proxy/status$", request.path):
            assert dict(request.query) == {"history": "1", "load": "1"}
            agent = self.agents[proxied[1]]
            if agent is None:
                await asyncio.Event().wait()
            if isinstance(agent, int):
                return web.Response(status=agent, headers={"Location": "/elsewhere"})
            return web.Response(text=agent if isinstance(agent, str) else agent.model_dump_json())
        namespace, plural = re.search(r"(?:/namespaces/([^/]+))?/(\w+)$", request.path).groups()
        if isinstance(items := self.lists[plural], int):
            return web.json_response({"message": f"{plural} is forbidden"}, status=items)
        label, at = request.query.get("labelSelector"), int(request.query.get("continue", 0))
        items = [each for each in items if namespace in (None, each["metadata"]["namespace"])]
        items = [each for each in items if not label or label in each["metadata"]["labels"]]
        more = {"continue": str(at + 1)} if at + 1 < len(items) else {}
        return web.json_response({"metadata": more, "items": items[at : at + 1]})


def kubeconfig(path, url, ca_file=None, name="here", user=None, namespace="prod"):
    cluster = {"server": url} | ({"certificate-authority": ca_file} if ca_file else {})
    config = {
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user or {"token": TOKEN}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
    }
    path.write_text(json.dumps(config))
    return str(path)


@pytest.fixture
def api(serve, certificate, tmp_path, monkeypatch):
    api, (tls, ca_file) = Api(), certificate
    api.url, api.ca_file = serve(api, tls), ca_file
    monkeypatch.setenv("KUBECONFIG", kubeconfig(tmp_path / "config", api.url, ca_file))
    for name in ("KUBERNETES_SERVICE_HOST", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return api


def status(*args, charset="utf-8", **env):
    return CliRunner(charset).invoke(
        main, ["status", *args], env={"COLUMNS": "80", "GLOWPLUG_TRACEBACK": "1", **env}
    )


def words(*args):
    result = status(*args)
    assert result.exit_code == 0, result.exception
    return " ".join(result.stdout.split())


def pods(*args):
    workloads = json.loads(status("-o", "json", *args).stdout)["workloads"]
    return {each["name"]: each for workload in workloads for each in workload["pods"]}


def test_a_pod_shows_its_phase_warm_up_memory_verdict_repair_and_suggestion(api):
    order = Receipt(id="1", boot="first", action="Rewarm", state="Succeeded")
    api.agents["llama-a"] = report(gpu(kv=20), order=order)
    shown = words()
    for part in (
        "prod/llama VLLMDeployment, acme/llama, 1 of 1 pod ready llama-a Warm ready",
        "Warm-up 2.6 s, 6 requests, 0 compiles. Steps: 2 passed. full-batch Passed 2.5 s",
        "cuda:0: 39.2 GiB of 80.0 GiB in use",
        "K KV cache 20.0 GiB",
        "Reserved 18.2 GiB, at its baseline ▅▅▅",
        "Drift Steady Repair Rewarm succeeded.",
        "--kv-cache-memory-bytes=60928M",
    ):
        assert part in shown
    assert "chat" not in shown
    assert "chat Passed" in words("-o", "wide")
    assert {method for method, _ in api.requests} == {"GET"}


def test_every_format_says_where_the_caches_came_from(api):
    api.agents["llama-a"] = report(caches=from_a_sibling())
    assert "Caches Sibling, 58 MiB, fetched in 0.8 s" in words()
    assert "<h4>Caches</h4><p>Sibling, 58 MiB, fetched in 0.8 s" in words("--html", "-")
    assert pods()["llama-a"]["agent"]["caches"]["savedSeconds"] == 71


def test_namespaces_and_names_select_as_in_kubectl(api):
    api.lists["pods"] += [pod("llama-b"), pod("own-0", "own", "lab", names.WORKLOAD_LABEL)]
    api.lists["pods"] += [pod("llama-evicted", phase="Failed")]
    api.agents |= {"llama-b": report(), "own-0": report(phase=Phase.OBSERVING, ready=True)}
    assert list(pods()) == list(pods("llama")) == ["llama-a", "llama-b"]
    assert list(pods("-n", "lab")) == list(pods("own", "-A")) == ["own-0"]
    assert list(pods("-A")) == ["own-0", "llama-a", "llama-b"]
    assert list(pods("llama-b")) == ["llama-b"]
    assert "lab/own Injected, m, 1 of 1 pod ready own-0 Observing" in words("-A")
    assert words("-n", "empty") == "No VLLMDeployment and no injected pod in namespace empty. Try -n or -A."
    assert (status("own").exit_code, status("own").stdout) == (1, "")


def test_of_several_kubeconfigs_the_first_names_the_context(api, tmp_path):
    other = kubeconfig(tmp_path / "other", api.url, api.ca_file, "there", namespace="lab")
    both = os.environ["KUBECONFIG"] + os.pathsep + other
    for args, wanted in (([], ("here", "prod")), (["--context", "there"], ("there", "lab"))):
        found = json.loads(status("-o", "json", *args, KUBECONFIG=both).stdout)
        assert (found["context"], found["namespace"]) == wanted


def test_the_verdict_is_by_the_resources_own_threshold(api):
    grown = {"large_segments": 9, "reserved_bytes": int(19.25 * GIB)}
    api.agents["llama-a"] = report(gpu(counts=grown))
    api.lists[names.PLURAL] = [resource(conditions=[condition("Drifting", "False", "Steady", "")])]
    assert re.search("Drift Fragmenting. Engine 0, rank 0: .* has not reported it yet", words())
    api.lists[names.PLURAL] = [resource(spec={"drift": {"maxGrowth": "2Gi"}})]
    assert pods()["llama-a"]["drift"]["reason"] == "Steady"


def test_without_the_right_to_proxy_the_resources_status_is_still_shown(api):
    when = dict.fromkeys(("startedAt", "changedAt"), "2026-01-01T00:00:00Z")
    repair = {"id": "1", "action": "Replace", "cause": "Leaking", "pod": "old", "podUid": "x", "boot": "b"}
    repair |= {"replacement": "llama-a", "state": "Succeeded", "step": "Checking"} | when
    drifting = condition("Drifting", "True", "Flushed", "Pod llama-a, engine 0, rank 0: emptied.")
    api.lists = {"pods": [pod("llama-a"), pod("llama-ab")]}
    api.lists[names.PLURAL] = [resource(conditions=[drifting], repairs=[repair])]
    api.agents = {"llama-a": 403, "llama-ab": 403}
    shown = words()
    assert shown.count("Drift Flushed") == shown.count("Repair Replace (Leaking) succeeded") == 1
    assert shown.count("`pods/proxy`") == 1


@pytest.mark.parametrize(("code", "notes"), [(404, 0), (403, 1)])
def test_pods_are_shown_where_resources_cannot_be_listed(api, code, notes):
    api.lists[names.PLURAL] = code
    assert (words().count("Note:"), pods()["llama-a"]["phase"]) == (notes, "Warm")


def test_ready_pod_whose_warm_up_failed_is_not_called_warm_whatever_the_resource_says(api):
    api.lists[names.PLURAL] = [resource(conditions=[condition("Ready", "True", "Warm", "")])]
    api.agents["llama-a"] = report(phase=Phase.FAILED, ready=False, message="It failed.")
    shown = words()
    assert "1 serving cold, 1 of 1 pod ready Warning A pod whose warm-up failed is Ready" in shown
    assert "State It failed. Kubernetes counts the pod as Ready all the same" in shown


def test_injected_workload_whose_pods_are_evicted_says_why(api):
    injected = {"owner": "mine", "label": names.WORKLOAD_LABEL}
    why = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. "
    api.lists["pods"] += [
        pod("mine-a", **injected, phase="Failed", reason="Evicted", message=why),
        pod("mine-b", **injected, podIP=None, conditions=[]),
        pod("gone-a", "gone", phase="Failed", reason="Evicted", message=why),
    ]
    assert list(pods()) == ["mine-b", "llama-a"]
    shown = words()
    assert f"Warning Pod mine-a was evicted: {why}" in shown
    assert "limit in the pod template" in shown
    assert "gone" not in shown


def test_a_pod_that_is_stuck_says_why(api):
    no_node = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "No GPU."}
    pulling = {"name": "vllm", "state": {"waiting": {"reason": "ImagePullBackOff", "message": "No image."}}}
    api.lists["pods"] = [pod("a", podIP=None, conditions=[no_node]), pod("b", containerStatuses=[pulling])]
    api.lists["pods"] += [pod("c")]
    api.lists["pods"][2]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    api.agents = {"b": report(phase=Phase.STARTING), "c": report(phase=Phase.DRAINING)}
    assert [each["phase"] for each in pods().values()] == ["Unschedulable", "ImagePullBackOff", "Draining"]
    stalled = [
        condition("Stalled", "True", "NoNode", "Add one."),
        condition("Ready", "False", "NoNode", "Add one."),
    ]
    api.lists[names.PLURAL] = [resource(conditions=stalled)]
    assert "ready, 1 wanted Stalled NoNode. Add one. a Unschedulable" in words()


@pytest.mark.parametrize(
    "answer",
    [
        503,
        302,
        "<html>",
        "[" * 100_000,
        " " * (2 << 20),
        report(version=2),
        report(pod_uid="another"),
        report().model_dump_json().replace('"seconds":2.5', '"seconds":NaN'),
        report().model_dump_json().replace('"largestBatch":1024', '"largestBatch":' + "9" * 400),
    ],
    ids=range(9),
)
def test_one_bad_agent_does_not_spoil_the_rest(api, answer):
    api.lists["pods"].append(pod("llama-b"))
    api.agents["llama-b"] = answer
    found = pods()
    assert (found["llama-a"]["phase"], found["llama-b"]["phase"]) == ("Warm", "Running")
    assert found["llama-b"]["message"]
    assert not any("elsewhere" in path for _, path in api.requests)


def test_an_agent_that_names_no_pod_is_shown(api):
    api.agents["llama-a"] = report(pod_uid=None)
    assert pods()["llama-a"]["phase"] == "Warm"


def test_the_environments_proxy_is_not_used_for_a_local_api_server(api):
    proxy = f"http://127.0.0.1:{free_port()}"
    assert status(HTTPS_PROXY=proxy, https_proxy=proxy, NO_PROXY=None, no_proxy=None).exit_code == 0


def test_behind_a_firewall_not_every_agent_is_waited_for(api, monkeypatch):
    monkeypatch.setattr(reader, "AGENT_SECONDS", 0.1)
    monkeypatch.setattr(reader, "MAX_IN_FLIGHT", 2)
    api.lists["pods"], api.agents = [pod(name) for name in "abcdef"], dict.fromkeys("abcdef")
    messages = [each["message"] for each in pods().values()]
    assert "let the API server reach port 9480" in messages[0]
    assert all("not asked" in message for message in messages[3:])


def test_an_older_agent_is_shown_with_what_it_has(api):
    newer = {"trend", "history", "memory", "limit_bytes", "first_baseline"}
    api.agents["llama-a"] = report().model_dump_json(exclude={"order": True, "workers": {0: newer}})
    assert "Reserved 18.2 GiB, at its baseline" in words()
    assert "at its baseline" in words("--html", "-")


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.names, self.links = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]


def test_text_from_a_pod_is_shown_and_never_obeyed(api, tmp_path):
    order = Receipt(id="1", boot="b", action="Rewarm", state="Failed", message=EVIL)
    evil = report(
        phase=Phase.FAILED, outcome="Failed", detail=EVIL, message=EVIL, order=order, plugin_errors=[EVIL]
    )
    evil.workers[0].device = evil.engine.version = evil.warmup.steps[1].name = EVIL
    evil.stage, evil.caches = EVIL, Caches(source=EVIL, message=EVIL, offer_problem=EVIL)
    api.agents["llama-a"] = evil
    api.lists["pods"].append(pod("llama-b"))
    api.agents["llama-b"] = report()
    assert '[/b]:smile:"><script>alert(1)</script>' in words()
    assert status("--html", str(tmp_path / "page.html")).stdout == ""
    html = (tmp_path / "page.html").read_text()
    for output in (status().stdout, status("-o", "json").stdout, html):
        assert not re.search("[\x1b\x07\x9b\u202e]|u001b", output)
    assert html.count("&lt;script&gt;") >= 11
    tags = Tags(html)
    assert "svg" in tags.names
    assert "script" not in tags.names
    assert tags.links == ["#prod/llama-a", "#prod/llama-b"]


def test_output_fits_the_terminal_and_needs_neither_colour_nor_unicode(api):
    api.agents["llama-a"] = report(gpu(kv=20), gpu(kv=20, rank=1))
    for columns in (50, 80, 120):
        shown = status(COLUMNS=str(columns)).stdout
        assert max(map(len, shown.splitlines())) <= columns
        assert "…" not in shown
    assert "\x1b[" in status(FORCE_COLOR="1", TERM="xterm").stdout
    assert "\x1b" not in status(FORCE_COLOR="1", TERM="xterm", NO_COLOR="1").stdout
    assert "= last 5 min, baseline =" in " ".join(status(charset="ascii").stdout.split())
    assert (words().count("KV cache 20.0"), words("-o", "wide").count("KV cache 20.0")) == (1, 2)


def test_the_plots_keep_a_spike_and_place_the_baseline():
    worker = gpu(cached=2, limit_bytes=None)
    worker.history = [
        Point(age_seconds=10 * (179 - at), reserved_bytes=(18 + 2 * (at == 91)) * GIB) for at in range(179)
    ]
    course = figures.course(worker)
    assert text.sparkline(course, 6).plain == "▁▁▁█▁▁"
    drawn = page.plot(course)
    heights = dict(map(reversed, drawn.sizes))
    assert drawn.baseline == heights["18 GiB"]
    assert f"H50.84V{heights['20 GiB']}" in drawn.line


def test_a_failure_is_one_line_with_the_remedy_and_no_token(api, tmp_path):
    def config(name, url=api.url, ca_file=api.ca_file, **options):
        return ["--kubeconfig", kubeconfig(tmp_path / name, url, ca_file, **options)]

    (tmp_path / "broken").write_text(f"users:\n  token: {TOKEN}: [")
    plugin = {"apiVersion": "v1", "command": sys.executable, "args": ["-c", f"exit({TOKEN!r})"]}
    cases = {
        "Set KUBECONFIG": ["--kubeconfig", str(tmp_path / "missing")],
        "cannot be used": ["--kubeconfig", str(tmp_path / "broken")],
        "one of: here": ["--context", "there"],
        "does not answer": config("closed", f"https://127.0.0.1:{free_port()}"),
        "not trusted": config("untrusted", ca_file=None),
        "Log in again": config("expired", user={"token": "old"}),
        "credential plugin": config("plugin", user={"exec": plugin}),
        "No such file": ["--html", str(tmp_path / "missing/page.html")],
    }
    for remedy, args in cases.items():
        result = status(*args, GLOWPLUG_TRACEBACK=None)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), remedy
        assert remedy in result.stderr
        assert TOKEN not in result.stderr
    api.lists["pods"] = 403
    assert status("-A").stderr == "Error: pods is forbidden. Give -n a namespace that you may read.\n"
