"""A stand-in for LeaderWorkerSet's controller and pod webhook, which cannot be installed in the rig.

It makes the same StatefulSets, Services, revisions and pods, in the namespace `default`. It writes no status,
validates nothing, and knows no subgroups, exclusive placement or volume claims.
GLOWPLUG_TEST_LWS_CRD names a CRD file to install in place of the rig's, such as the published one.
"""

import asyncio
import base64
import contextlib
import copy
import hashlib
import json
import math
import os
import ssl
import subprocess
import sys
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.rigs.cluster.control import SCRIPT
from tests.rigs.paths import REPO, RIGS

NAME, GROUP, WORKER, KEY, REVISION, SIZE, REPLICAS, LEADER, SUBDOMAIN = (
    f"leaderworkerset.sigs.k8s.io/{each}"
    for each in (
        *("name", "group-index", "worker-index", "group-key", "template-revision-hash"),
        *("size", "replicas", "leader-name", "subdomainPolicy"),
    )
)
SETS = "/apis/leaderworkerset.x-k8s.io/v1/namespaces/default/leaderworkersets"
STATEFUL_SETS = "/apis/apps/v1/namespaces/default/statefulsets"
REVISIONS = "/apis/apps/v1/namespaces/default/controllerrevisions"
PODS, SERVICES = "/api/v1/namespaces/default/pods", "/api/v1/namespaces/default/services"
WEBHOOK_PORT = 9555


@contextlib.contextmanager
def installed(cluster):
    """Installs the CRD, and runs this module in the cluster's network."""
    crd = os.environ.get("GLOWPLUG_TEST_LWS_CRD") or RIGS / "cluster/leader-worker-set-crd.yaml"
    cluster.kubectl("apply", "--server-side", "-f", crd)
    cluster.kubectl("wait", "--for=condition=Established", "--timeout=3m", "-f", crd)
    command = [SCRIPT, "exec", sys.executable, "-m", __name__]
    with subprocess.Popen(command, env=cluster.env, cwd=REPO, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "The stand-in for LeaderWorkerSet did not start."
            yield
            assert process.poll() is None, "The stand-in for LeaderWorkerSet ended."
        finally:
            process.kill()


def admit(pod):
    """Adds what differs between the pods of one StatefulSet."""
    metadata, spec = pod["metadata"], pod["spec"]
    labels, ordinal = metadata["labels"], metadata["name"].rpartition("-")[2]
    if labels.get(WORKER) == "0":
        labels |= {GROUP: ordinal, KEY: hashlib.sha1(f"default/{metadata['name']}".encode()).hexdigest()}
        if SUBDOMAIN in metadata["annotations"]:
            spec["subdomain"] = metadata["name"]
    else:
        labels[WORKER] = ordinal
    first = {
        "LWS_LEADER_ADDRESS": f"{labels[NAME]}-{labels[GROUP]}.{spec['subdomain']}.default",
        "LWS_GROUP_SIZE": metadata["annotations"][SIZE],
        "LWS_WORKER_INDEX": labels[WORKER],
    }
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        others = [each for each in container.get("env", ()) if each["name"] not in first]
        container["env"] = [{"name": name, "value": value} for name, value in first.items()] + others
    return [
        {"op": "replace", "path": "/metadata/labels", "value": labels},
        {"op": "replace", "path": "/spec", "value": spec},
    ]


async def review(request):
    body = await request.json()
    asked = body.pop("request")
    patch = base64.b64encode(json.dumps(admit(asked["object"])).encode()).decode()
    answer = {"uid": asked["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
    return web.json_response(body | {"response": answer})


def webhook_configuration(authority):
    hook = {
        "name": "pods.leaderworkerset.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {
            "url": f"https://127.0.0.1:{WEBHOOK_PORT}/",
            "caBundle": base64.b64encode(authority).decode(),
        },
        "objectSelector": {"matchExpressions": [{"key": NAME, "operator": "Exists"}]},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        ],
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "lws"},
        "webhooks": [hook],
    }


def limits(spec):
    """The replicas, and the rollout's surge, unavailable groups and lowest partition."""
    replicas = spec.get("replicas", 1)
    rolling = spec.get("rolloutStrategy", {}).get("rollingUpdateConfiguration", {})

    def count(value, rounded):
        return rounded(int(value[:-1]) * replicas / 100) if isinstance(value, str) else value

    surge = min(replicas, count(rolling.get("maxSurge", 0), math.ceil))
    return replicas, surge, count(rolling.get("maxUnavailable", 1), math.floor), rolling.get("partition", 0)


def next_step(spec, leaders, revision, ready, updated):
    """The partition and replicas of the leaders' StatefulSet. `ready` and `updated` are sets of groups."""
    wanted, surge, unavailable, _ = limits(spec)
    if leaders is None:
        return 0, wanted
    present, partition = (
        leaders["spec"]["replicas"],
        leaders["spec"]["updateStrategy"]["rollingUpdate"]["partition"],
    )
    done = ready & updated

    def with_surge(to_do):
        return wanted + (surge if to_do > surge else max(0, to_do - unavailable))

    if leaders["metadata"]["labels"][REVISION] != revision:
        return min(wanted, present), wanted if present < wanted else with_surge(wanted)
    if present < wanted or (partition, present) == (0, wanted):
        return partition, wanted
    replicas = with_surge(len(set(range(wanted)) - done))
    if leaders["metadata"]["annotations"][REPLICAS] != str(wanted):
        return min(partition, wanted + surge), replicas
    # The rollout goes down from the last group, and each unready group below its window narrows that.
    front = max(set(range(present)) - done, default=-1) + 1
    lowest = max(0, front - (unavailable + present - wanted))
    reach = lowest + len(set(range(lowest)) - ready)
    for group in range(min(reach, present - 1), lowest - 1, -1):
        if group in ready - updated:
            break
        reach = group
    return min(reach, partition), replicas


def child(kind, name, owner, labels, annotations=None, **fields):
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    references = [reference | {"controller": True, "blockOwnerDeletion": True}]
    metadata = {"name": name, "labels": labels, "annotations": annotations, "ownerReferences": references}
    return {
        "apiVersion": "v1" if kind == "Service" else "apps/v1",
        "kind": kind,
        "metadata": metadata,
    } | fields


def headless_service(owner, selector):
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    return child("Service", owner["metadata"]["name"], owner, {NAME: selector[NAME]}, spec=spec)


def pod_template(template, labels, annotations):
    metadata = (template := copy.deepcopy(template)).setdefault("metadata", {})
    metadata["labels"] = metadata.get("labels", {}) | labels
    metadata["annotations"] = metadata.get("annotations", {}) | annotations
    return template


def is_shared(spec):
    return spec.get("networkConfig", {}).get("subdomainPolicy", "Shared") == "Shared"


def leader_set(lws, revision, partition, replicas):
    name, spec, metadata = lws["metadata"]["name"], lws["spec"], lws["metadata"]
    group, selector = spec["leaderWorkerTemplate"], {NAME: name, WORKER: "0"}
    wanted, surge, unavailable, lowest = limits(spec)
    annotations = {SIZE: str(group["size"])} | ({} if is_shared(spec) else {SUBDOMAIN: "UniquePerReplica"})
    template = group.get("leaderTemplate") or group["workerTemplate"]
    rolling = {"partition": max(partition, lowest), "maxUnavailable": max(1, surge + unavailable)}
    return child(
        *("StatefulSet", name, lws),
        metadata.get("labels", {}) | {NAME: name, REVISION: revision},
        metadata.get("annotations", {}) | {REPLICAS: str(wanted)},
        spec={
            "serviceName": name,
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": rolling},
            "template": pod_template(template, selector | {REVISION: revision}, annotations),
        },
    )


def worker_set(lws, leader, spec):
    """`spec` is that of the leader's revision, which during a rollout may be an earlier one."""
    name, group = leader["metadata"]["name"], spec["leaderWorkerTemplate"]
    selector = {key: leader["metadata"]["labels"][key] for key in (NAME, GROUP, KEY)}
    labels = selector | {REVISION: leader["metadata"]["labels"][REVISION]}
    return child(
        *("StatefulSet", name, leader),
        lws["metadata"].get("labels", {}) | labels,
        lws["metadata"].get("annotations"),
        spec={
            "serviceName": selector[NAME] if is_shared(spec) else name,
            "replicas": group["size"] - 1,
            "ordinals": {"start": 1},
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "template": pod_template(
                group["workerTemplate"], labels, {SIZE: str(group["size"]), LEADER: name}
            ),
        },
    )


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def is_leaving(body):
    return "deletionTimestamp" in body["metadata"]


def has_failed(pod):
    status = pod["status"]
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    restarted = status["phase"] in ("Pending", "Running") and any(each["restartCount"] for each in containers)
    return restarted or is_leaving(pod)


def owns(owner, body):
    return any(
        each["uid"] == owner["metadata"]["uid"] for each in body["metadata"].get("ownerReferences", ())
    )


class Controller:
    def __init__(self, http):
        self._http, self._changed = http, asyncio.Event()

    async def call(self, method, path, body=None, content_type="application/json"):
        data = json.dumps(body) if body else None
        async with self._http.request(
            method, path, data=data, headers={"Content-Type": content_type}
        ) as reply:
            answer = await reply.json()
            # A lost race is made good at the next change.
            if not reply.ok and reply.status not in (404, 409):
                print(f"LeaderWorkerSet's stand-in: {method} {path}: {answer['message']}", file=sys.stderr)
            return answer

    async def apply(self, path, body):
        path = f"{path}/{body['metadata']['name']}?fieldManager=lws&force=true"
        await self.call("PATCH", path, body, "application/apply-patch+yaml")

    async def named(self, path, lws):
        items = (await self.call("GET", f"{path}?labelSelector={NAME}={lws['metadata']['name']}"))["items"]
        return {each["metadata"]["name"]: each for each in items}

    async def watch(self, path):
        while True:
            async with self._http.get(f"{path}?watch=1") as reply:
                async for _ in reply.content.iter_any():
                    self._changed.set()
            await asyncio.sleep(1)

    async def run(self):
        while await self._changed.wait():
            self._changed.clear()
            for lws in (await self.call("GET", SETS))["items"]:
                if not is_leaving(lws):
                    await self.reconcile(lws)
            await asyncio.sleep(0.3)

    async def reconcile(self, lws):
        name, spec = lws["metadata"]["name"], lws["spec"]
        sets, pods, services, revisions = [
            await self.named(path, lws) for path in (STATEFUL_SETS, PODS, SERVICES, REVISIONS)
        ]
        # A StatefulSet's own revisions have its pods' labels too.
        revisions = {key: each for key, each in revisions.items() if owns(lws, each)}
        specs = {each["metadata"]["labels"][REVISION]: each["data"]["spec"] for each in revisions.values()}
        versioned = {
            key: spec.get(key, {}) | {"$patch": "replace"}
            for key in ("leaderWorkerTemplate", "networkConfig")
        }
        revision = hashlib.sha256(json.dumps(versioned, sort_keys=True).encode()).hexdigest()[:10]
        if revision not in specs:
            number = max((each["revision"] for each in revisions.values()), default=0) + 1
            names = (
                "ControllerRevision",
                f"{name}-{revision}-{number}",
                lws,
                {NAME: name, REVISION: revision},
            )
            await self.call("POST", REVISIONS, child(*names, revision=number, data={"spec": versioned}))
            specs[revision] = versioned
        if is_shared(spec) and name not in services:
            await self.call("POST", SERVICES, headless_service(lws, {NAME: name}))

        ready, updated = set(), set()
        for key, leader in pods.items():
            labels, workers = leader["metadata"]["labels"], sets.get(key)
            if labels[WORKER] != "0":
                continue
            leader |= {"apiVersion": "v1", "kind": "Pod"}
            if workers and {labels[REVISION], workers["metadata"]["labels"][REVISION]} == {revision}:
                updated.add(int(labels[GROUP]))
            if workers and is_ready(leader):  # noqa: SIM102
                if workers["status"].get("availableReplicas") == workers["spec"]["replicas"]:
                    ready.add(int(labels[GROUP]))
            if not is_leaving(leader):
                await self.keep_group(lws, leader, workers, pods, services, specs.get(labels[REVISION]))

        partition, replicas = next_step(spec, sets.get(name), revision, ready, updated)
        await self.apply(STATEFUL_SETS, leader_set(lws, revision, partition, replicas))
        wanted, *_, lowest = limits(spec)
        if not lowest and set(range(wanted)) <= ready & updated:
            for key, each in revisions.items():
                if each["metadata"]["labels"][REVISION] != revision:
                    await self.call("DELETE", f"{REVISIONS}/{key}")

    async def keep_group(self, lws, leader, workers, pods, services, spec):
        name, labels = leader["metadata"]["name"], leader["metadata"]["labels"]
        # The workers of an earlier leader of this name must not take the new one with them.
        own = [pod for pod in pods.values() if workers and owns(leader, workers) and owns(workers, pod)]
        policy = lws["spec"]["leaderWorkerTemplate"].get("restartPolicy", "RecreateGroupOnPodRestart")
        if policy == "RecreateGroupOnPodRestart" and any(map(has_failed, (leader, *own))):
            options = {"propagationPolicy": "Foreground", "preconditions": {"uid": leader["metadata"]["uid"]}}
            await self.call("DELETE", f"{PODS}/{name}", options)
            return
        if not is_shared(lws["spec"]) and name not in services:
            selector = {key: labels[key] for key in (NAME, GROUP)}
            await self.call("POST", SERVICES, headless_service(leader, selector))
        if spec and not workers and (lws["spec"].get("startupPolicy") != "LeaderReady" or is_ready(leader)):
            await self.call("POST", STATEFUL_SETS, worker_set(lws, leader, spec))


async def main():
    state = Path(os.environ["KUBECONFIG"]).parent
    client = ssl.create_default_context(cafile=state / "ca.crt")
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    for context in (client, server):
        context.load_cert_chain(state / "tls.crt", state / "tls.key")
    app = web.Application()
    app.router.add_post("/", review)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", WEBHOOK_PORT, ssl_context=server).start()
    async with aiohttp.ClientSession(
        "https://127.0.0.1:6443", connector=aiohttp.TCPConnector(ssl=client), timeout=aiohttp.ClientTimeout()
    ) as http:
        controller = Controller(http)
        hooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
        await controller.apply(hooks, webhook_configuration((state / "ca.crt").read_bytes()))
        # The API server takes a moment to call a new webhook, and a pod that it missed would stay wrong.
        metadata = {"name": "probe-0", "labels": {NAME: "probe", WORKER: "0"}, "annotations": {SIZE: "1"}}
        probe = {
            "metadata": metadata,
            "spec": {"subdomain": "a", "containers": [{"name": "a", "image": "a"}]},
        }
        while GROUP not in (await controller.call("POST", f"{PODS}?dryRun=All", probe))["metadata"]["labels"]:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        print("Started.", flush=True)
        await asyncio.gather(controller.run(), *map(controller.watch, (SETS, STATEFUL_SETS, PODS, SERVICES)))


if __name__ == "__main__":
    asyncio.run(main())
