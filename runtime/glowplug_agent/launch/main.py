"""The two ways to run the agent: beside vLLM's container, or with vLLM as its child."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path

from glowplug_agent.api import names
from glowplug_agent.api.config import AgentConfig
from glowplug_agent.api.errors import InputError
from glowplug_agent.caches.exchange import Exchange
from glowplug_agent.engine.discovery import Boots
from glowplug_agent.engine.http import Address
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.group import nodes
from glowplug_agent.group.nodes import Group
from glowplug_agent.launch import child_process
from glowplug_agent.launch.headers import header_values
from glowplug_agent.launch.install_plugin import install_plugin
from glowplug_agent.lifecycle.agent import Agent
from glowplug_agent.lifecycle.supervisor import STOPPING, Supervisor
from glowplug_agent.server.routes import serving

log = logging.getLogger("glowplug")


@contextlib.asynccontextmanager
async def running_agent(
    shared: Path,
    config: AgentConfig,
    fallback: Address | None,
    host: str | None,
    port: int,
    siblings_file: Path | None = None,
    group: Group | None = None,
) -> AsyncIterator[Agent]:
    """Runs the agent and its server. The port opens last, so `/healthz` shows that the plugin is there."""
    processes, headers = EngineProcesses(), header_values(config.warmup.headers, os.environ)
    caches = Exchange(shared, siblings_file, port, processes, observe_only=config.observe_only)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(caches.close)
        try:
            install_plugin(shared)
            await processes.listen(shared / names.SOCKET_FILE)
        except OSError as error:
            raise InputError(f"Cannot use the folder {shared}: {error.strerror or error}.") from None
        stack.callback(processes.close)
        boots = Boots(processes, fallback, headers)
        agent = Agent(processes, boots, config, shared, caches, siblings_file, group)
        try:
            await stack.enter_async_context(serving(agent, host, port))
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise InputError(f"Cannot listen on port {port}: {reason}. Choose another with --port.") from None
        exchange = functools.partial(caches.run, agent.engine_state)
        watches = boots.watch_without_plugin, boots.watch_rust, agent.health.watch
        async with _running(agent.run, *watches, exchange, *([agent.relay.run] if agent.relay else [])):
            yield agent


@contextlib.asynccontextmanager
async def running_sidecar(
    shared: Path,
    config: AgentConfig,
    fallback: Address,
    host: str | None,
    port: int,
    order_file: Path | None,
    siblings_file: Path | None = None,
    group: Group | None = None,
) -> AsyncIterator[Agent]:
    """Runs the agent with its supervisor, which follows orders, drains and detects hangs."""
    async with running_agent(shared, config, fallback, host, port, siblings_file, group) as agent:
        supervisor = Supervisor(agent, config, shared, order_file)
        watches = supervisor.watch_for_hangs, supervisor.watch_group
        async with _running(supervisor.follow_orders, supervisor.see_off, *watches):
            yield agent
            await supervisor.finish()


@contextlib.asynccontextmanager
async def _running(*jobs: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(_retry_forever(job)) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _retry_forever(work: Callable[[], Awaitable[None]]) -> None:
    """Runs a job again after any error, which must neither end vLLM nor leave the pod unwatched."""
    while True:
        try:
            return await work()
        except Exception:
            log.exception("The agent met an error that it does not expect, and goes on.")
            await asyncio.sleep(5)


def _set_up_log() -> None:
    logging.basicConfig(format="[glowplug] %(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)


def _fallback(url: str, api_key: str = "") -> Address:
    url = os.environ.get(names.ENGINE_URL_ENV) or url
    return Address(url.rstrip("/"), api_key or os.environ.get(names.API_KEY_ENV, ""))


def _path_in(variable: str) -> Path | None:
    return Path(path) if (path := os.environ.get(variable)) else None


def run_as_sidecar(shared: Path, config: AgentConfig, host: str | None, port: int) -> None:
    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        orders, siblings = _path_in(names.ORDER_FILE_ENV), _path_in(names.SIBLINGS_FILE_ENV)
        fallback = _fallback(names.DEFAULT_ENGINE_URL)
        group = nodes.find(os.environ.get(names.GROUP_ENV), 0, port, os.environ)
        async with running_sidecar(shared, config, fallback, host, port, orders, siblings, group):
            await stop.wait()

    _set_up_log()
    asyncio.run(main())


def run_with_child(
    command: Sequence[str], config: AgentConfig, host: str | None, port: int, group: Group | None = None
) -> int:
    """Runs `command` as a child process beside the agent, and returns its exit code."""

    async def main(shared: Path) -> int:
        engine_port = child_process.flag_value(command, "--port") or "8000"
        fallback = _fallback(
            f"http://127.0.0.1:{engine_port}", child_process.flag_value(command, "--api-key")
        )
        # A server that is there before the child has started is somebody else's.
        taken = await child_process.is_listening(fallback.url)
        async with running_agent(
            shared, config, None if taken else fallback, host, port, group=group
        ) as agent:

            def drain() -> None:
                agent.hold = STOPPING

            return await child_process.run(command, child_process.environment(os.environ, shared), drain)

    _set_up_log()
    with tempfile.TemporaryDirectory(prefix="glowplug-") as folder:
        return asyncio.run(main(Path(folder)))
