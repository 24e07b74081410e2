"""One VLLMDeployment in the test cluster, seen as its user sees it."""

import json
import time

from tests.rigs.cluster.control import CommandError

# Only a test that is going to fail waits this long.
PATIENCE_SECONDS = 180
ENGINE_PATIENCE_SECONDS = 1200


def resource(name, spec):
    return {
        "apiVersion": "glowplug.dev/v1alpha1",
        "kind": "VLLMDeployment",
        "metadata": {"name": name},
        "spec": spec,
    }


def until(check, what, seconds=PATIENCE_SECONDS, pause=0.5):
    """Returns the first true value of `check`."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value


class Workload:
    def __init__(self, cluster, name, spec):
        self.cluster, self.name, self.spec = cluster, name, spec
        self.selector = f"glowplug.dev/name={name}"
        self.url = f"http://{name}.default.svc.cluster.local.:8000"

    def apply(self, **changes):
        self.spec = self.spec | changes
        self.cluster.apply(resource(self.name, self.spec))

    def delete(self):
        self.cluster.kubectl("delete", "vllmd", self.name, "--ignore-not-found")

    def get(self):
        return self.cluster.read(
            f"/apis/glowplug.dev/v1alpha1/namespaces/default/vllmdeployments/{self.name}"
        )

    def condition(self, kind):
        """Empty until the operator has seen the present spec."""
        body = self.get()
        for condition in body["status"].get("conditions", []):
            if (
                condition["type"] == kind
                and condition["observedGeneration"] == body["metadata"]["generation"]
            ):
                return condition
        return {}

    def wait(self, kind, reason, status="True", seconds=PATIENCE_SECONDS):
        def reached():
            found = self.condition(kind)
            return (found.get("status"), found.get("reason")) == (status, reason) and found

        return until(reached, f"{self.name} to be {kind}={status} ({reason})", seconds)

    def is_ready(self):
        """Fails at once if waiting cannot help."""
        stalled = self.condition("Stalled")
        assert stalled.get("status") != "True", stalled["message"]
        return self.condition("Ready").get("status") == "True"

    def pods(self):
        found = self.cluster.read("/api/v1/namespaces/default/pods", labelSelector=self.selector)["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def pod(self):
        [pod] = self.pods()
        return pod

    def agent(self):
        """The one pod's /status, or nothing if it does not answer yet."""
        pods = [pod for pod in self.pods() if "podIP" in pod["status"]]
        try:
            return self.cluster.agent_status(pods[0]) if pods else {}
        except CommandError:
            return {}

    def endpoints(self):
        path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
        slices = self.cluster.read(path, labelSelector=f"kubernetes.io/service-name={self.name}")["items"]
        endpoints = [endpoint for each in slices for endpoint in each["endpoints"] or []]
        return [endpoint["targetRef"]["name"] for endpoint in endpoints if endpoint["conditions"]["ready"]]

    def events(self, reason):
        fields = f"involvedObject.uid={self.get()['metadata']['uid']},reason={reason}"
        return self.cluster.read("/api/v1/namespaces/default/events", fieldSelector=fields)["items"]

    def warning(self, reason):
        """The message of the one warning event with this reason."""
        [event] = until(lambda: self.events(reason), f"a {reason} event")
        assert event["type"] == "Warning"
        return event["message"]

    def post(self, path, body, key=""):
        # kube-proxy learns of an endpoint a moment after the API server does.
        until(self.is_routed, f"a route to {self.name}")
        return self.cluster.http(self.url + path, body, key=key)

    def is_routed(self):
        try:
            self.cluster.run("curl", "-sf", "--max-time", "5", f"{self.url}/health")
        except CommandError:
            return False
        return True

    def fault(self, pod, kind):
        """Gives the simulated engine of a pod, or of the pod of that name, one of stand_in.py's faults."""
        pod = self.cluster.get("pod", pod) if isinstance(pod, str) else pod
        self.cluster.http(f"http://{pod['status']['podIP']}:8000/fault", {"kind": kind})

    def evict(self, name):
        """Raises if a budget forbids it."""
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction"
        self.cluster.kubectl("create", "--raw", path, "-f", "-", text=json.dumps(body))

    def shell(self, script):
        return self.cluster.kubectl(
            "exec", self.pod()["metadata"]["name"], "-c", "vllm", "--", "sh", "-c", script
        )

    def kill_engine(self):
        self.cluster.kill_container(self.pod()["status"]["containerStatuses"][0]["containerID"])

    def leftovers(self):
        kinds = "deployments,replicasets,pods,services,endpointslices,poddisruptionbudgets"
        return self.cluster.kubectl("get", kinds, "-l", self.selector, "-o", "name").split()

    def public_text(self):
        """Everything about the resource that glowplug writes for others to read."""
        return "".join(
            [
                json.dumps(self.get()["status"]),
                self.cluster.kubectl("get", "events", "-o", "json"),
                self.cluster.kubectl("logs", "-n", "glowplug-system", "deployment/glowplug"),
                self.cluster.kubectl("logs", "-l", self.selector, "-c", "glowplug", "--tail=-1"),
            ]
        )
