"""The operator's own faults, and the API server's.

The tests follow one pair of replicas, in this order: the first needs a standby that has never led.
"""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.workload import Workload, resource, until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import OPERATOR_NAMESPACE, SCRIPT, CommandError
from tests.rigs.paths import CACHE

LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{OPERATOR_NAMESPACE}/leases"
# The suspect flag gives each such resource one event, and one line in the log.
IDLE = engines.stand_in() | {"replicas": 0, "args": ["--config=/a.yaml"]}


class Replicas:
    """The chart's two operators, and a resource that shows whether one of them acts."""

    def __init__(self, cluster):
        self.cluster, self.workload = cluster, Workload(cluster, "witness", IDLE)

    def pods(self):
        found = self.cluster.get("pods", "-n", OPERATOR_NAMESPACE)["items"]
        return {pod["metadata"]["name"]: pod for pod in found if "deletionTimestamp" not in pod["metadata"]}

    def lease(self):
        return self.cluster.get("lease", "glowplug", "-n", OPERATOR_NAMESPACE)

    def holder(self):
        return self.lease()["spec"].get("holderIdentity")

    def leads(self, pod):
        """None if the pod does not answer."""
        try:
            return self.cluster.metric(self.url(pod, "metrics"), "glowplug_operator_leader")
        except (CommandError, KeyError):
            return None

    def url(self, pod, path):
        return f"http://{pod['status']['podIP']}:8080/{path}"

    def settled(self):
        """Returns the leader and the standby."""

        def roles():
            found = {self.leads(pod): pod for pod in self.pods().values() if container(pod).get("ready")}
            return set(found) == {0, 1} and (found[1], found[0])

        return until(roles, "a leader and a standby")

    def act(self):
        self.workload.apply(
            drift={"forSeconds": self.workload.spec.get("drift", {}).get("forSeconds", 9) + 1}
        )
        self.workload.wait("Ready", "ScaledToZero")

    def log(self, pod):
        text = self.cluster.kubectl("logs", "-n", OPERATOR_NAMESPACE, pod["metadata"]["name"])
        return [json.loads(line) for line in text.splitlines()]


def container(pod):
    return pod["status"].get("containerStatuses", [{}])[0]


@pytest.fixture(scope="module")
def replicas(cluster):
    cluster.helm_install("--set", "replicas=2,logFormat=json,watchNamespaces={default}")
    replicas = Replicas(cluster)
    replicas.act()
    return replicas


def test_only_the_holder_of_the_lease_acts_and_both_log_json(cluster, replicas):
    leader, standby = replicas.settled()
    assert replicas.holder() == leader["metadata"]["name"]
    assert cluster.metric(replicas.url(leader, "metrics"), "glowplug_operator_reconciles_total") > 0
    assert cluster.metric(replicas.url(standby, "metrics"), "glowplug_operator_reconciles_total") == 0
    assert ("default", "witness") in [(e.get("namespace"), e.get("deployment")) for e in replicas.log(leader)]
    assert {entry["level"] for entry in replicas.log(leader) + replicas.log(standby)} == {"info"}


def test_leader_that_is_stopped_gives_the_lease_up(cluster, replicas):
    leader, _ = replicas.settled()
    since = replicas.lease()["metadata"]["resourceVersion"]
    cluster.kubectl("delete", "pod", "-n", OPERATOR_NAMESPACE, leader["metadata"]["name"])
    replicas.act()
    holders = [
        change["object"]["spec"].get("holderIdentity", "") for change in cluster.changes(LEASES, since)
    ]
    assert "" in holders
    assert holders[-1] not in ("", leader["metadata"]["name"])


def test_frozen_leader_is_replaced_and_does_nothing_when_it_wakes(cluster, replicas):
    leader, standby = replicas.settled()
    before = len(replicas.log(leader))
    cluster.kill_container(container(leader)["containerID"], "STOP")
    late = Workload(cluster, "made-meanwhile", IDLE)
    late.apply()
    late.wait("Ready", "ScaledToZero")
    assert replicas.holder() == standby["metadata"]["name"]

    cluster.kill_container(container(leader)["containerID"], "CONT")
    until(lambda: replicas.leads(leader) == 0, "the old leader to stand by")
    replicas.act()
    assert [e for e in replicas.log(leader)[before:] if "deployment" in e and e["level"] == "info"] == []
    assert len(late.events("SuspectArgs")) == 1
    assert replicas.holder() == standby["metadata"]["name"]
    late.delete()


def test_work_goes_on_after_the_leader_is_killed(cluster, replicas):
    leader, _ = replicas.settled()
    cluster.kill_container(container(leader)["containerID"])
    replicas.act()
    replicas.settled()


def test_replicas_stay_alive_without_the_api_server_and_one_leads_again(cluster, replicas):
    pods = replicas.settled()
    with cluster.without_api_server():
        until(lambda: replicas.leads(pods[0]) == 0, "the leader to stop acting")
        for pod in pods:
            assert cluster.run("curl", "-sSf", replicas.url(pod, "healthz")) == "ok\n"
    replicas.act()
    assert {container(p)["containerID"] for p in replicas.settled()} == {
        container(p)["containerID"] for p in pods
    }
    assert [entry for pod in pods for entry in replicas.log(pod) if "exception" in entry] == []


@pytest.mark.slow
def test_kubelet_restarts_an_operator_that_makes_no_progress(cluster, replicas):
    leader, _ = replicas.settled()
    cluster.kill_container(container(leader)["containerID"], "STOP")
    name, restarts = leader["metadata"]["name"], container(leader)["restartCount"]
    until(lambda: container(replicas.pods()[name])["restartCount"] > restarts, "the restart")
    replicas.act()


class Outsider:
    """An operator with no Lease, outside any pod, but with a pod's credentials in a folder of the test's."""

    NAMESPACE = "outside"
    AS_IN_A_POD = """
        mount -n -t tmpfs tmpfs /run && mkdir -p /run/secrets/kubernetes.io &&
        ln -s "$0" /run/secrets/kubernetes.io/serviceaccount &&
        exec env -u KUBECONFIG KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=6443 "$@"
    """

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.log = cluster, folder, folder / "log"
        cluster.kubectl("create", "namespace", self.NAMESPACE)
        group = f"--group=system:serviceaccounts:{self.NAMESPACE}"
        self.kubectl("create", "rolebinding", "all", "--clusterrole=cluster-admin", group)
        shutil.copy(CACHE / f"cluster/state/{cluster.name}/ca.crt", folder)
        self.give_token("first")
        operator = [Path(sys.executable).with_name("glowplug"), "operator", "-n", self.NAMESPACE]
        # `exec` gives each command a mount namespace of its own, so the machine's /run is untouched.
        command = [SCRIPT, "exec", "sh", "-c", self.AS_IN_A_POD, folder, *operator, "--log-level=debug"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=cluster.env, stderr=log)

    def kubectl(self, *args, **options):
        return self.cluster.kubectl("-n", self.NAMESPACE, *args, **options)

    def give_token(self, account):
        self.kubectl("create", "serviceaccount", account)
        (self.folder / "token").write_text(self.kubectl("create", "token", account).strip())

    def create(self, *names):
        items = [resource(name, IDLE) for name in names]
        self.kubectl(
            "create", "-f", "-", text=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )

    def wait(self, *names):
        self.kubectl("wait", "--for=condition=Ready", "--timeout=3m", "vllmd", *names)


@pytest.fixture(scope="module")
def outsider(cluster, replicas, tmp_path_factory):
    outsider = Outsider(cluster, tmp_path_factory.mktemp("account"))
    with outsider.process as process:
        try:
            yield outsider
        finally:
            process.send_signal(signal.SIGCONT)
            process.terminate()
            print(outsider.log.read_text())
    assert process.returncode == 0
    assert "Traceback" not in outsider.log.read_text()


def test_expired_watch_and_rotated_token_lose_no_deletion(cluster, outsider):
    outsider.create("kept")
    outsider.wait("kept")
    outsider.process.send_signal(signal.SIGSTOP)
    outsider.give_token("second")
    outsider.kubectl("delete", "serviceaccount", "first")
    before = len(outsider.log.read_text())
    # A new API server has no history, so every watch expires, and it remembers no token as valid.
    with cluster.without_api_server():
        pass
    outsider.kubectl("delete", "service", "kept")
    outsider.process.send_signal(signal.SIGCONT)

    until(lambda: outsider.kubectl("get", "services", "-o", "name"), "the Service to be put back")
    outsider.create("later")
    outsider.wait("later")
    log = outsider.log.read_text()[before:]
    assert "does not accept the credentials" in log
    assert "The watch of each Service starts afresh" in log


def test_throttled_operator_still_converges(cluster, outsider):
    head = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "metadata": {"name": "narrow"}}
    # With no share, the API server takes one request at a time and answers the others with 429.
    limits = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    rule = {
        "subjects": [{"kind": "Group", "group": {"name": f"system:serviceaccounts:{outsider.NAMESPACE}"}}],
        "resourceRules": [{field: ["*"] for field in ("verbs", "apiGroups", "resources", "namespaces")}],
    }
    flow = {"priorityLevelConfiguration": {"name": "narrow"}, "matchingPrecedence": 100, "rules": [rule]}
    cluster.apply(
        head | {"kind": "PriorityLevelConfiguration", "spec": {"type": "Limited", "limited": limits}},
        head | {"kind": "FlowSchema", "spec": flow},
    )
    cluster.kubectl("wait", "--for=condition=Dangling=False", "--timeout=3m", "flowschema/narrow")

    # It then meets them all at once.
    names = [f"burst-{number}" for number in range(8)]
    outsider.process.send_signal(signal.SIGSTOP)
    outsider.create(*names)
    outsider.process.send_signal(signal.SIGCONT)
    outsider.wait(*names)
    assert cluster.metric(None, "apiserver_flowcontrol_rejected_requests_total", flow_schema="narrow") > 0
    cluster.kubectl("delete", "flowschema,prioritylevelconfiguration", "narrow")
