"""Leader election on a Lease, with client-go's rules and default timings.

`kubernetes.aio.leaderelection` is not used: it relies on the wall clock, keeps leading while a renewal
hangs, exits on a refused connection, and never releases the Lease.
"""

import asyncio
import contextlib
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime

from glowplug_operator.api.types import Json
from glowplug_operator.kube.client import ClusterError, Connection
from glowplug_operator.kube.cluster import path_of

log = logging.getLogger(__name__)

# Standby replicas wait this long after they last saw the Lease change, each by its own clock.
LEASE_SECONDS = 15
# The leader acts for this long after it sent a renewal. The rest is for requests in flight.
ACT_SECONDS = 10.0
RENEW_SECONDS = 2.0
POLL_SECONDS = 1.0
REQUEST_SECONDS = 5.0


def own_identity() -> str:
    """Returns this replica's holder identity. It is the pod's name, so a restart retakes its own Lease."""
    return os.environ.get("POD_NAME") or f"{socket.gethostname()}_{secrets.token_hex(4)}"


def claimed(spec: Json, identity: str, now: datetime) -> Json:
    """Returns the Lease's spec as acquired or renewed by `identity`."""
    stamp = now.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    renewed = spec | {"holderIdentity": identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": stamp}
    if spec.get("holderIdentity") == identity:
        return renewed
    return renewed | {"acquireTime": stamp, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}


class Election:
    """One replica's part in the leader election."""

    def __init__(
        self,
        connection: Connection,
        namespace: str,
        name: str,
        identity: str,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._call, self._clock = connection.call_at_once, clock
        self._namespace, self._name, self._identity = namespace, name, identity
        self._path = path_of("Lease", namespace, name)
        self._seen: Json | None = None
        self._holder, self._expires_at = "", -math.inf
        self._leader_until = -math.inf
        self._last_error = ""

    def is_leader(self) -> bool:
        """Whether this replica may act. It reads the clock, so it is false once a paused process resumes."""
        return self._clock() < self._leader_until

    async def run(self, lead: Callable[[], Coroutine[None, None, None]]) -> None:
        """Runs `lead` whenever this replica holds the Lease. Cancel it to hand over."""
        try:
            while True:
                await self.campaign()
                if self.is_leader():
                    await self._lead_and_renew(lead)
                await asyncio.sleep(POLL_SECONDS)
        finally:
            await self.resign()

    async def _lead_and_renew(self, lead: Callable[[], Coroutine[None, None, None]]) -> None:
        log.info("Leading, as %s", self._identity)
        async with asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(lead())
            while self.is_leader():
                await asyncio.sleep(min(RENEW_SECONDS, self._leader_until - self._clock()))
                if self.is_leader():
                    await self.campaign(min(REQUEST_SECONDS, self._leader_until - self._clock()))
            leading.cancel()
        log.warning("No longer leading: the Lease was not renewed")

    async def campaign(self, patience: float = REQUEST_SECONDS) -> None:
        """Acquires or renews the Lease if it is free or ours. `patience` is the time-out in seconds."""
        failure = ""
        try:
            async with asyncio.timeout(patience):
                await self._claim()
        except (ClusterError, TimeoutError) as error:
            # 409: another replica was quicker.
            if not (isinstance(error, ClusterError) and error.code == 409):
                failure = str(error) or "timed out"
        if failure and failure != self._last_error:
            log.warning("The Lease %s/%s is out of reach: %s", self._namespace, self._name, failure)
        self._last_error = failure

    async def _claim(self) -> None:
        began, lease = self._clock(), await self._read()
        self._observe(lease)
        if self._holder not in ("", self._identity) and self._clock() < self._expires_at:
            self._leader_until = -math.inf
            return
        spec = claimed(self._seen or {}, self._identity, datetime.now(UTC))
        if lease is None:
            body = {"metadata": {"name": self._name}, "spec": spec}
            await self._call("POST", path_of("Lease", self._namespace), body)
        else:
            await self._call("PUT", self._path, lease | {"spec": spec})
        self._leader_until = began + ACT_SECONDS

    async def _read(self) -> Json | None:
        try:
            return await self._call("GET", self._path)
        except ClusterError as error:
            if error.code == 404:
                return None
            raise

    def _observe(self, lease: Json | None) -> None:
        spec = None if lease is None else lease.get("spec", {})
        if spec == self._seen:
            return
        self._seen = spec
        self._expires_at = self._clock() + (spec or {}).get("leaseDurationSeconds", LEASE_SECONDS)
        # If the Lease was deleted, its last holder may still be acting, so it is not forgotten.
        if spec is not None and (holder := spec.get("holderIdentity") or "") != self._holder:
            self._holder = holder
            if holder not in ("", self._identity):
                log.info("Standing by: %s leads", holder)

    async def resign(self) -> None:
        """Stops leading and releases the Lease, so that a standby need not wait for it to expire."""
        self._leader_until = -math.inf
        with contextlib.suppress(ClusterError, TimeoutError):
            async with asyncio.timeout(REQUEST_SECONDS):
                lease = await self._read()
                if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
                    await self._call(
                        "PUT", self._path, lease | {"spec": lease["spec"] | {"holderIdentity": ""}}
                    )
                    log.info("Gave the Lease up")
