"""`glowplug render`."""

import click

from glowplug_cli import options


@click.command()
@options.agent_image
@click.argument("file", metavar="FILE|-")
def render(agent_image: str, file: str) -> None:
    """Print the objects that a VLLMDeployment becomes.

    They are what the operator makes for each one in FILE. This needs no cluster.

    \b
    Examples:
      glowplug render examples/gpu.yaml
      kubectl get vllmd llama -o yaml | glowplug render -
    """
    from glowplug_agent.api.errors import InputError
    from glowplug_cli.render import render_file

    try:
        text, warnings = render_file(file, agent_image)
    except InputError as error:
        raise click.ClickException(str(error)) from None
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.echo(text, nl=False)
