"""A cluster in memory, in virtual time, around the real Reconciler.

It models the API server, the Deployment and ReplicaSet controllers, the scheduler, a quota, evictions and
the agents. tests/cluster runs the same scenarios against the real ones.
"""

import itertools
import json
import math

from glowplug_operator.api import names, types
from glowplug_operator.api.conditions import timestamp
from glowplug_operator.controller.vllmdeployment import Reconciler, Services
from glowplug_operator.kube.cluster import ClusterError
from tests.unit.operator.fleet import at
from tests.unit.operator.replica import DRAIN_SECONDS, START_SECONDS, TICK, Replica, clone
from tests.unit.operator.specs import document

REVISION = names.REVISION_ANNOTATION
BAD_FLAGS = ("--broken", "--crash", "--no-image", "--slow")


class Killed(BaseException):
    """The operator's process ends here."""


def merged(old, patch):
    if not isinstance(patch, dict):
        return clone(patch)
    old = old if isinstance(old, dict) else {}
    changed = old | {key: merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in changed.items() if value is not None}


class World:
    def __init__(self, gpus=99, **spec):
        self._versions, self._names = itertools.count(1), itertools.count(1)
        resource = document(**spec)
        resource["metadata"] |= {"namespace": "ns", "uid": "ours", "generation": 1, "resourceVersion": "0"}
        self.objects, self.replicas, self.now = {names.KIND: resource}, [], 0
        self.gpus, self.quota, self.forbids_evictions, self.mount_failure = gpus, 99, False, ""
        self.refusal, self.born_with, self.pruned, self.no_node = None, set(), (), "Unschedulable"
        # The documents of the pods that the kubelet has ended, and its Evicted events by pod.
        self.is_overdue, self.ended, self.eviction_events = False, [], {}
        # What the operator wrote, its events, what happened to the pods, and each reason's last message.
        self.writes, self.events, self.done, self.created = [], [], [], 0
        self.said, self.pull_events = {}, []
        self.fewest_ready, self.kill_in, self.other_budgets = 99, None, []
        # The GPU model of the next pod, and the ReplicaSets, by their templates.
        self.device, self.replica_sets = "H100", {}
        self.restart_operator()

    # --- What tests do and see

    def restart_operator(self, image="agent:1"):
        self.reconciler, self._watched = Reconciler(Services(self, self, image), "ns", "m"), None

    def edit(self, **spec):
        generation = self.objects[names.KIND]["metadata"]["generation"] + 1
        self._change(names.KIND, {"metadata": {"generation": generation}, "spec": spec})

    def annotate(self, key, value):
        self._change(names.KIND, {"metadata": {"annotations": {key: value}}})

    def undo(self):
        """`kubectl rollout undo` puts back the previous ReplicaSet's template and annotations."""
        by_age = sorted(
            self.replica_sets.items(), key=lambda it: int(it[1]["metadata"]["annotations"][REVISION])
        )
        (template, previous), deployment = by_age[-2], self.objects["Deployment"]
        deployment["spec"]["template"] = json.loads(template)
        deployment["metadata"]["annotations"] = dict(previous["metadata"]["annotations"])

    async def reconcile(self):
        """As the controller does, it gathers only after a change, or while it is blocked."""
        watched = repr([self.objects, [(each.version, each.placed, each.gone_at) for each in self.replicas]])
        try:
            if (
                watched == self._watched and not self.reconciler.is_blocked
            ) or await self.reconciler.gather():
                self._watched = watched
                await self.reconciler.report(at(self.now))
        except Killed:
            self.restart_operator()

    async def run(self, seconds, operator=True):
        """Returns the operator's writes."""
        start = len(self.writes)
        for _ in range(seconds // TICK):
            self.tick()
            if operator:
                await self.reconcile()
        return self.writes[start:]

    async def until(self, check, seconds=900):
        for _ in range(seconds // TICK):
            if check():
                return
            await self.run(TICK)
        raise AssertionError(f"gave up with {self.status}")

    async def settle(self):
        await self.run(TICK)
        await self.until(lambda: self.reason() in ("Warm", "ScaledToZero") and self.replicas == self.alive)
        self.fewest_ready, self.created, self.events = len(self.serving), 0, []
        return self

    @property
    def status(self):
        return types.Status.model_validate(self.objects[names.KIND].get("status", {}))

    def reason(self, kind="Ready"):
        return getattr(self.status.condition(kind), "reason", None)

    @property
    def results(self):
        return [f"{repair.action} {repair.state}" for repair in self.status.repairs]

    @property
    def alive(self):
        return [replica for replica in self.replicas if replica.gone_at is None]

    @property
    def serving(self):
        return [replica for replica in self.alive if replica.ready]

    @property
    def marks(self):
        keys = (names.ORDER_ANNOTATION, names.DELETION_COST_ANNOTATION)
        return [replica.name for replica in self.alive if any(key in replica.annotations for key in keys)]

    # --- Kubernetes' controllers

    def next_version(self):
        return str(next(self._versions))

    def faults_of(self, template):
        return self.born_with | (
            {"broken"} if "--broken" in template["spec"]["containers"][0]["args"] else set()
        )

    def remove(self, replicas, count):
        def keep_order(replica):
            cost = int(replica.annotations.get(names.DELETION_COST_ANNOTATION, 0))
            return replica.placed is not None, replica.ready, cost, -replica.changed

        for replica in sorted(replicas, key=keep_order)[: max(0, count)]:
            replica.gone_at = self.now + (0 if replica.placed is None else DRAIN_SECONDS)

    def evict(self, replica, message, reason="Evicted", *, exits_with_0=False):
        replica.set_ready(False)
        self.replicas.remove(replica)
        self.ended.append(ended := replica.document())
        failed = {"phase": "Failed", "reason": reason, "message": message}
        ended["status"] |= {"phase": "Succeeded"} if exits_with_0 else failed
        self.eviction_events[f"involvedObject.uid={replica.name},reason=Evicted"] = [{"message": message}]

    def _record(self, deployment):
        """A Deployment copies its annotations to the ReplicaSet of its template."""
        template = deployment["spec"]["template"]
        annotations = deployment["metadata"].get("annotations", {})
        revision = {REVISION: str(deployment["metadata"]["generation"])}
        self.replica_sets[json.dumps(template, sort_keys=True)] = {
            "metadata": {"annotations": annotations | revision, "ownerReferences": [{"uid": "child"}]},
            "spec": {
                "template": merged(clone(template), {"metadata": {"labels": {"pod-template-hash": "abc"}}})
            },
        }

    def _roll(self, deployment):
        template, wanted = deployment["spec"]["template"], deployment["spec"]["replicas"]
        limits = deployment["spec"]["strategy"]["rollingUpdate"]
        self._record(deployment)
        new = [replica for replica in self.alive if replica.template == template]
        old = [replica for replica in self.alive if replica.template != template]
        if isinstance(surge := limits["maxSurge"], str):
            surge = math.ceil(wanted * int(surge[:-1]) / 100)
        missing = min(wanted - len(new), wanted + surge - len(self.alive))
        allowed = max(0, min(missing, self.quota - len(self.replicas)))
        self.replicas += [Replica(self, f"m-{next(self._names)}", template) for _ in range(allowed)]
        self.created += allowed
        self.remove(new, len(new) - wanted)
        floor = wanted - limits["maxUnavailable"]
        if (spare := len(old) + sum(replica.ready for replica in new) - floor) > 0:
            self.remove([replica for replica in old if not replica.ready], spare)
            self.remove([replica for replica in old if replica.ready], len(self.serving) - floor)

        conditions = []
        if allowed < missing:
            failure = {"type": "ReplicaFailure", "status": "True", "message": "forbidden: exceeded quota: q"}
            earlier = deployment.get("status", {}).get("conditions")
            conditions = earlier or [failure | {"lastTransitionTime": timestamp(at(self.now))}]
        if self.is_overdue:
            conditions = [{"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}]
        deployment["status"] = {"observedGeneration": deployment["metadata"]["generation"]}
        deployment["status"]["conditions"] = conditions

    def tick(self):
        self.now += TICK
        if (deployment := self.objects.get("Deployment")) and not deployment["spec"].get("paused"):
            self._roll(deployment)
        self.replicas = [each for each in self.replicas if each.gone_at is None or each.gone_at > self.now]
        for replica in self.alive:
            if replica.placed is None and sum(each.placed is not None for each in self.replicas) < self.gpus:
                replica.placed, replica.due = self.now, self.now + START_SECONDS
            replica.live()
        self.fewest_ready = min(self.fewest_ready, len(self.serving))

    # --- The API server and the agents, as the operator sees them

    def _change(self, kind, patch):
        if (changed := merged(self.objects[kind], patch)) != self.objects[kind]:
            self.objects[kind] = merged(changed, {"metadata": {"resourceVersion": self.next_version()}})
        return clone(self.objects[kind])

    def _may_be_killed(self):
        if self.kill_in is not None:
            self.kill_in -= 1
            if self.kill_in < 0:
                self.kill_in = None
                raise Killed

    def _write(self, what, change):
        self._may_be_killed()
        result = change()
        self.writes.append(what)
        self._may_be_killed()
        return result

    def _replica(self, name):
        return next((replica for replica in self.replicas if replica.name == name), None)

    async def get(self, kind, *_):
        return clone(self.objects.get(kind))

    async def pods(self, *_):
        return [replica.document() for replica in self.replicas] + clone(self.ended)

    async def find(self, kind, *_, **selectors):
        if kind == "PodDisruptionBudget":
            return self.other_budgets
        self.writes.append(f"list {kind}")
        if kind == "Event" and "reason=" not in selectors["fieldSelector"]:
            return self.pull_events
        if kind == "ReplicaSet":
            return clone(list(self.replica_sets.values()))
        if selectors.get("fieldSelector", "").endswith("Evicted"):
            return self.eviction_events.get(selectors["fieldSelector"], [])
        return [
            {"lastTimestamp": "2", "message": self.mount_failure},
            {"lastTimestamp": "1", "message": "old"},
        ]

    async def read(self, pod):
        return (replica := self._replica(pod.name)) and replica.report()

    async def apply(self, manifest):
        def change():
            live, new = self.objects.get(manifest["kind"], {}), clone(manifest)
            generation = live.get("metadata", {}).get("generation", 0) + 1
            new["metadata"] |= {"uid": "child", "generation": generation}
            for container in new["spec"].get("template", {}).get("spec", {}).get("containers", []):
                limits = container.get("resources", {}).get("limits", {})
                limits |= {name: str(amount) for name, amount in limits.items()}
            new["spec"].pop("paused", None)
            theirs = live.get("spec", {}).get("template", {}).get("metadata", {}).get("annotations", {})
            if restarted := theirs.get(names.RESTARTED_ANNOTATION):
                new["spec"]["template"]["metadata"]["annotations"][names.RESTARTED_ANNOTATION] = restarted
            self.objects[manifest["kind"]] = live | new
            return clone(live | new)

        if self.refusal and manifest["kind"] == "Deployment":
            raise self.refusal
        return self._write(manifest["kind"], change)

    async def write_status(self, _, status, version):
        if version != self.objects[names.KIND]["metadata"]["resourceVersion"]:
            raise ClusterError(409, "the object has been modified")
        status = {key: value for key, value in status.items() if key not in self.pruned}
        return self._write("status", lambda: self._change(names.KIND, {"status": status}))

    async def post_event(self, _, event, __):
        self._write(event.reason, lambda: self.events.append(event.reason))
        self.said[event.reason] = event.message

    async def patch(self, kind, _, name, patch):
        def change():
            replica.annotations = merged(replica.annotations, patch["metadata"]["annotations"])
            replica.version = self.next_version()

        if kind != "Pod":
            return self._write(f"patch {kind}", lambda: self._change(kind, patch))
        replica = self._replica(name)
        if replica is None or patch["metadata"].get("resourceVersion", replica.version) != replica.version:
            raise ClusterError(409, "the object has been modified")
        is_about_siblings = names.SIBLINGS_ANNOTATION in patch["metadata"]["annotations"]
        return self._write("siblings" if is_about_siblings else "Pod", change)

    async def try_eviction(self, *_):
        deployment, budget = self.objects["Deployment"], self.objects.get("PodDisruptionBudget")
        floor = deployment["spec"]["replicas"] - budget["spec"]["maxUnavailable"] if budget else 0
        if self.forbids_evictions or len(self.serving) <= floor:
            raise ClusterError(429, "Cannot evict pod as it would violate the pod's disruption budget.")
