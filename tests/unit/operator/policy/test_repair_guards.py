"""Random fleets, faults, releases and restarts. The guards are checked from outside, at each write."""

import itertools
import json
import random
from collections import Counter
from datetime import timedelta

import pytest

from glowplug_operator.api import names, types
from tests.unit.operator.world import BAD_FLAGS, TICK, World

SEEDS, TICKS = 60, 200
RELEASES = ["bad release", "revert", "rollback"]
ACTIONS = ["Report", "Rewarm", "Restart", "Replace"]


class Watched(World):
    def __init__(self, *args, **spec):
        super().__init__(*args, **spec)
        # Each release and each request may bring one rollback.
        self.attempts, self.causes = 0, []

    @property
    def spec(self):
        return types.parse(self.objects[names.KIND]).spec

    def check_any_action(self):
        assert not self.spec.paused
        template = self.objects["Deployment"]["spec"]["template"]
        assert all(replica.template == template for replica in self.alive), "during a rollout"

    def check_intent(self, repair, earlier):
        spec, target = self.spec, self._replica(repair.pod)
        self.check_any_action()
        assert all(each.state != "Running" for each in earlier)
        assert target.ready
        assert repair.fallback or "silent" not in target.faults
        if repair.cause == "Requested" or repair.fallback:
            return
        assert ACTIONS.index(repair.action) <= ACTIONS.index(spec.drift.action)
        assert target.faults & ({"flush"} if repair.action == "Rewarm" else {"flush", "leak"})
        cooldown = timedelta(seconds=spec.drift.cooldown_seconds)
        for each in earlier:
            could_not_help = (each.cause, each.action, repair.cause) == ("Requested", "Rewarm", "Leaking")
            assert could_not_help or repair.started_at >= each.changed_at + cooldown
        own = [each for each in earlier if each.cause != "Requested"]
        assert sum(each.pod == repair.pod and not each.fallback for each in own) < spec.drift.max_attempts
        if repair.action != "Rewarm":
            leaking = [each for each in self.serving if "leak" in each.faults and "silent" not in each.faults]
            assert len(leaking) <= max(1, len(self.alive) / 2), "most pods need it"
            renewed = [each for each in own if each.action != "Rewarm" and each.state == "Succeeded"]
            assert repair.pod not in [each.replacement or each.pod for each in renewed], "a fresh pod"

    def check_rollback(self, rollback):
        template = self.objects["Deployment"]["spec"]["template"]
        assert not self.spec.paused
        assert (
            rollback.failed == template["metadata"]["annotations"][names.TEMPLATE_ANNOTATION] != rollback.to
        )
        if rollback.cause != "Requested":
            assert self.spec.rollout.on_failure == "Rollback"
            assert set(BAD_FLAGS) & set(self.spec.args), "a sound version"
        self.causes.append(rollback.cause)
        assert len(self.causes) <= self.attempts, "a loop"

    async def write_status(self, owner, status, version):
        rollback, before = types.Status.model_validate(status).rollback, self.status.rollback
        try:
            return await self._write_status(owner, status, version)
        finally:
            is_new = rollback and (before is None or before.started_at != rollback.started_at)
            if is_new and self.status.rollback == rollback:
                self.check_rollback(rollback)

    def tick(self):
        super().tick()
        assert not any({"--broken", "--crash", "--no-image"} & set(each.args) for each in self.serving)

    async def _write_status(self, owner, status, version):
        known = {repair.id for repair in self.status.repairs}
        repairs = types.Status.model_validate(status).repairs
        if repairs and repairs[-1].id not in known:
            self.check_intent(repairs[-1], repairs[:-1])
        if repairs and repairs[-1].step == "Retiring" != self.status.repairs[-1].step:
            assert not self.forbids_evictions
            assert sum(each.name != repairs[-1].pod for each in self.serving) >= self.spec.replicas
        return await super().write_status(owner, status, version)

    async def reconcile(self):
        """An order that waits for its agent is checked after each reconcile that the operator survives."""
        reconciler = self.reconciler
        await super().reconcile()
        for replica in self.serving if reconciler is self.reconciler else []:
            order = json.loads(replica.annotations.get(names.ORDER_ANNOTATION, "null"))
            if order and order["id"] != (replica.receipt and replica.receipt.id):
                self.check_any_action()
                floor = max(1, self.spec.replicas - self.spec.disruption_budget.max_unavailable)
                assert order["action"] == "Rewarm" or len(self.serving) > floor

    async def apply(self, manifest):
        assert not self.spec.paused
        assert manifest["spec"].get("replicas", 0) <= self.spec.replicas + bool(self.spec.replicas)
        return await super().apply(manifest)

    async def patch(self, kind, namespace, name, patch):
        if kind == "Pod" and (order := patch["metadata"]["annotations"].get(names.ORDER_ANNOTATION)):
            order, intent = json.loads(order), self.status.running_repair
            assert (intent.id, intent.pod) == (order["id"], name), "no intent was written"
            assert order["id"] not in [each.receipt.id for each in self.alive if each.receipt], "a repeat"
            self.check_any_action()
            assert "silent" not in self._replica(name).faults
            assert not any(each.receipt and each.receipt.state == "Running" for each in self.serving)
            if order["action"] == "Restart":
                others = len(self.serving) - 1
                assert others >= max(1, self.spec.replicas - self.spec.disruption_budget.max_unavailable)
                assert not self.forbids_evictions
        return await super().patch(kind, namespace, name, patch)


def disturb(world, rng):
    replica = rng.choice(world.serving) if world.serving else None
    kind = rng.choices(
        [
            "fault",
            "mend",
            "crash",
            "evict",
            "scale",
            "roll",
            "pause",
            "budget",
            "gpus",
            "ask",
            "kill",
            *RELEASES,
        ],
        [10, 2, 2, 1, 2, 1, 1, 1, 1, 2, 6, 1, 0.3, 0.5],
    )[0]
    world.attempts += kind in ("roll", *RELEASES)
    match kind:
        case "bad release":
            world.edit(args=[f"--seed={world.now}", rng.choice(BAD_FLAGS)])
        case "revert" if replica:
            world.edit(args=[arg for arg in replica.args if arg.startswith(("--seed", "--slow"))])
        case "rollback":
            world.annotate(names.ROLLBACK_ANNOTATION, f"{rng.choice(['Rollback', 'Retry'])}@{world.now}")
        case "fault" if replica:
            replica.faults.add(rng.choice(["flush", "flush", "leak", "leak", "pin", "deaf", "silent"]))
        case "mend" if replica:
            replica.faults -= {"silent", "pin", "deaf"}
        case "crash" if replica:
            replica.set_ready(False)
            replica.due = world.now + rng.choice([40, 200])
        case "evict" if replica:
            world.remove([replica], 1)
        case "scale":
            world.edit(replicas=rng.choice([0, 1, 2, 2, 3, 3, 4, 5]))
        case "roll":
            world.edit(args=[f"--seed={world.now}"])
        case "pause":
            world.edit(paused=not world.spec.paused and rng.random() < 0.7)
        case "budget":
            world.forbids_evictions = not world.forbids_evictions
        case "gpus":
            world.gpus = rng.choice([world.spec.replicas or 1, 99])
        case "ask" if replica:
            world.annotate(names.REPAIR_ANNOTATION, f"{rng.choice(ACTIONS[1:])}/{replica.name}@{world.now}")
        case "kill":
            world.kill_in = rng.randrange(8)


def has_ended(world):
    status = world.status
    if status.observed_generation != world.objects[names.KIND]["metadata"]["generation"]:
        return False
    if world.reason() == "RolledBack":
        return {each.annotations[names.TEMPLATE_ANNOTATION] for each in world.replicas} <= {
            status.rollback.to
        } and len(world.serving) == len(world.replicas) == world.spec.replicas
    has_no_way_back = world.spec.rollout.on_failure == "Halt" or any(
        "--slow" in each.args for each in world.serving
    )
    is_halted = has_no_way_back and status.condition("Stalled").status == "True"
    return is_halted or world.reason() in ("Warm", "ScaledToZero")


async def run(seed):
    rng = random.Random(seed)
    replicas = rng.randint(1, 5)
    world = Watched(
        rng.choice([replicas, 99]),
        replicas=replicas,
        rollout={
            "surgeWaitSeconds": 20,
            "onFailure": rng.choice(["Rollback", "Rollback", "Rollback", "Halt"]),
            "maxSlowdownPercent": 30,
            "maxSurge": rng.choice([1, 1, 2]),
        },
        disruptionBudget={"enabled": rng.random() < 0.4, "maxUnavailable": rng.choice([1, 1, 2, 5])},
        drift={
            "action": rng.choice([*ACTIONS, "Restart", "Replace", "Replace"]),
            "forSeconds": rng.choice([0, 10]),
            "cooldownSeconds": rng.choice([0, 30, 120]),
            "maxAttempts": rng.randint(1, 3),
        },
    )
    await world.settle()
    world.born_with = rng.choice([set(), set(), set(), {"leak"}, {"flush"}])
    seen = set()
    for _ in range(TICKS):
        if rng.random() < 0.2:
            disturb(world, rng)
        await world.run(TICK)
        seen |= {world.reason("Repairing"), *world.results}
        assert sum(each.receipt.state == "Running" for each in world.alive if each.receipt) <= 1

    world.gpus, world.forbids_evictions, world.kill_in = 99, False, None
    world.annotate(names.REPAIR_ANNOTATION, None)
    world.edit(paused=False, drift={"action": "Report"})
    for replica in world.alive:
        replica.faults.discard("silent")
    await world.until(lambda: not world.status.running_repair)
    # Whatever the last release was, it ends warm, rolled back with all its pods, or halted.
    await world.until(lambda: has_ended(world), 1800)
    if world.reason() != "Warm":
        world.edit(args=["--seed=last"])
    await world.settle()
    await world.run(20)
    assert world.status.rollback is None
    assert (len(world.replicas), world.marks) == (world.spec.replicas, [])
    repairs = world.status.repairs
    assert all(one.changed_at <= two.started_at for one, two in itertools.pairwise(repairs))
    return seen | set(world.causes)


@pytest.mark.timeout(600)
async def test_no_guard_is_ever_broken():
    seen = Counter()
    for seed in range(SEEDS):
        try:
            seen.update(await run(seed))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    # The runs must have met every guard and every ending.
    guards = "Paused RolloutInProgress LastReadyPod DisruptionBudget CoolingDown AttemptsExhausted"
    endings = [
        f"{action} {state}" for action in ACTIONS[1:] for state in ("Succeeded", "Failed", "Cancelled")
    ]
    causes = "WarmupFailed Crashing ImagePullFailed TooSlow Requested"
    assert {*guards.split(), "WarmupMissesTraffic", *endings, *causes.split()} - set(seen) == set()
