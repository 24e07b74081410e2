"""One pod of the simulated cluster in `world.py`, with its agent."""

import copy
import json
import pickle

from glowplug_agent.api import speed
from glowplug_agent.api.siblings import Siblings
from glowplug_agent.api.status import Growth, Phase, Receipt, Trend
from glowplug_operator.api import names
from glowplug_operator.api.conditions import timestamp
from tests.unit.operator.fleet import at, offering, report, risen, worker

TICK, START_SECONDS, DRAIN_SECONDS = 5, 20, 10


def clone(value):
    """Faster than `copy.deepcopy`, on which the simulations would spend a third of their time."""
    return pickle.loads(pickle.dumps(value))


class Replica:
    """A pod and its agent.

    Faults: flush, leak, pin (Rewarm fails), deaf, silent, blind (no worker reports), broken (never warm).
    With `offers` it offers its caches once it is Ready. The flags in `BAD_FLAGS` make a bad version.
    """

    def __init__(self, world, name, template):
        self.world, self.name, self.template = world, name, clone(template)
        self.annotations, self.version = dict(template["metadata"]["annotations"]), world.next_version()
        self.created = self.changed = world.now
        self.placed = self.gone_at = self.receipt = self.due = None
        self.ready, self.boot, self.faults = False, 0, set()
        # A phase that the agent reports whatever the kubelet says, and a container's reason to wait.
        self.says = self.waits = None
        self.stage, self.learned = "imports", 0
        self.args, self.device = template["spec"]["containers"][0]["args"], world.device
        self.exits, self.has_served = 0, False

    @property
    def speed(self):
        """Its figures, judged by the gate that it has been told of."""
        timing = speed.Timing(name="decode", size=32, seconds=2 if "--slow" in self.args else 1)
        own = speed.SpeedReport(device=self.device, timings=[timing])
        if gate := Siblings.model_validate_json(self.annotations.get(names.SIBLINGS_ANNOTATION, "{}")).gate:
            for theirs in gate.speeds:
                own.slowdowns |= speed.slowdowns(own, theirs)
            if gate.max_slowdown_percent is not None and not (self.has_served or own.device in gate.passed):
                own.too_slow = own.slowdowns.get("decode", 0) > gate.max_slowdown_percent
        return own

    def set_ready(self, ready):
        self.ready, self.changed, self.version = ready, self.world.now, self.world.next_version()
        self.has_served |= ready

    def live(self):
        now, order = self.world.now, json.loads(self.annotations.get(names.ORDER_ANNOTATION, "null"))
        if self.placed is not None and "--no-image" in self.args:
            self.waits = "ErrImagePull"
        elif self.due is not None and now >= self.due and "--crash" in self.args:
            self.exits, self.due, self.version = (
                self.exits + 1,
                now + START_SECONDS,
                self.world.next_version(),
            )
        elif "too slow" in self.faults and not self.speed.too_slow:
            self.faults, self.due = set(), now + TICK
        elif self.due is not None and now >= self.due:
            self.due, failed = None, False
            if self.ready:
                failed = "pin" in self.faults
                self.faults -= set() if failed else {"flush"}
            else:
                self.boot, self.faults = self.boot + 1, set(self.world.faults_of(self.template))
                self.faults |= {"broken", "too slow"} if self.speed.too_slow else set()
                failed = "broken" in self.faults
                self.set_ready(not failed)
            if self.receipt and self.receipt.state == "Running":
                self.receipt.state = "Failed" if failed else "Succeeded"
        elif order and "deaf" not in self.faults and order["id"] != (self.receipt and self.receipt.id):
            self.receipt = Receipt(**order, state="Running" if order["boot"] == str(self.boot) else "Failed")
            if self.receipt.state == "Running":
                self.world.done.append((order["action"], self.name))
                self.due = now + TICK
                if order["action"] == "Restart":
                    self.due = now + DRAIN_SECONDS + START_SECONDS
                    self.set_ready(False)

    def report(self):
        if self.placed is None or "silent" in self.faults:
            return None
        trend = Trend(live=Growth(lasting_bytes=1 << 40)) if "leak" in self.faults else None
        workers = [worker(risen(device_frees=int("flush" in self.faults)), trend=trend)]
        workers = [] if "blind" in self.faults else workers
        phase = Phase.WARM if self.ready else Phase.FAILED if "broken" in self.faults else Phase.STARTING
        phase = self.says or phase
        fields = {"boot": str(self.boot), "order": copy.copy(self.receipt), "workers": workers}
        if self.ready or "too slow" in self.faults:
            fields["speed"] = self.speed
        if phase is Phase.STARTING:
            fields |= {"stage": self.stage, "message": f"vLLM is in the stage {self.stage}."}
        if phase is Phase.WARM and "offers" in self.faults:
            return offering(self.learned, **fields)
        return report(phase, **fields)

    def document(self):
        def condition(kind, holds, since, **more):
            return {"type": kind, "status": str(holds), "lastTransitionTime": timestamp(at(since)), **more}

        metadata = {"name": self.name, "uid": self.name, "resourceVersion": self.version}
        owners = [{"kind": "ReplicaSet", "name": "m-abc", "controller": True}]
        metadata |= {"namespace": "ns", "ownerReferences": owners}
        metadata |= {"labels": {"pod-template-hash": "abc", names.NAME_LABEL: "m"}}
        metadata |= {"annotations": dict(self.annotations), "creationTimestamp": timestamp(at(self.created))}
        if self.gone_at is not None:
            metadata["deletionTimestamp"] = timestamp(at(self.gone_at + 30))
        status = {"conditions": [condition("PodScheduled", False, self.created, reason=self.world.no_node)]}
        if self.placed is not None:
            conditions = [
                condition("PodScheduled", True, self.placed),
                condition("Ready", self.ready, self.changed),
            ]
            state = {"waiting": {"reason": self.waits}} if self.waits else {"running": {}}
            engine = {"name": "vllm", "state": state, "restartCount": self.exits}
            engine |= {"lastState": {"terminated": {"exitCode": 2}}} if self.exits else {}
            status = {"conditions": conditions, "containerStatuses": [engine]}
            status |= {} if self.world.mount_failure else {"podIP": "10.0.0.1"}
        return {"metadata": metadata, "spec": self.template["spec"], "status": status}
