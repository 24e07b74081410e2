"""Resources for the tests. GOOD and BAD go through both the models and a real API server."""

from glowplug_operator import manifests
from glowplug_operator.api import types


def document(name="m", **spec):
    spec = {"model": "acme/m", "image": "vllm/vllm-openai:v0.35.0"} | spec
    return {
        "apiVersion": "glowplug.dev/v1alpha1",
        "kind": "VLLMDeployment",
        "metadata": {"name": name},
        "spec": spec,
    }


def template(**spec):
    deployment, *_ = manifests.render(types.parse(document(**spec)), "agent:1")
    return deployment["spec"]["template"]


def _request(**fields):
    return document(warmup={"requests": [{"path": "/v1/completions", "body": {}} | fields]})


def _headers(*headers):
    return document(warmup={"headers": list(headers)})


def _cpu(quantity):
    return document(resources={"requests": {"cpu": quantity}})


def _toleration(**fields):
    return document(tolerations=[fields])


def _entries(count):
    return {f"{'a' * 180}.example/{n:063}": "v" * 63 for n in range(count)}


EVERYDAY = {
    "gpus": 1,
    "gpuResource": "amd.com/gpu",
    "resources": {"requests": {"cpu": 0.05, "memory": "64Mi"}, "limits": {"cpu": 2, "memory": "1Gi"}},
    "nodeSelector": {"kubernetes.io/os": "linux"},
    "tolerations": [{"key": "pool", "value": "models", "effect": "NoSchedule"}],
    "serviceAccountName": "models",
    "imagePullSecrets": [{"name": "registry"}],
    "commonLabels": {"team": "search", "app.kubernetes.io/part-of": "chat"},
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"example.com/scheme": "internal"}},
}
EMPTY = {"nodeSelector": {}, "tolerations": [], "imagePullSecrets": [], "commonLabels": {}}
EMPTY |= {"resources": {"requests": {}, "limits": {}}, "serviceAccountName": ""}

GOOD = {
    "least": document(),
    "longest name": document("a" * 63),
    "a group with the longest name": document("a" * 46, nodes=2),
    "one node with the longest name": document("b" * 63, nodes=1),
    "bare integer": document(args=["--max-num-seqs", 64]),
    "empty fields": document(args=None, warmup={"skip": None}),
    "zero": document(replicas=0, gpus=0, drift={"forSeconds": 0, "maxGrowth": "1.5Gi"}),
    "any body": _request(body={"stop": None, "nested": [{"a": 1.5}]}, count=1024),
    "file": _request(file={"name": "a.wav", "content": "YW\nJj\n"}),
    "repairs": document(drift={"action": "Replace", "cooldownSeconds": 0, "maxAttempts": 10}, paused=True),
    "guarded rollout": document(rollout={"onFailure": "Rollback", "maxSlowdownPercent": 0, "maxSurge": 2}),
    "surge of a share": document(rollout={"maxSurge": "25%"}),
    "expected answer": _request(expect={"contains": "Paris"}),
    "rollout": document(rollout={"strategy": "ReplaceFirst", "surgeWaitSeconds": 0}),
    "budget": document(disruptionBudget={"enabled": False, "maxUnavailable": 5, "waitSeconds": 1}),
    "empty cache": document(cache={}),
    "no sharing": document(cache={"share": False}),
    "no drain": document(lifecycle={"drainSeconds": 0, "hangSeconds": 0}),
    "slow load balancer": document(lifecycle={"drainDelaySeconds": 300}),
    "headers": _headers({"name": "X-A", "value": ""}, {"name": "X-B", "valueFrom": {"secretKeyRef": {}}}),
    "longest lists": document(args=["-x"] * 512, env=[{"name": f"A{n}"} for n in range(256)]),
    "suspect args": document(args=["--config=a.yaml", "--dtype half"]),
    "everyday fields": document(**EVERYDAY),
    "empty everyday fields": document(**EMPTY, service={"annotations": {}}),
    "quantities": document(
        resources={"limits": {"cpu": ".5", "memory": 2**36, "ephemeral-storage": "4e10", "rdma/hca": 0}}
    ),
    "unset quantity": _cpu(None),
    "claim": document(resources={"claims": [{"name": "gpu", "request": "big"}]}),
    "toleration with blanks": _toleration(key="a", operator="", value="", effect=""),
    "every taint": _toleration(operator="Exists"),
    "taint for a while": _toleration(key="a/b", operator="Exists", effect="NoExecute", tolerationSeconds=0),
    "label with no value": document(nodeSelector={"node-role.kubernetes.io/gpu": ""}),
    "largest maps": document(
        nodeSelector=_entries(64), commonLabels=_entries(64), service={"annotations": _entries(64)}
    ),
}

BAD = {
    "no model": (document(model=None), "model"),
    "flag for a model": (document(model="--model=x"), "spec.model"),
    "empty image": (document(image=""), "spec.image"),
    "name with a dot": (document("llama-3.1"), "names a Service"),
    "name with a digit first": (document("8b"), "names a Service"),
    "long name": (document("a" * 64), "names a Service"),
    "long name for a group": (document("a" * 47, nodes=2), "at most 46 characters"),
    "no nodes": (document(nodes=0), "spec.nodes"),
    "negative replicas": (document(replicas=-1), "spec.replicas"),
    "quoted gpus": (document(gpus="2"), "spec.gpus"),
    "bare decimal": (document(args=["--gpu-memory-utilization", 0.9]), "spec.args[1]"),
    "bare JSON": (document(args=["--speculative-config", {"method": "ngram"}]), "spec.args[1]"),
    "args as text": (document(args="--enforce-eager"), "spec.args"),
    "bare variable": (document(env=[{"name": "A", "value": 1}]), "spec.env[0].value"),
    "two sources": (document(env=[{"name": "A", "value": "", "valueFrom": {}}]), "not both"),
    "repeated variable": (document(env=[{"name": "A"}, {"name": "A"}]), "env"),
    "unknown field": (document(replica=2), "spec.replica"),
    "snake case": (document(warmup={"timeout_seconds": 5}), "spec.warmup.timeout_seconds"),
    "agent's field": (document(warmup={"requestsFile": "a"}), "spec.warmup.requestsFile"),
    "unknown step": (document(warmup={"skip": ["everything"]}), "spec.warmup.skip[0]"),
    "unknown policy": (document(warmup={"onFailure": "serve"}), "spec.warmup.onFailure"),
    "URL for a path": (_request(path="http://example.com/"), "spec.warmup.requests[0].path"),
    "no copies": (_request(count=0), "spec.warmup.requests[0].count"),
    "size with no unit": (document(drift={"maxGrowth": "512"}), "spec.drift.maxGrowth"),
    "size in MB": (document(drift={"maxGrowth": "512MB"}), "spec.drift.maxGrowth"),
    "empty claim": (document(cache={"claimName": ""}), "spec.cache.claimName"),
    "quoted share": (document(cache={"share": "false"}), "spec.cache.share"),
    "path for a claim": (document(cache={"claimName": "../a"}), "spec.cache.claimName"),
    "negative size": (document(drift={"maxGrowth": "-1Gi"}), "spec.drift.maxGrowth"),
    "bare size": (document(drift={"maxGrowth": 512}), "spec.drift.maxGrowth"),
    "size with a newline": (document(drift={"maxGrowth": "1Gi\n"}), "spec.drift.maxGrowth"),
    "name with a dash last": (document("llama-"), "name"),
    "image with a space": (document(image="vllm/vllm-openai v1"), "spec.image"),
    "unknown action": (document(drift={"action": "Reboot"}), "spec.drift.action"),
    "negative cool-down": (document(drift={"cooldownSeconds": -1}), "spec.drift.cooldownSeconds"),
    "duration": (document(drift={"cooldownSeconds": "30m"}), "spec.drift.cooldownSeconds"),
    "no attempts": (document(drift={"maxAttempts": 0}), "spec.drift.maxAttempts"),
    "Deployment's strategy": (document(rollout={"strategy": "Recreate"}), "spec.rollout.strategy"),
    "Deployment's field": (document(rollout={"maxUnavailable": 1}), "spec.rollout.maxUnavailable"),
    "no surge": (document(rollout={"maxSurge": 0}), "spec.rollout.maxSurge"),
    "surge in quotes": (document(rollout={"maxSurge": "2"}), "spec.rollout.maxSurge"),
    "surge of no share": (document(rollout={"maxSurge": "0%"}), "spec.rollout.maxSurge"),
    "warm-up's choice": (document(rollout={"onFailure": "Block"}), "spec.rollout.onFailure"),
    "percent sign": (document(rollout={"maxSlowdownPercent": "30%"}), "spec.rollout.maxSlowdownPercent"),
    "expectation of no text": (_request(path="/v1/embeddings", expect={"contains": "a"}), "requests[0]"),
    "expected number": (_request(expect={"contains": 42}), "spec.warmup.requests[0].expect.contains"),
    "bare expectation": (_request(expect="Paris"), "spec.warmup.requests[0].expect"),
    "empty expectation": (_request(expect={"contains": ""}), "spec.warmup.requests[0].expect.contains"),
    "long wait": (document(rollout={"surgeWaitSeconds": 86401}), "spec.rollout.surgeWaitSeconds"),
    "budget of none": (
        document(disruptionBudget={"maxUnavailable": 0}),
        "spec.disruptionBudget.maxUnavailable",
    ),
    "percentage": (
        document(disruptionBudget={"maxUnavailable": "5%"}),
        "spec.disruptionBudget.maxUnavailable",
    ),
    "quoted switch": (document(paused="true"), "spec.paused"),
    "negative drain": (document(lifecycle={"drainSeconds": -1}), "spec.lifecycle.drainSeconds"),
    "delay past the drain": (document(lifecycle={"drainDelaySeconds": 301}), "raise drainSeconds"),
    "header with no value": (_headers({"name": "X-A"}), "either value or valueFrom"),
    "header with a colon": (_headers({"name": "X-A:", "value": "b"}), "spec.warmup.headers[0].name"),
    "too many GPUs": (document(gpus=65), "spec.gpus"),
    "half a replica": (document(replicas=1.5), "spec.replicas"),
    "long model": (document(model="m" * 1025), "spec.model"),
    "too many args": (document(args=["-x"] * 513), "spec.args"),
    "too many variables": (document(env=[{"name": f"A{n}"} for n in range(257)]), "spec.env"),
    "too many requests": (
        document(warmup={"requests": [{"path": "/a", "body": {}}] * 65}),
        "spec.warmup.requests",
    ),
    "path to a host": (_request(path="//example.com/v1"), "spec.warmup.requests[0].path"),
    "path that climbs": (_request(path="/v1/../sleep"), "spec.warmup.requests[0].path"),
    "path with a query": (_request(path="/v1/completions?a=b"), "spec.warmup.requests[0].path"),
    "file in a folder": (_request(file={"name": "../a", "content": "YQ=="}), "requests[0].file.name"),
    "URL for a file": (_request(file={"name": "a", "content": "data:,a"}), "requests[0].file.content"),
    "list for a body": (_request(body=[]), "spec.warmup.requests[0].body"),
    "list for a template": (document(podTemplate=[]), "spec.podTemplate"),
    "memory in GB": (document(resources={"limits": {"memory": "48GB"}}), "spec.resources.limits.memory"),
    "negative quantity": (_cpu(-0.5), "spec.resources.requests.cpu"),
    "huge quantity": (_cpu(1e30), "spec.resources.requests.cpu"),
    "empty quantity": (_cpu(""), "spec.resources.requests.cpu"),
    "switch for a quantity": (_cpu(True), "spec.resources.requests.cpu"),
    "list for a quantity": (_cpu([4]), "spec.resources.requests.cpu"),
    "mapping for a quantity": (_cpu({"cores": 4}), "spec.resources.requests.cpu"),
    "neither request nor limit": (document(resources={"cpu": 4}), "spec.resources.cpu"),
    "GPU with no domain": (document(gpuResource="gpu"), "spec.gpuResource"),
    "bare node label": (document(nodeSelector={"gpu": True}), "spec.nodeSelector.gpu"),
    "node label with a space": (document(nodeSelector={"gpu": "NVIDIA H100"}), "spec.nodeSelector.gpu"),
    "key with a space": (document(nodeSelector={"gpu type": "a"}), "use keys such as"),
    "long key": (document(nodeSelector={"a" * 250 + "/name": "a"}), "use keys such as"),
    "too many node labels": (document(nodeSelector=_entries(65)), "spec.nodeSelector"),
    "toleration of nothing": (_toleration(effect="NoSchedule"), "give a key"),
    "value that only exists": (_toleration(key="a", operator="Exists", value="b"), "takes no value"),
    "seconds with no eviction": (_toleration(key="a", tolerationSeconds=5), "needs the effect NoExecute"),
    "unknown effect": (_toleration(key="a", effect="noschedule"), "spec.tolerations[0].effect"),
    "whole taint for a key": (_toleration(key="a=b:NoSchedule"), "spec.tolerations[0].key"),
    "account in capitals": (document(serviceAccountName="Models"), "spec.serviceAccountName"),
    "bare pull secret": (document(imagePullSecrets=["registry"]), "spec.imagePullSecrets[0]"),
    "pull secret with no name": (document(imagePullSecrets=[{}]), "spec.imagePullSecrets[0].name"),
    "selector's label": (document(commonLabels={"glowplug.dev/name": "a"}), "use another key"),
    "standard label": (document(commonLabels={"app.kubernetes.io/name": "a"}), "use another key"),
    "ReplicaSet's label": (document(commonLabels={"pod-template-hash": "a"}), "use another key"),
    "bare label": (document(commonLabels={"version": 2}), "spec.commonLabels.version"),
    "long label": (document(commonLabels={"a": "b" * 64}), "spec.commonLabels.a"),
    "Service with no pods": (document(service={"type": "ExternalName"}), "spec.service.type"),
    "no port": (document(service={"port": 0}), "spec.service.port"),
    "named port": (document(service={"port": "http"}), "spec.service.port"),
    "bare annotation": (document(service={"annotations": {"a": True}}), "spec.service.annotations.a"),
    "operator's annotation": (
        document(service={"annotations": {"glowplug.dev/applied-hash": "a"}}),
        "use another key",
    ),
}
