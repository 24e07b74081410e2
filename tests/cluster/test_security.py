"""What the operator may do, and what users and pods can make it do."""

import json
import re

import pytest
import yaml

from glowplug_operator.api import names
from tests.cluster import release
from tests.cluster.workload import Workload, resource, until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import CHART, OPERATOR_NAMESPACE
from tests.rigs.paths import REPO

LOCKED = "locked"
ACCOUNT = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:glowplug"
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@pytest.fixture(scope="module", autouse=True)
def namespaced(cluster):
    """The chart, installed by somebody who is `admin` of three namespaces and has no other right."""
    release.apply_crd(cluster)
    cluster.kubectl("apply", "-f", CHART / "files/user-roles.yaml")
    cluster.kubectl("create", "namespace", LOCKED)
    cluster.kubectl("label", "namespace", LOCKED, "pod-security.kubernetes.io/enforce=restricted")
    for namespace in (OPERATOR_NAMESPACE, "default", LOCKED):
        cluster.kubectl(
            "create", "rolebinding", "tenant", "-n", namespace, "--clusterrole=admin", "--user=tenant"
        )
    aggregated = {
        ("vllmdeployments", "list"),
        ("vllmdeployments", "create"),
        ("vllmdeployments/status", "patch"),
    }
    until(lambda: aggregated <= rights(cluster, LOCKED, "--as=tenant"), "the roles to be aggregated")
    values = f"crds.install=false,watchNamespaces={{default,{LOCKED}}},networkPolicy.enabled=true"
    with release.installed(cluster, "--set", values, "--kube-as-user=tenant", "--create-namespace=false"):
        yield


def locked(cluster, name, template):
    body = resource(name, {"model": "m", "image": "localhost/busybox:1", "gpus": 0, "podTemplate": template})
    body["metadata"]["namespace"] = LOCKED
    cluster.apply(body)


@pytest.fixture(scope="module")
def model_pod(cluster):
    engine = {"name": "vllm", "command": ["sh", "-c", "sleep 3600"], "securityContext": RESTRICTED}
    locked(cluster, "tight", {"spec": {"containers": [engine], "terminationGracePeriodSeconds": 1}})

    def started():
        pods = cluster.get("pods", "-n", LOCKED, "-l", "glowplug.dev/name=tight")["items"]
        return next((pod for pod in pods if pod["status"]["phase"] == "Running"), None)

    return until(started, "the pod")


def rights(cluster, namespace, who=ACCOUNT):
    """What the operator, or `who`, may do there, beyond what every account may."""

    def of(account):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        text = json.dumps(review | {"spec": {"namespace": namespace}})
        answer = cluster.kubectl("create", account, "--validate=false", "-o", "json", "-f", "-", text=text)
        rules = json.loads(answer)["status"]["resourceRules"]
        return {(kind, verb) for rule in rules for kind in rule["resources"] for verb in rule["verbs"]}

    return of(who) - of(f"{who}-not")


def test_namespaced_operator_has_no_right_elsewhere_but_to_its_lease(cluster):
    assert rights(cluster, "kube-system") == set()
    assert rights(cluster, OPERATOR_NAMESPACE) == {("leases", verb) for verb in ("create", "get", "update")}


def test_viewer_reads_resources_and_editor_also_changes_them_but_not_their_status(cluster):
    for role in ("view", "edit"):
        cluster.kubectl(
            "create", "rolebinding", role, "-n", LOCKED, f"--clusterrole={role}", f"--user={role}"
        )
    until(lambda: rights(cluster, LOCKED, "--as=edit"), "the bindings")
    view, edit = (
        {right for right in rights(cluster, LOCKED, f"--as={role}") if right[0].startswith("vllmdeployments")}
        for role in ("view", "edit")
    )
    assert {verb for _, verb in view} == {"get", "list", "watch"}
    assert view | {("vllmdeployments", "create"), ("vllmdeployments/scale", "patch")} <= edit
    assert ("vllmdeployments/status", "patch") not in edit


def test_operator_can_reach_no_secret_and_enter_no_pod(cluster):
    granted = rights(cluster, "default")
    assert {kind for kind, _ in granted} <= {
        *("vllmdeployments", "vllmdeployments/status", "vllmdeployments/finalizers", "events"),
        *("deployments", "replicasets", "services", "poddisruptionbudgets", "pods", "pods/eviction"),
    }
    assert ("deployments", "create") in granted
    assert not granted & {("pods", "create"), *((kind, "*") for kind, _ in granted)}


def test_operator_and_agent_run_under_the_restricted_level(cluster, model_pod):
    labels = cluster.get("namespace", OPERATOR_NAMESPACE)["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    assert cluster.agent_status(model_pod)["phase"] == "Starting"
    assert model_pod["spec"]["automountServiceAccountToken"] is False


def test_restricted_namespace_refuses_only_the_users_container_and_status_says_so(cluster):
    locked(cluster, "loose", {})

    def refusal():
        conditions = cluster.get("vllmd", "loose", "-n", LOCKED)["status"].get("conditions", [])
        return next((each["message"] for each in conditions if "PodSecurity" in each["message"]), None)

    message = until(refusal, "the refusal")
    assert '"vllm"' in message
    assert '"glowplug"' not in message


def test_quota_on_cpu_limits_admits_the_pod_and_it_stays_guaranteed(cluster):
    engine = {"name": "vllm", "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}}}
    spec = {"model": "m", "image": "localhost/busybox:1", "gpus": 0, "replicas": 0}
    workload = Workload(cluster, "fixed", spec | {"podTemplate": {"spec": {"containers": [engine]}}})
    workload.apply()
    until(workload.is_ready, "the Deployment")
    pod = {"apiVersion": "v1", "kind": "Pod"} | cluster.get("deployment", "fixed")["spec"]["template"]
    pod["metadata"]["name"] = "fixed"
    workload.delete()

    cluster.kubectl("create", "namespace", "capped")
    cluster.kubectl("create", "quota", "cpu", "-n", "capped", "--hard=limits.cpu=4")
    until(lambda: cluster.get("quota", "cpu", "-n", "capped")["status"].get("used"), "the quota")
    until(lambda: cluster.get("serviceaccounts", "-n", "capped")["items"], "the namespace's account")
    command = ("create", "-n", "capped", "--dry-run=server", "-o", "json", "-f", "-")
    assert json.loads(cluster.kubectl(*command, text=json.dumps(pod)))["status"]["qosClass"] == "Guaranteed"


def selected(cluster, selector):
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    terms += [term["key"] for term in selector.get("matchExpressions", []) if term["operator"] == "Exists"]
    return [pod["metadata"] for pod in cluster.get("pods", "-A", "-l", ",".join(terms))["items"]]


def test_network_policies_are_accepted_and_name_the_real_pods_and_ports(cluster, model_pod):
    """The rig does not enforce them."""
    own = cluster.get("networkpolicy", "glowplug", "-n", OPERATOR_NAMESPACE)["spec"]
    api_server, _, agents = own["egress"]
    [endpoint] = cluster.get("endpointslice", "kubernetes")["ports"]
    agent_port = model_pod["spec"]["initContainers"][0]["ports"][0]["containerPort"]
    assert {pod["namespace"] for pod in selected(cluster, own["podSelector"])} == {OPERATOR_NAMESPACE}
    assert endpoint["port"] in [port["port"] for port in api_server["ports"]]
    assert [port["port"] for port in agents["ports"]] == [agent_port]
    assert model_pod["metadata"]["uid"] in [
        p["uid"] for p in selected(cluster, agents["to"][0]["podSelector"])
    ]

    blocks = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/guides/security.md").read_text(), re.DOTALL)
    [documented] = [block for block in blocks if "kind: NetworkPolicy" in block]
    cluster.kubectl("apply", "-n", LOCKED, "--dry-run=server", "-f", "-", text=documented)
    spec = yaml.safe_load(documented)["spec"]
    rule, transfer = [rule for rule in spec["ingress"] if rule.get("ports") == [{"port": agent_port}]]
    [peers] = [rule["from"] for rule in spec["ingress"] if "ports" not in rule]
    for selector in (spec["podSelector"], peers[0]["podSelector"], transfer["from"][0]["podSelector"]):
        assert model_pod["metadata"]["uid"] in [pod["uid"] for pod in selected(cluster, selector)]
    # With no namespaceSelector, a peer is in the policy's own namespace.
    assert transfer["from"] == [
        {"podSelector": {"matchExpressions": [{"key": label, "operator": "Exists"}]}}
        for label in (names.NAME_LABEL, names.WORKLOAD_LABEL)
    ]
    assert {p["namespace"] for p in selected(cluster, rule["from"][0]["podSelector"])} == {OPERATOR_NAMESPACE}


def test_users_text_is_bounded_and_forges_no_log_line(cluster):
    field = "x\n2026-01-01 00:00:00,000 INFO forged \x1b[2J" + "y" * 950
    workload = Workload(cluster, "wordy", engines.stand_in() | {"podTemplate": {"spec": {field: 1}}})
    workload.apply()
    assert len(workload.wait("Stalled", "ApplyRefused")["message"]) <= 1024
    assert len(workload.warning("ApplyRefused").encode()) <= 1024
    lines = [line for line in release.log(cluster).splitlines() if "forged" in line]
    assert lines
    assert all("default/wordy" in line and line.isprintable() for line in lines)
    workload.delete()


def test_users_text_reaches_the_pod_as_it_was_written(cluster):
    text = "--chat-template=\U0001f600 `id` $HOME; {{ x }} \\ud83d \u2028 \x85 \n#: 'y"
    workload = Workload(cluster, "verbatim", engines.stand_in() | {"replicas": 0, "args": [text]})
    cluster.kubectl("create", "-f", "-", text=json.dumps(resource(workload.name, workload.spec)))
    until(workload.is_ready, "the Deployment")
    [engine] = cluster.get("deployment", "verbatim")["spec"]["template"]["spec"]["containers"]
    assert (engine["args"][-1], engine.get("command")) == (text, None)
    workload.delete()
