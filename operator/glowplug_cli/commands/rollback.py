"""`glowplug rollback`."""

import click

from glowplug_cli import options


@click.command()
@click.argument("name", callback=options.bare_name)
@click.option("--retry", is_flag=True, help="End a rollback, and roll out the spec again.")
@options.following
@options.cluster
def rollback(
    name: str,
    retry: bool,
    no_wait: bool,
    timeout: float | None,
    namespace: str | None,
    context: str | None,
    kubeconfig: str | None,
) -> None:
    """Go back to the last version whose pods were all warm.

    NAME is a VLLMDeployment. Its spec is not changed: the operator holds it back until you edit it, or
    retry it. To make the rollback last, apply the previous spec.

    \b
    Examples:
      glowplug rollback llama -n prod
      glowplug rollback llama --retry --timeout 30m
    """
    from glowplug_cli.ask import follow
    from glowplug_cli.ask.rollback import rollback as ask_for_rollback

    follow.run(
        ask_for_rollback(name, namespace, context, kubeconfig, retry=retry, wait=not no_wait, limit=timeout)
    )
