"""The HTTP session that kopf's watches use.

kopf accepts a session of ours, and has no public hook for three things that the operator needs. So they are
done in a middleware of that session, from the Kubernetes request that passes through it:

- Refresh the token. kopf keeps one for good, and exits if a new login gives the same one.
- Note that a watch is still sending requests, for the liveness probe.
- Note that a watch has listed again. kopf does not report what was deleted while a watch was broken.

This depends on how kopf uses the session, which is why pyproject.toml caps its version.
"""

import time
from collections.abc import Callable, Sequence

import aiohttp

from glowplug_operator.kube.client import Connection
from glowplug_operator.kube.cluster import WATCHED, path_of

# What one watch covers: a kind, and a namespace or None for all.
Scope = tuple[str, str | None]


def scopes(namespaces: Sequence[str]) -> list[Scope]:
    return [(kind, namespace) for kind in WATCHED for namespace in namespaces or (None,)]


def watch_session(
    connection: Connection,
    watched: Sequence[Scope],
    asked_at: dict[Scope, float],
    on_list: Callable[[Scope], None],
) -> aiohttp.ClientSession:
    """Keeps the time of each scope's last request in `asked_at`. Calls `on_list` when a list is answered."""
    paths = {path_of(*scope): scope for scope in watched}

    async def relay(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # A kubeconfig's server may have a path of its own.
        scope = next((scope for path, scope in paths.items() if request.url.path.endswith(path)), None)
        # Any other request is API discovery, which every watch is waiting for.
        asked_at.update(dict.fromkeys([scope] if scope else watched, time.monotonic()))
        if header := await connection.authorization():
            request.headers["Authorization"] = header
        request.server_hostname = connection.settings.tls_server_name
        response = await send(request)
        if response.status == 401:
            response.close()
            await connection.log_in_again()
            # kopf retries after a connection error.
            raise aiohttp.ClientConnectionError("The API server does not accept the credentials.")
        if scope and not {"watch", "continue"} & set(request.url.query):
            on_list(scope)
        return response

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=connection.tls),
        middlewares=[relay],
        proxy=connection.settings.proxy,
        trust_env=True,
        # A busy event loop reads seldom, and the default buffer holds only four Deployments.
        read_bufsize=1 << 19,
    )
