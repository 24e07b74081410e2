import psutil
import pytest

from tests.cluster import release
from tests.cluster.workload import Workload
from tests.rigs.cluster import control, leader_worker_set
from tests.rigs.require import skip_unless_ci

NAMESPACE = {
    "apiVersion": "v1",
    "kind": "Namespace",
    "metadata": {
        "name": control.OPERATOR_NAMESPACE,
        "labels": {"pod-security.kubernetes.io/enforce": "restricted"},
    },
}


def pytest_addoption(parser):
    parser.addoption("--module-order", choices=("forward", "reverse"), default="forward")


def pytest_collection_modifyitems(config, items):
    """Real engines come last. `make test` runs tests/engine meanwhile, and that has mostly ended by then."""
    items.sort(key=lambda item: item.path.name in ("test_monitoring.py", "test_serving.py"))
    if config.getoption("--module-order") == "reverse":
        modules = [item.path for item in reversed(items)]
        items.sort(key=lambda item: modules.index(item.path))


@pytest.fixture(scope="session")
def rig():
    """The cluster, with glowplug's image."""
    if reason := control.why_not():
        skip_unless_ci(reason)
    cluster = control.Cluster("test")
    cluster.install()
    image = cluster.build_image()
    with cluster.owned():
        cluster.up(image)
        cluster.save_images()
        yield cluster


@pytest.fixture(scope="module")
def cluster(rig):
    """A new cluster for each module, so that none has to clean up or can see what another has left.

    Only a process that a module starts outside the cluster could outlive it, and that fails the module.
    """
    before = psutil.Process().children()
    rig.reset()
    rig.apply(NAMESPACE)
    yield rig
    left = [child for child in psutil.Process().children() if child not in before]
    assert not left, f"This module left processes running. Stop them in the fixture that starts them: {left}"


@pytest.fixture(scope="module")
def operator(cluster):
    with release.installed(cluster):
        yield


@pytest.fixture(scope="module")
def lws(cluster):
    """LeaderWorkerSet's CRD, and the stand-in for its controller."""
    with leader_worker_set.installed(cluster):
        yield


@pytest.fixture(scope="module")
def workloads(cluster, operator):
    """Makes resources that last until the module ends."""
    made = []

    def make(name, spec):
        made.append(Workload(cluster, name, spec))
        made[-1].apply()
        return made[-1]

    yield make
    for workload in made:
        workload.delete()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The cluster is gone by the time somebody reads a failure, so the report holds its state."""
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for command in (
            "get pods,deployments -A",
            "get vllmd -o wide",
            "get events --field-selector type=Warning",
            "logs -l glowplug.dev/name --all-containers --prefix --ignore-errors --tail 30",
            f"logs -n {control.OPERATOR_NAMESPACE} deployment/glowplug --tail 30",
        ):
            try:
                text = cluster.kubectl(*command.split())
            except control.CommandError as error:
                text = str(error)
            report.sections.append((f"kubectl {command}", text))
    return report
