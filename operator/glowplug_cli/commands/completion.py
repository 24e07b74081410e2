"""`glowplug completion`."""

import click


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the completion script for a shell.

    \b
    Examples:
      eval "$(glowplug completion bash)"    # in ~/.bashrc
      eval "$(glowplug completion zsh)"     # in ~/.zshrc, after compinit
      glowplug completion fish > ~/.config/fish/completions/glowplug.fish
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "glowplug", "_GLOWPLUG_COMPLETE").source())
