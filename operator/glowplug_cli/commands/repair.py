"""`glowplug repair`."""

import click

from glowplug_cli import options


@click.command()
@click.argument("name", callback=options.bare_name)
@click.option(
    "--action",
    type=click.Choice(["Rewarm", "Restart", "Replace"], case_sensitive=False),
    metavar="Rewarm|Restart|Replace",
    help="The repair.  [default: the mildest that helps the pod's verdict]",
)
@click.option(
    "--pod", metavar="NAME", callback=options.bare_name, help="The pod.  [default: the one that drifts]"
)
@click.option("--all", "everyone", is_flag=True, help="Repair every Ready pod, one at a time.")
@options.following
@options.cluster
def repair(
    name: str,
    action: str | None,
    pod: str | None,
    everyone: bool,
    no_wait: bool,
    timeout: float | None,
    namespace: str | None,
    context: str | None,
    kubeconfig: str | None,
) -> None:
    """Ask the operator to repair a pod, and follow the repair.

    NAME is a VLLMDeployment. A Rewarm resets PyTorch's GPU cache while the pod serves. A Restart drains and
    restarts vLLM. A Replace warms a new pod first, and needs a spare GPU. The operator's guards still apply.

    \b
    Examples:
      glowplug repair llama -n prod
      glowplug repair llama --action Restart --pod llama-6c9f7d5b8-x2k4q
      glowplug repair llama --action Rewarm --all --timeout 10m
    """
    from glowplug_cli.ask import follow
    from glowplug_cli.ask.repair import repair as ask_for_repair
    from glowplug_operator.api.types import Action

    if pod and everyone:
        raise click.UsageError("Give --pod or --all, not both.")
    follow.run(
        ask_for_repair(
            name,
            namespace,
            context,
            kubeconfig,
            action=Action(action) if action else None,
            pod=pod,
            everyone=everyone,
            wait=not no_wait,
            limit=timeout,
        )
    )
