"""Supervises a running engine: carries out orders, drains it, and restarts it if it hangs."""

import asyncio
import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Literal

from glowplug_agent.api import names
from glowplug_agent.api.config import ENGINE_START_SECONDS, KILL_SECONDS, AgentConfig
from glowplug_agent.api.status import Order, Phase, Receipt
from glowplug_agent.engine import discovery
from glowplug_agent.engine.discovery import Boot
from glowplug_agent.lifecycle import group, hang_detector
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.lifecycle.drain import drain
from glowplug_agent.lifecycle.rewarm import rewarm
from glowplug_agent.lifecycle.signal_files import SignalFiles
from glowplug_agent.lifecycle.state import Leave
from glowplug_agent.warmup import arena
from glowplug_agent.warmup.probe_request import probe_request_for

log = logging.getLogger("glowplug")

TICK_SECONDS = 0.5
# A deleted pod leaves its Service at once. One that stays must first fail its readiness probe twice.
SETTLE_SECONDS, RESTART_SETTLE_SECONDS = 5.0, 10.0
# With a tick, this lets the preStop hook end before vLLM does, so that the kubelet reports no failed hook.
SIGNAL_SECONDS = 1.0
MAX_ORDER_BYTES = 4096

STOPPING = "vLLM is shutting down."
RESTARTING = "vLLM is finishing its requests, and will be restarted to repair its memory."
STALLED = (
    "vLLM has requests and takes no step. It is restarted unless it goes on within `lifecycle.hangSeconds`."
)
HUNG = "vLLM had requests and took no step for `lifecycle.hangSeconds`, so it is being restarted."
DEAD = "vLLM's /health failed for `lifecycle.hangSeconds`, so it is being restarted."


class Supervisor:
    """Runs orders, draining and hang detection. A restarted agent resumes them from the journal."""

    def __init__(self, agent: Agent, config: AgentConfig, shared: Path, order_file: Path | None) -> None:
        self._agent, self._journal, self._config = agent, agent.journal, config
        self._shared, self._order_file = shared, order_file
        self._files = SignalFiles(shared)
        self._started = time.monotonic()
        # When a vLLM that was told to stop is killed.
        self._exit_by = math.inf

    def _save(self) -> None:
        self._journal.save(self._shared / names.JOURNAL_FILE)

    async def _tick(self) -> None:
        await asyncio.sleep(TICK_SECONDS)
        # To an agent that has just started, a running engine looks like none until it has reconnected.
        agent, reconnected = self._agent, self._started + 2 * discovery.GRACE_SECONDS
        while agent.record.boot and not agent.facts.boot and time.monotonic() < reconnected:  # noqa: ASYNC110
            await asyncio.sleep(TICK_SECONDS)

    # Orders

    def _read_order(self) -> Order | None:
        """Reads the pod's order annotation from its downward API file, which is empty if there is none."""
        if self._order_file:
            with contextlib.suppress(OSError, ValueError), self._order_file.open("rb") as file:
                return Order.model_validate_json(file.read(MAX_ORDER_BYTES))
        return None

    def _end_order(self, state: Literal["Succeeded", "Failed"], message: str) -> None:
        receipt = self._journal.receipt
        assert receipt
        receipt.state, receipt.message = state, message
        key = f"{receipt.action}/{state}"
        self._journal.ended[key] = self._journal.ended.get(key, 0) + 1
        self._save()
        log.info("%s %s: %s", receipt.action, state.lower(), message)

    async def follow_orders(self) -> None:
        """Carries out each new order once, and keeps its result in the journal."""
        journal = self._journal
        while True:
            await self._tick()
            order, receipt = self._read_order(), journal.receipt
            if order and (receipt is None or receipt.id != order.id):
                self._accept(order)
            if (receipt := journal.receipt) and receipt.state == "Running":
                await (self._rewarm(receipt) if receipt.action == "Rewarm" else self._await_boot(receipt))

    def _accept(self, order: Order) -> None:
        journal = self._journal
        journal.receipt, journal.ordered_at = Receipt(**order.model_dump(), state="Running"), time.time()
        if order.boot != self._agent.facts.boot:
            return self._end_order("Failed", "The order is for an engine that has stopped since.")
        if self._agent.facts.observing:
            return self._end_order("Failed", "This pod is only measured, and takes no orders.")
        if order.action == "Restart" and not (journal.leave and journal.leave.boot == order.boot):
            journal.leave = Leave(boot=order.boot, why=RESTARTING, stopping=False)
        return self._save()

    async def _rewarm(self, receipt: Receipt) -> None:
        boot = self._agent.boots.current()
        if boot is None or boot.id != receipt.boot:
            self._end_order("Failed", "The engine has stopped since the order was given.")
        elif problem := await rewarm(self._agent, boot, self._config.warmup):
            self._end_order("Failed", problem)
        else:
            self._end_order("Succeeded", f"Allocated an arena of {arena.describe(self._agent.members)}")

    async def _await_boot(self, receipt: Receipt) -> None:
        agent = self._agent
        if agent.facts.boot not in (None, receipt.boot) and agent.ready:
            self._end_order("Succeeded", "vLLM was restarted, and is Ready again.")
        elif agent.phase is Phase.FAILED and agent.record.boot != receipt.boot:
            self._end_order("Failed", agent.message)
        elif time.time() - self._journal.ordered_at > (limit := self._restart_seconds):
            self._end_order("Failed", f"vLLM was not Ready again within {limit} s. See its log.")

    @property
    def _restart_seconds(self) -> int:
        return (
            self._config.lifecycle.drain_seconds + ENGINE_START_SECONDS + self._config.warmup.timeout_seconds
        )

    # Stopping

    async def see_off(self) -> None:
        """Drains and stops vLLM when the preStop hook, a Restart order or a hang asks for that."""
        agent, journal, files = self._agent, self._journal, self._files
        told = ""
        while True:
            await self._tick()
            boot, in_pre_stop = agent.boots.current(), files.hook_is_waiting()
            if boot and in_pre_stop and not (journal.leave and journal.leave.boot == boot.id):
                # Without an API server of ours, nothing tells when its requests have ended.
                drained = not agent.may_have_served or bool(boot.obstacle)
                journal.leave = Leave(boot=boot.id, why=STOPPING, drained=drained, stopping=True)
                self._save()
            leave = journal.leave if boot and journal.leave and journal.leave.boot == boot.id else None
            if agent.relay:
                agent.relay.leaving = leave is not None
            if boot and leave and not leave.drained:
                deadline = self._config.lifecycle.drain_seconds
                await drain(agent, boot, settle=self._settle_seconds(leave), deadline=deadline)
                leave.drained = True
                self._save()
            elif in_pre_stop:
                await self._release_hook(boot)
            elif boot and leave and told != boot.id:
                told, self._exit_by = boot.id, time.monotonic() + KILL_SECONDS
                agent.members.tell("stop")
                # In case vLLM is too stuck to obey.
                files.fail_liveness()
            elif boot and not leave:
                # Not earlier: until another boot is seen, the old one's container may still be there.
                self._exit_by = math.inf
                files.pass_liveness()
            else:
                self._kill_if_overdue(leave)

    def _settle_seconds(self, leave: Leave) -> float:
        """How long requests may still come to a pod that is leaving its Service."""
        if self._agent.standing:
            return 0
        delay = self._config.lifecycle.drain_delay_seconds
        usual = SETTLE_SECONDS if leave.stopping else RESTART_SETTLE_SECONDS
        return usual if delay is None else usual - SETTLE_SECONDS + delay

    async def _release_hook(self, boot: Boot | None) -> None:
        """Lets SIGTERM through. A vLLM that is still starting may not act on that, so it is also killed."""
        has_requests = self._agent.members.has_requests
        if not (self._agent.may_have_served if boot else has_requests):
            self._files.kill_container()
        self._files.release_hook()
        self._exit_by = time.monotonic() + KILL_SECONDS
        await asyncio.sleep(SIGNAL_SECONDS)

    def _kill_if_overdue(self, leave: Leave | None) -> None:
        """Ends a vLLM that has not obeyed SIGTERM, unless its `--shutdown-timeout` is finishing requests."""
        processes = self._agent.members
        has_work = processes.has_requests or any(core.held for core in processes.cores)
        is_finishing = has_work and not (leave and leave.hung)
        if time.monotonic() > self._exit_by and not is_finishing:
            self._exit_by = math.inf
            self._files.kill_container()
            if leave:
                # This needs neither the hook nor a folder that can be written.
                processes.tell("exit")

    async def finish(self) -> None:
        """Waits until a vLLM that is being stopped has gone. Only a native sidecar is stopped after vLLM."""
        agent, leave = self._agent, self._journal.leave
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KILL_SECONDS + 4 * SIGNAL_SECONDS):
                while leave and leave.stopping and leave.boot == agent.facts.boot:  # noqa: ASYNC110
                    await asyncio.sleep(TICK_SECONDS / 5)

    # The other nodes

    async def watch_group(self) -> None:
        """Stops the leader's vLLM when one of its nodes leaves or dies, which has the group made again."""
        while self._agent.leader:
            await self._tick()
            if leave := group.reason_to_leave(self._agent, time.monotonic()):
                self._journal.leave = leave
                self._save()
                log.warning(leave.why)

    # Hangs

    async def watch_for_hangs(self) -> None:
        """Takes a stalled engine out of the Service, and has it restarted after `hangSeconds`."""
        agent, limit = self._agent, self._config.lifecycle.hang_seconds
        detector, probe, known = hang_detector.HangDetector(agent.members, limit), None, None
        try:
            while limit:
                await self._tick()
                boot, record, leave = agent.boots.current(), agent.record, self._journal.leave
                if record is not known:
                    known = record
                    probe = probe_request_for(record.engine, self._config.warmup) if record.engine else None
                # A warm-up has a time-out of its own, and its compiles may be long.
                is_leaving = leave and leave.boot == record.boot and leave.drained
                exempt = agent.warmup or agent.members.asleep or is_leaving
                if boot is None or boot.id != record.boot or probe is None or exempt:
                    detector.forget()
                    agent.hold, agent.in_doubt = "", False
                    continue
                # A warm-up that hung has timed out, and left no request open to show it.
                share = detector.share(boot, probe, suspect=bool(record.failure) and not agent.ready)
                agent.in_doubt = share >= hang_detector.ASK_AT
                agent.hold = STALLED if share >= hang_detector.LEAVE_AT else ""
                is_dead = agent.health.failing_seconds >= limit and not (leave and leave.boot == boot.id)
                if (hung := share >= 1) or is_dead:
                    why = HUNG if hung else DEAD
                    self._journal.hangs += 1
                    self._journal.leave = Leave(
                        boot=boot.id, why=why, drained=hung, stopping=False, hung=hung
                    )
                    self._save()
                    log.error(why)
        finally:
            detector.forget()
