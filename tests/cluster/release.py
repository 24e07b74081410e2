"""The Helm release of the operator in the test cluster."""

import contextlib
import re

from tests.cluster.workload import until
from tests.rigs.cluster.control import OPERATOR_NAMESPACE
from tests.rigs.paths import REPO


@contextlib.contextmanager
def installed(cluster, *options):
    """The operator, from its image and under the chart's RBAC. It must neither crash nor lack a right."""
    cluster.helm_install(*options or ("--set", "scrapeIntervalSeconds=2"))
    yield
    text = log(cluster)
    assert "Traceback" not in text
    assert not re.search(r"cannot \w+ resource", text)


def log(cluster):
    return cluster.kubectl("logs", "-n", OPERATOR_NAMESPACE, "deployment/glowplug")


def uninstall(cluster):
    cluster.run("helm", "uninstall", "glowplug", "-n", OPERATOR_NAMESPACE, "--ignore-not-found", "--wait")
    until(lambda: not cluster.get("pods", "-n", OPERATOR_NAMESPACE)["items"], "the operator to stop")


def apply_crd(cluster):
    """With kubectl, and so outside any release."""
    cluster.kubectl("apply", "-f", REPO / "crds")
    cluster.kubectl("wait", "--for=condition=Established", "--timeout=3m", "-f", REPO / "crds")
