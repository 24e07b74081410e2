"""`glowplug status`."""

import click

from glowplug_cli import options


@click.command()
@click.argument("name", required=False, callback=options.bare_name)
@options.cluster
@click.option("--all-namespaces", "-A", is_flag=True, help="Look in every namespace.")
@click.option(
    "--output", "-o", type=click.Choice(["json", "wide"]), help="`wide` shows every step and every rank."
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, allow_dash=True),
    metavar="FILE|-",
    help="Write one self-contained page with charts.",
)
def status(
    name: str | None,
    namespace: str | None,
    all_namespaces: bool,
    context: str | None,
    kubeconfig: str | None,
    output: str | None,
    html: str | None,
) -> None:
    """Show each pod's warm-up, load, memory and drift, sick pods first.

    NAME is a VLLMDeployment, an injected workload or one pod. The agents are read through the API server,
    with your own credentials. Nothing is changed.

    \b
    Examples:
      glowplug status
      glowplug status llama -n prod --html llama.html
      kubectl glowplug -A -o json
    """
    import asyncio
    from pathlib import Path

    from glowplug_cli import terminal
    from glowplug_cli.status import gather, page, reader, text

    if html == "-" and output == "json":
        raise click.UsageError("`--html -` and `-o json` both need standard output. Give --html a file.")
    try:
        overview = asyncio.run(gather.overview(kubeconfig, context, namespace, all_namespaces, name))
    except reader.ReadError as error:
        raise click.ClickException(terminal.printable(str(error))) from None
    if html == "-":
        click.echo(page.render(overview).encode(), nl=False)
    elif html:
        Path(html).write_text(page.render(overview), encoding="utf-8")
        click.echo(f"Wrote {html}.", err=True)
    if output == "json":
        click.echo(overview.model_dump_json(indent=2))
    elif not html:
        with terminal.output() as console:
            text.show(overview, console, wide=output == "wide")
