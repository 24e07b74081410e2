"""What inject makes of a workload's own flags, probes, deadline and annotations."""

import json
import re

import pytest

from glowplug_agent.api import unwarmable
from tests.rigs.paths import REPO
from tests.unit.cli.inject import manifests as m

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
# For a node and the image, for vLLM to start, and for the warm-up.
DEADLINE = 1200 + 3600 + 900
UNWARMABLE = {
    "--grpc": "vllm serve m --grpc",
    "vllm.entrypoints.grpc_server": "python3 -m vllm.entrypoints.grpc_server",
    "--uds": "vllm serve m --uds=/run/a.sock",
    "--ssl-cert-reqs": "vllm serve m --ssl-certfile a --ssl-cert-reqs 2",
    "--jit-monitor-mode=error": "vllm serve m --jit-monitor-mode=error",
    "vllm-rs render": "vllm-rs render m",
    "vllm.entrypoints.api_server": "python3 -m vllm.entrypoints.api_server",
    "vllm launch render": "vllm launch render m",
    "vllm run-batch": "vllm run-batch -i a",
}


def test_grpc_server_is_only_measured_and_the_flag_is_named():
    [result], report = m.checked(m.sample("grpc"))
    assert m.pod_of(result)["containers"][0]["readinessProbe"] == {"grpc": {"port": 7070}}
    assert not m.is_gated(m.pod_of(result))
    config = result["spec"]["template"]["metadata"]["annotations"]["glowplug.dev/agent-config"]
    assert json.loads(config) == {"observeOnly": True}
    assert "Deployment/heron: 'server' is only measured, not warmed, since --grpc" in report


@pytest.mark.parametrize("flag", [each.flag for each in unwarmable._TABLE])
def test_no_flag_that_the_agent_cannot_warm_under_gates_a_pod(flag):
    words = UNWARMABLE[flag].split()
    quoted = UNWARMABLE[flag].replace("=", '="') + '"' * ("=" in UNWARMABLE[flag])
    script = "set -e\nexec " + quoted.replace(" --", " \\\n  --") + " 2>&1 | tee log\n"
    for engine in (m.engine(command=words, args=[]), m.shell(script)):
        result = m.run(m.deployment(engine))
        assert not m.is_gated(m.pod_of(json.loads(result.stdout)))
        assert flag in result.stderr
        assert unwarmable.find(words).remedy in result.stderr


@pytest.mark.parametrize(
    ("script", "is_gated"),
    [
        ('ARGS="--grpc"; vllm serve m $ARGS', False),
        ("ARGS=(\n --port 1\n --grpc\n)\nvllm serve m ${ARGS[@]}", False),
        ("vllm serve m $EXTRA", False),
        ("vllm serve m $(EXTRA)", False),
        ("vllm serve m --chat-template 'a; b' --grpc", False),
        ("exporter --uds /a.sock & vllm serve m", True),
        ("# --grpc is off\nvllm serve m", True),
        ("cd /m  # it's here\nvllm serve m  # it's --grpc free", True),
        ("vllm serve m --x 'a # b' --grpc", False),
    ],
)
def test_flag_counts_if_it_can_reach_vllm(script, is_gated):
    engine = m.shell(script, env=[{"name": "EXTRA", "value": "--dtype auto --grpc"}])
    assert m.is_gated(m.pod_of(m.injected(m.deployment(engine)))) == is_gated


def test_probe_of_a_proxy_stays_and_the_sidecar_gates_the_pod():
    [result], report = m.checked(m.sample("probe-of-a-proxy"))
    pod = m.pod_of(result)
    assert pod["containers"][0]["readinessProbe"] == {"httpGet": {"path": "/gate/open", "port": 8443}}
    assert m.is_gated(pod)
    assert "Deployment/wren: its readiness probe checks port 8443" in report
    assert "--host" not in report


@pytest.mark.parametrize("port", [8080, "proxy"])
@pytest.mark.parametrize("where", ["containers", "initContainers"])
def test_probe_of_another_containers_port_stays_though_a_variable_may_hide_vllms(port, where):
    probe = {"httpGet": {"path": "/health", "port": port}}
    given = m.deployment(m.engine(args=["--model", "$(MODEL)"], readinessProbe=probe))
    proxy = {"name": "a", "image": "nginx", "ports": [{"name": "proxy", "containerPort": 8080}]}
    m.pod_of(given).setdefault(where, []).append(proxy)
    pod = m.pod_of(m.injected(given))
    assert pod["containers"][0]["readinessProbe"] == probe
    assert m.is_gated(pod)


def test_probe_of_another_host_stays():
    probe = {"tcpSocket": {"host": "cache", "port": 8000}}
    pod = m.pod_of(m.injected(m.deployment(m.engine(readinessProbe=probe))))
    assert pod["containers"][0]["readinessProbe"] == probe


@pytest.mark.parametrize(
    ("script", "probe", "stays"),
    [
        ("vllm serve m", {"tcpSocket": {"port": 8443}}, True),
        ("vllm serve m", {"grpc": {"port": 8443}}, True),
        ("vllm serve m", {"httpGet": {"path": "/health", "port": "proxy"}}, True),
        ("vllm serve m --port 8100", m.HEALTH, True),
        ("vllm serve m --port ${PORT}", m.HEALTH, True),
        ("vllm serve m --port 8100 & proxy --port 8000", m.HEALTH, True),
        ("vllm serve --config a.yaml", {"httpGet": {"path": "/gate", "port": 8443}}, True),
        ("vllm serve --config a.yaml", {"httpGet": {"path": "/health", "port": 8100}}, False),
        ("vllm serve m --port=$PORT", {"tcpSocket": {"port": "api"}}, False),
        ("vllm serve m --port ${OTHER:-8000}", m.HEALTH, False),
    ],
)
def test_probe_stays_if_its_port_is_not_vllms(script, probe, stays):
    ports = [{"name": "proxy", "containerPort": 8443}, {"name": "api", "containerPort": 8100}]
    env = [{"name": "PORT", "value": "8100"}]
    given = m.shell(script, ports=ports, env=env, readinessProbe=probe, startupProbe=probe)
    pod = m.pod_of(m.injected(m.deployment(given)))
    assert [pod["containers"][0][name] == probe for name in ("readinessProbe", "startupProbe")] == [stays] * 2
    assert m.is_gated(pod)


def test_default_deadline_is_raised_to_cover_the_start_and_the_warm_up():
    [result], _ = m.checked(m.sample("default-deadline"))
    assert result["spec"]["progressDeadlineSeconds"] == DEADLINE


@pytest.mark.parametrize(
    ("given", "flags", "expected"),
    [
        (m.deployment(spec={"progressDeadlineSeconds": 900}), [], DEADLINE),
        (m.deployment(spec={"progressDeadlineSeconds": None}), [], DEADLINE),
        (m.deployment(spec={"progressDeadlineSeconds": 9000}), [], 9000),
        (m.deployment(), [f"--config={REPO}/examples/adopting/warmup.yaml"], DEADLINE + 300),
        (m.deployment(m.engine(startupProbe=m.HEALTH | {"failureThreshold": 720})), [], DEADLINE + 3600),
        (m.deployment(kind="Rollout") | {"apiVersion": "argoproj.io/v1alpha1"}, [], DEADLINE),
        (m.deployment(kind="StatefulSet"), [], None),
        (m.deployment(), ["--observe-only"], None),
        (m.deployment(m.engine(args=["--grpc"])), [], None),
    ],
)
def test_deadline_is_raised_only_where_it_is_too_short(given, flags, expected):
    assert m.checked(given, *flags)[0][0]["spec"].get("progressDeadlineSeconds") == expected


@pytest.mark.parametrize(
    ("strategy", "key"), [({}, "rollingParams"), ({"type": "Recreate"}, "recreateParams")]
)
def test_deployment_config_gets_a_longer_timeout(strategy, key):
    spec = {"template": m.template()} | ({"strategy": strategy} if strategy else {})
    [result], _ = m.checked(m.workload("DeploymentConfig", "apps.openshift.io/v1", spec))
    assert result["spec"]["strategy"] == strategy | {key: {"timeoutSeconds": DEADLINE}}


def test_rollout_that_refers_to_an_injected_deployment_is_told_its_deadline():
    spec = {"workloadRef": {"kind": "Deployment", "name": "m"}}
    items = [m.workload("Rollout", "argoproj.io/v1alpha1", spec), m.deployment()]
    assert f"progressDeadlineSeconds to {DEADLINE}" in m.checked({"kind": "List", "items": items})[1]


def test_deadline_that_is_edited_after_inject_stays_and_restarts_no_pod():
    edited = m.injected(m.deployment())
    edited["spec"]["progressDeadlineSeconds"] = 9000
    assert json.loads(m.output(edited))["spec"] == edited["spec"]
    assert json.loads(m.output(edited, "--remove")) == m.deployment(spec={"progressDeadlineSeconds": 9000})


def test_file_that_the_first_release_injected_can_be_removed_and_injected_again():
    old = m.sample("cec6b2f-client-app")
    assert m.output(old, "--remove") == m.sample("client-app")
    flags = ["--skip", "helpdesk", "--agent-image", "agent:1"]
    assert m.output(old, *flags) == m.output(m.sample("client-app"), *flags)
    assert m.load(m.output(old))[0]["spec"]["progressDeadlineSeconds"] == DEADLINE
    assert "helpdesk: 'web' is taken for vLLM's server" in m.run(old).stderr


def test_old_vllm_gets_a_warning():
    report = m.checked(m.sample("old-vllm"))[1]
    assert "Warning: Deployment/tern: in 'server', the image has vLLM 0.6.3" in report
    assert "Warning" not in m.checked(m.sample("default-deadline"))[1]


@pytest.mark.parametrize(("own", "expected"), [(None, "glowplug"), ("shm,tmp", "shm,tmp,glowplug")])
def test_our_empty_dir_is_safe_to_evict_beside_the_users(own, expected):
    given = m.deployment()
    given["spec"]["template"]["metadata"] |= {"annotations": {SAFE_TO_EVICT: own}} if own else {}
    assert m.checked(given)[0][0]["spec"]["template"]["metadata"]["annotations"][SAFE_TO_EVICT] == expected


@pytest.mark.parametrize(
    ("containers", "warns"),
    [
        ([m.engine(args=["m", "--host=127.0.0.1"])], True),
        ([m.shell("vllm serve m --host localhost", ports=[{"containerPort": 8000}])], True),
        ([m.engine(args=["m", "--host=0.0.0.0"])], False),
        ([m.engine(args=["m", "--host=::1"]), {"name": "gate", "image": "envoy"}], False),
    ],
)
def test_loopback_host_with_no_proxy_gets_a_warning(containers, warns):
    assert ("loopback address in --host" in m.run(m.deployment(*containers)).stderr) == warns


@pytest.mark.parametrize("sample", ["default-deadline", "probe-of-a-proxy", "pod", "serving-runtime"])
def test_header_reaches_the_sidecars_env_and_no_annotation(tmp_path, sample):
    source = {"secretKeyRef": {"name": "tenant-secret", "key": "tenant-key"}}
    headers = [{"name": "X-Tenant", "value": "hunter22"}, {"name": "X-Key", "valueFrom": source}]
    (tmp_path / "c.json").write_text(json.dumps({"warmup": {"headers": headers}}))
    flag = f"--config={tmp_path / 'c.json'}"
    [result], report = m.checked(m.sample(sample), flag)
    pod = result["spec"].get("template", result)["spec"]
    agent = (pod.get("initContainers") or pod["containers"])[-1]
    assert [value for name, value in m.variables(agent).items() if "HEADER" in name] == ["hunter22", source]
    del agent["env"]
    later = m.output(m.output(m.sample(sample), flag)).decode()
    for text in (json.dumps(result), report, later):
        assert not re.search("hunter22|tenant-secret|tenant-key", text)
