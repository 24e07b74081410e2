"""`glowplug check`."""

import os
import sys

import click


@click.command()
@click.argument("url")
@click.option("--model", metavar="NAME", help="The model or adapter to ask.  [default: the first served]")
@click.option("--ca-file", metavar="FILE", help="Trust this PEM file in place of the system's CAs.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option(
    "--repeats",
    type=click.IntRange(3, 100),
    default=5,
    show_default=True,
    metavar="N",
    help="How many later requests each path gets.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, 256),
    default=1,
    show_default=True,
    metavar="N",
    help="Also time requests of N prompts. That is real load.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long one request may take.",
)
def check(
    url: str, model: str | None, ca_file: str | None, as_json: bool, repeats: int, batch: int, timeout: int
) -> None:
    """Tell whether the vLLM server at URL is warm.

    Times the first request of each kind against later ones. Requests go one at a time, for two tokens
    each. They warm what they touch, so check a server that has just started. The API key is read from
    VLLM_API_KEY.

    Exits 0 if it is warm, 1 if something was cold, and 2 if it cannot tell.

    \b
    Examples:
      glowplug check http://localhost:8000
      glowplug check --ca-file ca.pem --json https://llm.example.com
    """
    import asyncio

    from glowplug_agent.api.names import API_KEY_ENV
    from glowplug_cli import terminal
    from glowplug_cli.check import measure, server, table, verdict

    try:
        address, tls = server.address_of(url, os.environ.get(API_KEY_ENV, "")), server.trust(ca_file)
    except server.CheckError as error:
        raise click.ClickException(str(error)) from None
    with table.progress_bar(terminal.console(stderr=True)) as progress:
        report = asyncio.run(
            measure.check(address, tls, measure.Options(model, repeats, batch, timeout), progress)
        )
    if as_json:
        click.echo(report.model_dump_json(indent=2))
    elif report.paths:
        with terminal.output() as console:
            table.show(report, console)
    if not report.paths:
        raise click.ClickException(report.message)
    sys.exit(verdict.EXIT_CODES[report.verdict])
