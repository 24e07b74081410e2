"""`glowplug operator`."""

import re

import click

from glowplug_cli import options

_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def _namespaces(
    _context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    for value in values:
        if not re.fullmatch(_LABEL, value):
            raise click.BadParameter(f"{value!r} cannot name a namespace. Repeat the option for several.")
    return values


def _lease(_context: click.Context, _parameter: click.Parameter, value: str | None) -> tuple[str, str] | None:
    if value is None:
        return None
    if not re.fullmatch(rf"{_LABEL}/{_LABEL}(\.{_LABEL})*", value):
        raise click.BadParameter(f"{value!r} is not NAMESPACE/NAME, such as glowplug-system/glowplug.")
    namespace, _, name = value.partition("/")
    return namespace, name


@click.command()
@options.agent_image
@click.option(
    "--namespace",
    "-n",
    "namespaces",
    multiple=True,
    metavar="NAME",
    callback=_namespaces,
    help="Watch only this namespace. Repeat it for several.  [default: all]",
)
@click.option(
    "--scrape-interval",
    type=click.IntRange(1, 300),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How often each Ready pod's agent is read.",
)
@click.option(
    "--lease",
    metavar="NAMESPACE/NAME",
    callback=_lease,
    help="Act only while holding this Lease, so that several replicas can run.",
)
@click.option(
    "--health-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Serve /healthz, /readyz and /metrics on this port.",
)
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning"]), default="info", show_default=True
)
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def operator(
    agent_image: str,
    namespaces: tuple[str, ...],
    scrape_interval: int,
    lease: tuple[str, str] | None,
    health_port: int | None,
    log_level: str,
    log_format: str,
) -> None:
    """Run the operator, in a pod or against a kubeconfig.

    \b
    Examples:
      glowplug operator --agent-image registry.example.com/glowplug:0.1.0
      glowplug operator -n team-a -n team-b --log-format json
    """
    import asyncio
    import logging

    from glowplug_operator.manager import main
    from glowplug_operator.telemetry import logs

    logs.configure(log_level, as_json=log_format == "json")
    try:
        asyncio.run(main.run(agent_image, namespaces, scrape_interval, lease, health_port))
    except Exception as error:
        expected = isinstance(error, main.StartError)
        if expected and log_format == "text":
            raise click.ClickException(str(error)) from None
        logging.getLogger(__name__).critical("%s", error, exc_info=not expected)
        raise SystemExit(1) from None
