"""The watches, which are kopf's. This is the only module that knows of it."""

import asyncio
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, cast

import aiohttp
import kopf

from glowplug_operator.api import names
from glowplug_operator.api.types import Json
from glowplug_operator.kube.cache import INJECTED
from glowplug_operator.kube.client import TIMEOUT_SECONDS, Connection
from glowplug_operator.kube.cluster import KINDS, PAGE_SIZE, WATCHED, path_of

# The API server ends each watch after this long. That kopf asks again is the sign that it is alive.
RENEW_SECONDS = 60
RETRY_SECONDS = 2

# A kind, and a namespace or None for all.
Scope = tuple[str, str | None]


class Listener(Protocol):
    def seen(self, kind: str, change: str | None, raw: Json) -> None:
        """`change` is ADDED, MODIFIED or DELETED, or None for an item of a list."""

    def interrupted(self, scope: Scope) -> None:
        """A watch started afresh, and will never report what was deleted before that."""


def scopes(namespaces: Sequence[str]) -> list[Scope]:
    return [(kind, namespace) for kind in WATCHED for namespace in namespaces or (None,)]


def _selector(kind: str) -> tuple[str, str, str]:
    group, _, version = KINDS[kind][0].rpartition("/")
    return group, version, KINDS[kind][1]


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf copies every object twice to work out a difference, which event handlers never get."""

    def build(self, **_: Any) -> Any:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _settings(kinds: Sequence[str]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning needs the right to watch every namespace and CRD.
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffs()
    # An idle worker holds on to its last object.
    settings.queueing.idle_timeout = 0.1
    # By default kopf ends the process after a minute of errors.
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
    settings.networking.request_timeout = TIMEOUT_SECONDS
    settings.watching.server_timeout = RENEW_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    for kind in kinds:
        if WATCHED[kind]:
            settings.watching.label_selectors[_selector(kind)] = WATCHED[kind]
    return settings


async def _end_watchers() -> None:
    """When one watch fails, kopf closes the session under the others, and they would never end."""
    while left := [task for task in asyncio.all_tasks() if task.get_name().startswith("watcher for ")]:
        for task in left:
            task.cancel()
        await asyncio.wait(left, timeout=1)


class Watches:
    def __init__(self, connection: Connection, namespaces: Sequence[str]) -> None:
        self._connection, self._namespaces = connection, namespaces
        self.listener: Listener | None = None
        # When kopf last asked for each.
        self.asked_at: dict[Scope, float] = {}

    async def run(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        """Runs until SIGTERM or SIGINT. `clean_up` must end the tasks made since, or kopf waits for them."""
        self.asked_at = dict.fromkeys(scopes(self._namespaces), time.monotonic())
        others, tasks = asyncio.all_tasks(), list[asyncio.Task[Any]]()
        # One kopf has one watch of pods, and a selector cannot ask for one label or another.
        for kinds in ([kind for kind in WATCHED if kind != INJECTED], [INJECTED]):
            tasks += await kopf.spawn_tasks(
                registry=self._registry(kinds, None if tasks else clean_up),
                settings=_settings(kinds),
                standalone=True,
                # kopf would look up the user's name, and a pod's user id is not in /etc/passwd.
                identity=cast(Any, names.MANAGER),
                clusterwide=not self._namespaces,
                namespaces=self._namespaces,
            )
        await kopf.run_tasks(tasks, ignored=others)

    def _registry(
        self, kinds: Sequence[str], clean_up: Callable[[], Awaitable[None]] | None
    ) -> kopf.OperatorRegistry:
        """Event handlers only: the others add finalizers, which hang deletion once the operator is gone."""
        registry = kopf.OperatorRegistry()
        paths = {path_of(*scope): scope for scope in scopes(self._namespaces) if scope[0] in kinds}

        @kopf.on.login(registry=registry)
        async def log_in(**_: Any) -> kopf.AiohttpSession:
            # kopf's own search for credentials has another order, and could end at another cluster.
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._connection.tls),
                middlewares=[functools.partial(self._relay, paths)],
                proxy=self._connection.settings.proxy,
                trust_env=True,
                # A busy loop comes round seldom, and the default holds four Deployments.
                read_bufsize=1 << 19,
            )
            return kopf.AiohttpSession(server=self._connection.settings.host, aiohttp_session=session)

        @kopf.on.cleanup(registry=registry)
        async def stop(**_: Any) -> None:
            if clean_up:
                await clean_up()
            await _end_watchers()

        async def pass_on(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            if self.listener:
                self.listener.seen(param, event["type"], cast(Json, event["object"]))

        for kind in kinds:
            kopf.on.event(*_selector(kind), id=kind, param=kind, registry=registry)(pass_on)
        return registry

    async def _relay(
        self, paths: dict[str, Scope], request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """kopf has no hook for the start of a watch, and keeps a token for good. Its requests pass here."""
        # A kubeconfig's server may have a path of its own.
        scope = next((scope for path, scope in paths.items() if request.url.path.endswith(path)), None)
        # Until kopf has found out what the API server offers, it cannot start any watch.
        for waiting in [scope] if scope else paths.values():
            self.asked_at[waiting] = time.monotonic()
        if header := await self._connection.authorization():
            request.headers["Authorization"] = header
        request.server_hostname = self._connection.settings.tls_server_name
        response = await send(request)
        if response.status == 401:
            response.close()
            await self._connection.log_in_again()
            # kopf tries again after this error, but ends the process if a new login gives the old token.
            raise aiohttp.ClientConnectionError("The API server does not accept the credentials.")
        if scope and self.listener and response.ok and not {"watch", "continue"} & set(request.url.query):
            self.listener.interrupted(scope)
        return response
