"""The pods of `make bench-startup`: their manifests, and how one is started, timed and examined."""

import contextlib
import json
import queue
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import OUT
from glowplug_agent.api.status import Phase, Status
from glowplug_operator.api import types
from glowplug_operator.manifests import sidecar, storage
from tests.cluster.workload import ENGINE_PATIENCE_SECONDS, resource
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import Cluster, CommandError
from tests.rigs.engine import LLAMA, PROBE

PODS = "/api/v1/namespaces/default/pods"
SAVED = OUT / "startup"
# How often a starting pod is asked whether it has failed.
LOOK_SECONDS = 20

Json = dict[str, Any]


class StartError(Exception):
    pass


def spec_of(model: Path) -> Json:
    """A VLLMDeployment's spec, with the rig's probe in its worker."""
    spec: Json = engines.cold_gpu() | {"model": str(model), "args": [*LLAMA[1:], *PROBE]}
    container = spec["podTemplate"]["spec"]["containers"][0]
    container["env"].append({"name": "VLLM_SERVER_DEV_MODE", "value": "1"})
    # With no request, a stock pod would get less of a busy core than one that has an agent.
    container["resources"] = {"requests": {"cpu": "500m"}}
    return spec


def stock_deployment(name: str, model: Path, volume: Path) -> Json:
    """The same engine with no glowplug. Its probes ask /health as often, and its caches are in `volume`."""
    spec = spec_of(model)
    pod = spec["podTemplate"]["spec"] | {"enableServiceLinks": False}
    container, probes = pod["containers"][0], sidecar.engine_probes(ENGINE_PATIENCE_SECONDS)
    container |= {"image": spec["image"], "args": [spec["model"], *spec["args"]]}
    for probe in ("startupProbe", "readinessProbe"):
        container[probe] = probes[probe] | {"httpGet": {"path": "/health", "port": 8000}}
    container["env"] += sidecar.env_list(storage.environment(spec["image"]))
    container["volumeMounts"] += storage.mounts()
    caches, *scratch = storage.volumes(types.parse(resource(name, spec_of(model))).spec)
    pod["volumes"] += [{"name": caches["name"], "hostPath": {"path": str(volume)}}, *scratch]
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


@dataclass
class Counts:
    """What the rig's probe saw. A compile is a build or a read from disk, and a load is onto the GPU."""

    compiles: Counter[str]
    loads: Counter[str]
    allocations: int

    @property
    def kernels(self) -> list[str]:
        return sorted(self.compiles + self.loads)

    def __str__(self) -> str:
        counts = (
            f"{self.compiles.total()} compiles, {self.loads.total()} loads, {self.allocations} allocations"
        )
        return counts + (f" ({', '.join(self.kernels)})" if self.kernels else "")


@dataclass
class Pod:
    cluster: Cluster
    body: Json
    # When the API server announced it, in Unix time, and how long after that it was Ready.
    created: float
    seconds: float = 0

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def url(self) -> str:
        return f"http://{self.body['status']['podIP']}:8000"

    @property
    def is_ready(self) -> bool:
        conditions = self.body["status"].get("conditions", [])
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    @property
    def has_restarted(self) -> bool:
        kinds = (self.body["status"].get(kind, []) for kind in ("initContainerStatuses", "containerStatuses"))
        return any(container["restartCount"] for kind in kinds for container in kind)

    @property
    def has_agent(self) -> bool:
        return "initContainers" in self.body["spec"]

    def status(self) -> Status:
        return Status.model_validate(self.cluster.agent_status(self.body))

    def probe(self) -> Any:
        return self.cluster.http(f"{self.url}/collective_rpc", {"method": "probe_read"})["results"][0]

    def count(self, send: Callable[[], object]) -> Counts:
        before = self.probe()
        send()
        after = self.probe()
        compiles, loads = (Counter(after[key]) - Counter(before[key]) for key in ("compiles", "loads"))
        return Counts(compiles, loads, after["allocs"] - before["allocs"])

    def fuzz(self, seed: int) -> None:
        """From another process, since only the cluster's network reaches the pod."""
        program = f"from tests.rigs import traffic; traffic.fuzz({self.url!r}, {seed})"
        self.cluster.run(sys.executable, "-c", program)

    def cache_files(self) -> tuple[int, int]:
        """The size of its compile caches, and the Triton kernels in them that are younger than the pod."""
        find = ("find", storage.CACHE, "-type", "f", "-printf", r"%s %T@ %p\n")
        lines = self.cluster.kubectl("exec", self.name, "-c", "vllm", "--", *find).splitlines()
        files = [(int(size), float(at), Path(path)) for size, at, path in (x.split(" ", 2) for x in lines)]
        # A kernel's folder is named by its hash, and torch.compile keeps copies of some.
        new = {path.parent.name for _, at, path in files if path.suffix == ".cubin" and at > self.created}
        return sum(size for size, _, _ in files), len(new)

    def save(self, name: str) -> None:
        """Keeps its logs and its agent's status, as far as they can still be read."""
        SAVED.mkdir(parents=True, exist_ok=True)
        for container in self.body["spec"].get("initContainers", []) + self.body["spec"]["containers"]:
            with contextlib.suppress(CommandError):
                log = self.cluster.kubectl("logs", self.name, "-c", container["name"], "--timestamps")
                (SAVED / f"{name}.{container['name']}.log").write_text(log)
        (SAVED / f"{name}.pod-status.json").write_text(json.dumps(self.body["status"], indent=1))
        if self.has_agent:
            with contextlib.suppress(CommandError, KeyError):
                status = self.cluster.agent_status(self.body)
                (SAVED / f"{name}.status.json").write_text(json.dumps(status, indent=1))


def _look(pod: Pod) -> None:
    """Prints what a starting pod is doing, and gives up on one that has failed."""
    doing = pod.body["status"]["phase"]
    if pod.has_agent:
        with contextlib.suppress(CommandError, KeyError):
            doing = (status := pod.status()).message
            if status.phase is Phase.FAILED:
                raise StartError(doing)
    print(f"  {time.time() - pod.created:4.0f} s  {doing}", flush=True)


@contextlib.contextmanager
def started(cluster: Cluster, name: str, manifest: Json) -> Iterator[Pod]:
    """Applies the manifest, and gives the one pod that this adds once it is Ready. Saves it at the end.

    A watch times the pod, since polling as finely would take a good part of a core from it.
    """
    print(f"\nStarting the pod `{name}`", flush=True)
    known = {each["metadata"]["name"] for each in cluster.read(PODS)["items"]}
    pod, began, deadline = None, 0.0, time.monotonic() + ENGINE_PATIENCE_SECONDS
    try:
        with cluster.watching(PODS) as changes:
            # So that the watch is open when the pod is made.
            time.sleep(1)
            cluster.apply(manifest)
            while not (pod and pod.is_ready):
                if time.monotonic() > deadline:
                    raise StartError(f"The pod was not Ready after {ENGINE_PATIENCE_SECONDS} s.")
                try:
                    at, body = changes.get(timeout=LOOK_SECONDS)
                except queue.Empty:
                    if pod is None:
                        raise StartError(f"No pod was made:\n{cluster.kubectl('get', 'events')}") from None
                    _look(pod)
                    continue
                if body["metadata"]["name"] in known:
                    continue
                if pod is None:
                    pod, began = Pod(cluster, body, created=time.time()), at
                pod.body, pod.seconds = body, at - began
                if pod.has_restarted:
                    raise StartError(f"A container of the pod `{name}` restarted.")
        yield pod
    finally:
        if pod:
            pod.save(name)
