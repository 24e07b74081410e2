"""What inject does to a pod, and to which."""

import json
import os
import subprocess
import time

import pytest

from glowplug_agent.api.config import AgentConfig
from glowplug_operator import manifests
from glowplug_operator.api import types
from glowplug_operator.manifests import sidecar
from tests.unit.cli.inject import manifests as m
from tests.unit.operator.specs import document

READYZ = {"path": "/readyz", "port": 9480}
KEYED = {
    "httpGet": {"path": "/v1/models", "port": 8000, "httpHeaders": [{"name": "Key", "value": "hunter22"}]}
}
PROBES_AND_HOOKS = {"startupProbe", "readinessProbe", "livenessProbe", "lifecycle"}


def wired(engine, *flags, **fields):
    """The pod, its engine and its agent."""
    pod = m.pod_of(m.injected(m.deployment(engine, **fields), *flags))
    return pod, pod["containers"][0], pod["initContainers"][-1]


def config_of(metadata):
    return AgentConfig.model_validate_json(metadata["annotations"]["glowplug.dev/agent-config"])


def chosen(document, *flags):
    containers = m.pod_of(m.injected(document, *flags))["containers"]
    return [each["name"] for each in containers if "volumeMounts" in each]


def test_pod_gets_the_operators_agent_and_nothing_else_of_its_pod():
    pod, engine, agent = wired(m.engine(), "--agent-image", "agent:1")
    ours = m.pod_of(manifests.render(types.parse(document()), "agent:1")[0])
    assert [agent] == ours["initContainers"]
    assert {key: engine[key] for key in PROBES_AND_HOOKS} == {
        key: ours["containers"][0][key] for key in PROBES_AND_HOOKS
    }
    assert pod.keys() == {"containers", "initContainers", "volumes", "terminationGracePeriodSeconds"}
    assert [each["name"] for each in pod["volumes"]] == ["glowplug", "glowplug-config"]
    assert m.variables(engine).keys() == {
        "GLOWPLUG_DIR",
        "GLOWPLUG_TERMINATION_LOG",
        "GLOWPLUG_POD_IPS",
        "PYTHONPATH",
    }
    assert m.engine().items() <= engine.items()


@pytest.mark.parametrize(("name", "start"), [("chat.v2", "chat.v2"), ("a" * 200, "a" * 54 + "-")])
def test_pods_are_labelled_and_the_selector_stays(name, start):
    spec = m.injected(m.deployment(name=name), "--drift-action", "Rewarm")["spec"]
    assert spec["selector"] == {"matchLabels": {"app": "m"}}
    labels = spec["template"]["metadata"]["labels"]
    assert labels.keys() == {"app", "glowplug.dev/workload"}
    assert labels["glowplug.dev/workload"].startswith(start)
    assert len(labels["glowplug.dev/workload"]) <= 63
    assert spec["template"]["metadata"]["annotations"]["glowplug.dev/drift-action"] == "Rewarm"


def test_users_plugins_and_path_are_kept_and_a_written_key_is_not_copied():
    env = {"PYTHONPATH": "/opt/a", "VLLM_PLUGINS": "lora", "VLLM_API_KEY": "hunter22"}
    given = m.shell("vllm serve m \\\n --port 8200", "main") | {
        "env": [{"name": k, "value": v} for k, v in env.items()]
    }
    _, engine, agent = wired(given)
    assert m.variables(engine)["PYTHONPATH"] == "/run/glowplug/plugin:/opt/a"
    assert m.variables(engine)["VLLM_PLUGINS"] == "lora,glowplug"
    assert m.variables(agent)["GLOWPLUG_ENGINE_URL"] == "http://127.0.0.1:8200"
    assert m.output(m.deployment(given)).count(b"hunter22") == 1


def test_liveness_probe_stays_and_waits_until_the_pod_is_warm():
    slow = m.HEALTH | {"periodSeconds": 10, "failureThreshold": 1000}
    _, engine, _ = wired(m.engine(livenessProbe=m.HEALTH, startupProbe=slow, readinessProbe=m.HEALTH))
    assert engine["livenessProbe"] == m.HEALTH
    assert engine["startupProbe"]["httpGet"] == engine["readinessProbe"]["httpGet"] == READYZ
    assert engine["startupProbe"]["periodSeconds"] * engine["startupProbe"]["failureThreshold"] == 10000 + 900


def test_probes_that_may_hold_a_key_stay_and_the_sidecar_gets_the_readiness_probe():
    given = m.engine(startupProbe=KEYED, readinessProbe=KEYED, livenessProbe=KEYED)
    _, engine, agent = wired(given)
    assert engine["startupProbe"] == engine["readinessProbe"] == KEYED
    assert engine["livenessProbe"] == KEYED | {"initialDelaySeconds": 30 + 900}
    assert agent["readinessProbe"]["httpGet"] == READYZ
    result = m.run(m.deployment(given), "--agent-image=a:1")
    assert (result.stdout.count("hunter22"), result.stderr.count("Warning")) == (3, 2)


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


@pytest.mark.timeout(60)
def test_users_hook_runs_and_then_the_drain(tmp_path):
    own = ["sh", "-c", f"ls {tmp_path} >{tmp_path}/seen; exit 3"]
    hook = {"preStop": {"exec": {"command": own}}}
    pod, engine, _ = wired(m.engine(lifecycle=hook), terminationGracePeriodSeconds=100)
    assert pod["terminationGracePeriodSeconds"] == 400
    command = engine["lifecycle"]["preStop"]["exec"]["command"]
    process = subprocess.Popen([word.replace(sidecar.SHARED, str(tmp_path)) for word in command])
    wait_for((tmp_path / "stopping").exists)
    assert (tmp_path / "seen").read_text() == "seen\n"
    assert process.poll() is None
    (tmp_path / "stopping").unlink()
    assert process.wait() == 3


def test_hook_that_sleeps_still_does_and_one_that_calls_a_url_is_left_with_a_warning():
    _, engine, _ = wired(m.engine(lifecycle={"preStop": {"sleep": {"seconds": 7}}}))
    assert engine["lifecycle"]["preStop"].keys() == {"exec"}
    assert engine["lifecycle"]["preStop"]["exec"]["command"][-2:] == ["sleep", "7"]
    calling = m.engine(lifecycle={"preStop": m.HEALTH})
    assert wired(calling)[1]["lifecycle"] == calling["lifecycle"]
    assert "is not drained" in m.run(m.deployment(calling)).stderr


def test_observe_only_changes_no_probe_hook_or_grace_period():
    result = m.injected(m.deployment(m.engine(readinessProbe=m.HEALTH)), "--observe-only")
    pod = m.pod_of(result)
    assert {key: value for key, value in pod["containers"][0].items() if key in PROBES_AND_HOOKS} == {
        "readinessProbe": m.HEALTH
    }
    assert "terminationGracePeriodSeconds" not in pod
    assert "readinessProbe" not in pod["initContainers"][0]
    assert config_of(result["spec"]["template"]["metadata"]).observe_only


@pytest.mark.timeout(60)
def test_observing_sidecar_outlives_a_crash_of_its_agent_and_stops_with_the_pod(tmp_path):
    _, _, agent = wired(m.engine(), "--observe-only")
    (tmp_path / "glowplug").write_text(
        "#!/bin/sh\n[ -e crashed ] || { touch crashed; exit 1; }\n"
        "trap 'touch stopped; exit' TERM; echo $1 >draft; mv draft started; while :; do sleep 0.05; done\n"
    )
    (tmp_path / "glowplug").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    process = subprocess.Popen(agent["command"] + agent["args"], cwd=tmp_path, env=env)
    try:
        wait_for((tmp_path / "started").exists)
    finally:
        process.terminate()
    assert process.wait() == 0
    assert (tmp_path / "started").read_text() == "agent\n"
    assert (tmp_path / "stopped").exists()


def test_guaranteed_pod_stays_guaranteed():
    _, _, agent = wired(m.engine(resources={"limits": {"cpu": 8, "memory": "9Gi"}, "requests": {"cpu": "8"}}))
    assert agent["resources"]["requests"] == agent["resources"]["limits"]
    assert agent["resources"]["limits"].keys() == {"cpu", "memory"}


def test_config_reaches_the_agent_with_nothing_that_kserve_would_take_for_a_template(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "warmup:\n  requests: [{path: /a, body: {prompt: '{{{x}}}'}}]\n"
        "  requestsFrom: {configMapKeyRef: {name: r, key: k}}\nlifecycle: {drainSeconds: 20}"
    )
    result = m.injected(m.deployment(), "--config", str(tmp_path / "c.yaml"))
    metadata = result["spec"]["template"]["metadata"]
    assert config_of(metadata).warmup.requests[0].body == {"prompt": "{{{x}}}"}
    assert "{{" not in json.dumps(metadata["annotations"])
    assert m.pod_of(result)["terminationGracePeriodSeconds"] == 50
    assert m.pod_of(result)["volumes"][-1]["configMap"]["name"] == "r"


@pytest.mark.parametrize(
    ("container", "is_vllm"),
    [
        ({"image": "acme/own", "command": ["/opt/venv/bin/vllm", "serve"]}, True),
        ({"image": "acme/own", "command": ["python3", "-m", "vllm.entrypoints.openai.api_server"]}, True),
        ({"image": "registry:5000/vllm-openai@sha256:1"}, True),
        ({"image": "ghcr.io/llm-d/llm-d-cuda:v1", "command": ["/scripts/start.sh"]}, True),
        ({"image": "ghcr.io/llm-d/llm-d-routing-sidecar:v1"}, False),
        ({"image": "ghcr.io/vllm-project/semantic:v1"}, False),
        ({"image": "vllm/vllm-router:v1"}, False),
        ({"image": "acme/vllm-webui"}, False),
        ({"image": "vllm/vllm-openai", "command": ["python3", "/app/consume.py"]}, False),
        (
            {"image": "vllm/vllm-openai", "command": ["python3", "-m", "vllm.entrypoints.openai.run_batch"]},
            False,
        ),
        ({"image": "lmcache/vllm-openai", "command": ["/opt/venv/bin/lmcache_server"]}, False),
        ({"image": "vllm/vllm-openai", "command": ["vllm", "bench", "serve", "--model", "m"]}, False),
        ({"image": "vllm/vllm-openai", "command": ["sleep", "infinity"]}, False),
    ],
)
def test_vllm_is_found_by_its_command_or_image(container, is_vllm):
    document = m.deployment({"name": "proxy", "image": "nginx"}, {"name": "a", **container})
    assert chosen(document) == ["a"] * is_vllm


def test_two_engines_in_a_pod_need_a_choice_and_the_next_run_remembers_it():
    document = m.deployment(m.engine(name="a"), m.engine(name="b"))
    assert "'a' and 'b' may each be vLLM. Choose one with --container" in m.refusal(document)
    assert chosen(document, "--container", "m/b") == ["b"]
    assert m.output(result := m.output(document, "-c", "b")) == result
    assert "no such container. The file has m/a, m/b" in m.refusal(document, "-c", "c")


def test_bare_container_name_does_not_catch_another_workloads():
    web = m.deployment({"name": "server", "image": "nginx"}, name="web")
    items = m.injected({"kind": "List", "items": [m.deployment(), web]}, "-c", "server")["items"]
    assert "initContainers" in m.pod_of(items[0])
    assert items[1] == web


def test_workload_that_something_else_made_is_left_with_a_warning():
    owned = m.deployment()
    owned["metadata"]["ownerReferences"] = [{"kind": "LLMInferenceService", "name": "x", "controller": True}]
    for given in (owned, manifests.render(types.parse(document()), "agent:1")[0]):
        result = m.run(given)
        assert json.loads(result.stdout) == given
        assert "left as it is" in result.stderr


@pytest.mark.parametrize(
    ("script", "is_worker"),
    [
        ("vllm serve m --nnodes 2 \\\n --headless", True),
        ("ray start --address=$(LWS_LEADER_ADDRESS):6379 --block", True),
        ("bash /vllm-workspace/multi-node-serving.sh worker", True),
        ("if [ $INDEX = 0 ]; then vllm serve m; else vllm serve m --headless; fi", False),
        ('[ $INDEX != 0 ] && X="--headless"; vllm serve m $X', False),
        ("ray start --head && vllm serve m", False),
        ("ray start --address=a:1 --block || exit 1", True),
        ("ray start --address=a:1 && python3 server.py --model m", False),
    ],
)
def test_template_that_plainly_has_no_api_server_gets_no_probes(script, is_worker):
    result = m.injected(m.leader_worker_set(m.template(), m.template(m.shell(script))))
    leader, worker = (
        result["spec"]["leaderWorkerTemplate"][f"{role}Template"] for role in ("leader", "worker")
    )
    assert leader["spec"]["containers"][0]["readinessProbe"]["httpGet"] == READYZ
    assert not config_of(leader["metadata"]).observe_only
    assert not config_of(worker["metadata"]).observe_only
    given = PROBES_AND_HOOKS & worker["spec"]["containers"][0].keys()
    assert given == ({"lifecycle"} if is_worker else PROBES_AND_HOOKS)


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        (m.leader_worker_set(m.template(), m.template(), startupPolicy="LeaderReady"), "LeaderCreated"),
        (
            m.deployment(m.shell("vllm serve m --nnodes 2"), kind="StatefulSet", spec={"replicas": 2}),
            "Parallel",
        ),
        (
            m.deployment(m.shell("if [ $I = 0 ]; then vllm serve m; else ray start --address=a:1; fi")),
            "Ray worker",
        ),
    ],
)
def test_workers_that_would_wait_for_a_warm_leader_are_refused(given, remedy):
    assert remedy in m.refusal(given)
    assert m.injected(given, "--observe-only") != given


def test_inference_service_with_no_containers_gets_what_merges_with_kserves_presets():
    spec = m.injected(m.inference_service(prefill={}))["spec"]
    for half, port in ((spec, 8001), (spec["prefill"], 8000)):
        assert "worker" not in half
        assert half["labels"] == {"glowplug.dev/workload": "m"}
        assert not config_of(half).observe_only
        assert half["template"].keys() == {"containers", "initContainers", "volumes"}
        [main] = half["template"]["containers"]
        # The presets' liveness probe and hook would clash with ours, and their probes may be HTTPS.
        assert main.keys() == {"name", "env", "volumeMounts", "startupProbe", "readinessProbe"}
        assert (main["name"], main["readinessProbe"]["httpGet"]) == ("main", READYZ | {"scheme": "HTTP"})
        assert m.variables(half["template"]["initContainers"][0])["GLOWPLUG_ENGINE_URL"].endswith(f":{port}")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (m.deployment(m.engine(args=["m", "--port=9480"])), "port 9480 is the agent's"),
        (m.deployment(m.engine(), m.engine()), "two are called 'server'"),
        (m.deployment(volumes=[{"name": "glowplug"}]), "'glowplug' that is not in inject's record"),
        (m.deployment(m.engine(env=[{"name": "PYTHONPATH"}] * 2)), "sets PYTHONPATH twice"),
        (m.deployment(m.engine(env={"A": "b"})), "spec.template.spec.containers[0].env: should be a list"),
    ],
)
def test_pod_that_cannot_take_the_agent_is_refused_with_the_cause(given, words):
    assert words in m.refusal(given)


def test_later_run_keeps_the_image_and_the_default_comes_with_a_warning():
    first = m.output(m.deployment(), "--agent-image", "acme/glowplug:1")
    assert (
        m.pod_of(m.load(m.output(first, "--observe-only"))[0])["initContainers"][0]["image"]
        == "acme/glowplug:1"
    )
    assert "Give yours with --agent-image" in m.run(m.deployment()).stderr


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("export PYTHONPATH=/opt/a; vllm serve m", "sets PYTHONPATH"),
        ("export PYTHONPATH=/opt/a:$PYTHONPATH; vllm serve m", None),
        ("vllm serve --config=/a.yaml", "`--config FILE`"),
        ("/start.sh", "is taken for vLLM's server"),
    ],
)
def test_script_that_may_not_work_gets_a_warning(script, words):
    report = m.run(m.deployment(m.shell(script)), "--agent-image", "a:1").stderr
    assert words in report if words else "Warning" not in report


@pytest.mark.parametrize(
    ("requests", "limits"),
    [({"cpu": "8000m"}, {"cpu": "500m", "memory": "512Mi"}), ({"cpu": "1"}, {"memory": "512Mi", "cpu": "1"})],
)
def test_sidecar_keeps_the_pods_class_and_passes_its_quota(requests, limits):
    resources = {"requests": requests, "limits": {"cpu": "8", "memory": "32Gi"}}
    assert wired(m.engine(resources=resources))[2]["resources"]["limits"] == limits


def test_pods_share_their_caches_unless_a_flag_or_the_config_says_no(tmp_path):
    def annotation(*flags):
        template = m.injected(m.deployment(), *flags)["spec"]["template"]
        return template["metadata"]["annotations"].get("glowplug.dev/share-caches")

    (config := tmp_path / "config.yaml").write_text("cache: {share: false}")
    choices = [[], ["--no-share-caches"], ["--config", str(config)]]
    assert [annotation(*flags) for flags in choices] == [None, "false", "false"]
    assert m.output(m.output(m.deployment(), "--no-share-caches")) == m.output(m.deployment())


def test_agent_gets_the_siblings_file_and_vllm_keeps_its_own_cache_folders():
    _, engine, agent = wired(m.shell("vllm serve m", "main"))
    assert m.variables(agent)["GLOWPLUG_SIBLINGS_FILE"] == "/etc/glowplug/config/siblings.json"
    assert {name for name in m.variables(engine) if not name.startswith("GLOWPLUG_")} == {"PYTHONPATH"}
