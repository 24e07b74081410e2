"""The commands that run beside vLLM: `glowplug run` and the sidecar's `glowplug agent`."""

import contextlib
import os
import sys
from pathlib import Path

import click

from glowplug_agent.api import names
from glowplug_cli import errors

port_option = click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=names.PORT,
    show_default=True,
    help="The port of /readyz, /status and /metrics.",
)
host_option = click.option("--host", help="The address of that port.  [default: all addresses]")
config_option = click.option("--config", metavar="FILE", help="A YAML file with a `warmup:` block.")


@click.command(context_settings={"allow_interspersed_args": False})
@port_option
@host_option
@config_option
@click.option(
    "--group",
    metavar="HOST,...",
    help=f"For a multi-node model: every node's agent, the leader's first, or `{names.LWS_GROUP}`.",
)
@click.option(
    "--node-rank",
    type=click.IntRange(0),
    help="This node's place in --group, from 0.  [default: the command's --node-rank]",
)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@errors.reporting_bad_input()
def run(
    port: int,
    host: str | None,
    config: str | None,
    command: tuple[str, ...],
    group: str | None = None,
    node_rank: int | None = None,
) -> None:
    """Run vLLM as a child process, and warm it.

    Signals go on to vLLM, and its exit code is this command's.

    \b
    Examples:
      glowplug run -- vllm serve meta-llama/Llama-3.1-8B
      glowplug run --config warmup.yaml -- vllm serve meta-llama/Llama-3.1-8B
      glowplug run --group gpu-a,gpu-b -- vllm serve MODEL --nnodes 2 --node-rank 0 ...
    """
    from glowplug_agent.api.errors import InputError
    from glowplug_agent.group import nodes
    from glowplug_agent.launch.main import run_with_child
    from glowplug_agent.warmup.user_requests import load_requests
    from glowplug_cli.config_file import load_agent_config

    settings = load_agent_config(config)
    if "lifecycle" in settings.model_fields_set:
        raise InputError(f"{config}: lifecycle: needs a pod. Remove it; vLLM's `--shutdown-timeout` drains.")
    # Check the requests now, so that a bad line is reported before the engine spends minutes starting.
    load_requests(settings.warmup)
    node = nodes.rank_in(command) if node_rank is None else node_rank
    sys.exit(run_with_child(command, settings, host, port, nodes.find(group, node, port, os.environ)))


@click.command(hidden=True)
@port_option
@host_option
@config_option
@errors.reporting_bad_input()
def agent(port: int, host: str | None, config: str | None) -> None:
    """Run as the sidecar of a vLLM container."""
    from glowplug_agent.caches.handshake import hold_engine
    from glowplug_agent.launch.install_plugin import install_plugin

    if folder := os.environ.get(names.DIR_ENV):
        # vLLM's container waits for this, so it comes before the slow imports. The agent reports a failure.
        with contextlib.suppress(OSError):
            hold_engine(Path(folder))
        with contextlib.suppress(OSError):
            install_plugin(Path(folder))

    from glowplug_agent.launch.main import run_as_sidecar
    from glowplug_cli.config_file import load_agent_config

    if not folder:
        raise click.ClickException(f"Set {names.DIR_ENV} to the folder that is shared with vLLM.")
    run_as_sidecar(Path(folder), load_agent_config(config), host, port)
