"""Upgrading the operator restarts no model pod, and pods do not need the operator.

The tests follow two resources through one upgrade, in this order.
"""

import json

import pytest

from glowplug_operator import manifests
from glowplug_operator.api import types
from tests.cluster import release
from tests.cluster.workload import until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import REPOSITORY, SCRIPT, TAG


def uids(workload):
    return {pod["metadata"]["uid"] for pod in workload.pods()}


def agent_image(template):
    return template["spec"]["initContainers"][0]["image"]


def make_without_a_spec_hash(cluster, workload):
    """Its Deployment had no annotations, and its pods had no drain, no liveness probe and no orders."""
    deployment, service, _ = manifests.render(types.parse(workload.get()), f"{REPOSITORY}:{TAG}")
    template = deployment["spec"]["template"]
    template["metadata"]["annotations"]["glowplug.dev/template-hash"] = "first"
    pod = template["spec"]
    del pod["terminationGracePeriodSeconds"]
    del pod["containers"][0]["lifecycle"], pod["containers"][0]["livenessProbe"]
    pod["volumes"][1]["downwardAPI"]["items"][1:] = []
    for child in (deployment, service):
        cluster.kubectl(
            "apply", "--server-side", "--field-manager=glowplug", "-f", "-", text=json.dumps(child)
        )


@pytest.fixture(scope="module")
def upgraded(cluster, workloads):
    recent, doomed = workloads("recent", engines.simulated()), workloads("doomed", engines.simulated())
    for workload in (recent, doomed):
        # The status is written after the last of the children.
        until(lambda workload=workload: workload.condition("Ready"), "the children")
    release.uninstall(cluster)

    first = workloads("first", engines.simulated())
    make_without_a_spec_hash(cluster, first)
    doomed.delete()
    for workload in (first, recent):
        until(workload.endpoints, "a warm pod, with no operator")
    served = first.post("/v1/completions", {"prompt": "Hi"})
    until(lambda: not doomed.leftovers(), "the deletion, with no operator")

    before = {workload: uids(workload) for workload in (first, recent)}
    cluster._call(SCRIPT, "ctr", "images", "tag", "--force", f"{REPOSITORY}:{TAG}", f"{REPOSITORY}:next")
    cluster.helm_install("--set", "scrapeIntervalSeconds=2,image.tag=next")
    for workload in before:
        workload.wait("Outdated", "OlderRendering")
    return first, recent, before, served


def test_pods_start_warm_up_and_serve_with_the_operator_stopped(cluster, upgraded):
    assert upgraded[-1]["choices"]


def test_upgrade_restarts_no_pod_and_nor_does_an_edit_of_replicas_or_drift(cluster, upgraded):
    first, recent, before, _ = upgraded
    for workload in (first, recent):
        workload.apply(replicas=2, drift={"action": "Rewarm"}, rollout={"strategy": "Surge"})
    for workload in (first, recent):
        until(workload.is_ready, "the second pod")
        assert before[workload] < uids(workload)
        assert len(cluster.get("replicasets", "-l", workload.selector)["items"]) == 1
        assert {agent_image(pod) for pod in workload.pods()} == {f"{REPOSITORY}:{TAG}"}
        workload.apply(replicas=1)


def test_edited_deployment_is_put_back_to_the_rendering_that_its_pods_have(cluster, upgraded):
    first, *_ = upgraded
    until(lambda: len(uids(first)) == 1, "the scale-down")
    before = uids(first)
    cluster.kubectl("set", "image", "deployment/first", "vllm=localhost/absent:1")

    def template():
        return cluster.get("deployment", "first")["spec"]["template"]

    until(lambda: "absent" not in json.dumps(template()), "the image")
    until(
        lambda: uids(first) == before and first.condition("Ready")["status"] == "True", "the first pod alone"
    )
    assert "livenessProbe" not in template()["spec"]["containers"][0]


def test_annotation_or_an_edit_of_the_pods_brings_the_new_rendering(cluster, upgraded):
    first, recent, *_ = upgraded
    cluster.kubectl("annotate", "vllmd", "first", "glowplug.dev/render=1")
    recent.apply(args=["--max-num-seqs=8"])
    for workload in (first, recent):
        workload.wait("Outdated", "Current", status="False")
        until(workload.is_ready, "the rollout")
        assert agent_image(workload.pod()) == f"{REPOSITORY}:next"
