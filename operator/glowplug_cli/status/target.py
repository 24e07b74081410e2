"""Writes the commands that a message advises, so that a pasted one goes to the cluster that was read."""

import shlex
from dataclasses import dataclass

from glowplug_operator.api import names

_CLUSTER_OPTIONS = ("--context", "--kubeconfig")


def names_a_cluster(command: str) -> bool:
    return any(f" {option} " in command for option in _CLUSTER_OPTIONS)


@dataclass(frozen=True)
class Target:
    """A resource, with the cluster as the user named it. Each command is returned in backticks."""

    name: str
    namespace: str
    context: str | None = None
    kubeconfig: str | None = None

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def _cluster(self) -> list[str]:
        given = zip(_CLUSTER_OPTIONS, (self.context, self.kubeconfig), strict=True)
        return [f"{option} {shlex.quote(value)}" for option, value in given if value]

    def command(self, verb: str, *options: str) -> str:
        return names.command(verb, self.namespace, self.name, *options, *self._cluster)

    def kubectl(self, words: str, *rest: str) -> str:
        return f"`{' '.join(['kubectl', words, '-n', self.namespace, *rest, *self._cluster])}`"

    def withdrawal(self, annotation: str) -> str:
        """Returns the command that removes a request."""
        return self.kubectl(f"annotate {names.SHORT_NAME}/{self.name}", f"{annotation}-")
