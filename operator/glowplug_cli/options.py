"""Options that several commands share."""

import re

import click

from glowplug_operator.api import names


def _image(_context: click.Context, _parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"\S+", value):
        raise click.BadParameter("should name an image, such as registry.example.com/glowplug:1.")
    return value


agent_image = click.option(
    "--agent-image",
    default=names.DEFAULT_IMAGE,
    show_default=True,
    metavar="IMAGE",
    callback=_image,
    help="glowplug's image, for the sidecar.",
)
