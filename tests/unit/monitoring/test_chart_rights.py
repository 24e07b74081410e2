"""The chart's roles for users, and the operator's seccomp profile."""

import subprocess

import pytest
import yaml

from tests.rigs.cluster.control import CHART
from tests.rigs.paths import RIGS

ROLES = list(yaml.safe_load_all((CHART / "files/user-roles.yaml").read_text()))


def render(kind, *values):
    command = [RIGS / "cluster/helm.sh", "template", "glowplug", CHART, *(f"--set={each}" for each in values)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        each["metadata"]["name"]: each
        for each in yaml.load_all(text, yaml.CSafeLoader)
        if each and each["kind"] == kind
    }


def rights(*roles):
    rules = [rule for role in roles for rule in role["rules"] if rule["apiGroups"] == ["glowplug.dev"]]
    return {(kind, verb) for rule in rules for kind in rule["resources"] for verb in rule["verbs"]}


def test_user_roles_are_aggregated_and_an_admin_can_grant_the_operator_its_rights():
    found = render("ClusterRole")
    for level, shipped in zip(("view", "edit", "admin"), ROLES, strict=True):
        role = found[f"glowplug-{level}"]
        assert role["metadata"]["labels"][f"rbac.authorization.k8s.io/aggregate-to-{level}"] == "true"
        assert role["rules"] == shipped["rules"]
    assert set() < rights(found["glowplug"]) <= rights(*ROLES)


@pytest.mark.parametrize(
    ("kind", "values", "granted"),
    [
        ("ClusterRole", [], True),
        ("Role", ["watchNamespaces={a}"], False),
        ("Role", ["watchNamespaces={a}", "grantLeaderWorkerSets=true"], True),
    ],
)
def test_a_namespaced_release_gets_leader_worker_sets_only_if_it_asks(kind, values, granted):
    rules = render(kind, *values)["glowplug"]["rules"]
    assert any("leaderworkersets" in rule["resources"] for rule in rules) is granted


def test_user_roles_can_be_left_out_and_a_namespaced_release_has_none():
    assert list(render("ClusterRole", "userRoles.enabled=false")) == ["glowplug"]
    assert render("ClusterRole", "watchNamespaces={a}") == {}


@pytest.mark.parametrize(
    ("value", "profile"),
    [
        ("seccompProfile.type=None", None),
        ("seccompProfile.type=Unconfined", {"type": "Unconfined"}),
        # As after `helm upgrade --reuse-values` from a release that had no such value.
        ("seccompProfile=null", {"type": "RuntimeDefault"}),
    ],
)
def test_operators_seccomp_profile_can_be_removed_or_set(value, profile):
    pod = render("Deployment", value)["glowplug"]["spec"]["template"]["spec"]
    assert pod["securityContext"].get("seccompProfile") == profile
