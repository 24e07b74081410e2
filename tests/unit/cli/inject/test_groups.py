"""The agents of a LeaderWorkerSet's group work together, unless that would leave the leader waiting."""

import json

import pytest

from glowplug_cli.inject.admission import admit
from glowplug_operator.api import names, owners
from tests.unit.cli.inject import manifests as m

LEADER = m.shell("vllm serve m --nnodes 2")
HEADLESS = m.shell("vllm serve m --nnodes 2 --headless")
RAY = m.shell("ray start --address=$(LWS_LEADER_ADDRESS):6379 --block")
EITHER = m.shell("if [ $I = 0 ]; then vllm serve m; else vllm serve m --headless; fi")
UNKNOWN = {"name": "other", "image": "acme/other"}


def group(leader=LEADER, worker=HEADLESS, **fields):
    made = m.leader_worker_set(leader and m.template(leader), m.template(worker))
    made["spec"]["leaderWorkerTemplate"] |= fields
    return made


def injected(given, *flags):
    """The pod templates, and the report."""
    [result], report = m.checked(json.loads(json.dumps(given)), *flags)
    held = result["spec"]["leaderWorkerTemplate"]
    return [held[key] for key in ("leaderTemplate", "workerTemplate") if key in held], report


def joins(pod):
    return any(
        m.variables(each).get("GLOWPLUG_GROUP") == "LeaderWorkerSet" for each in pod.get("initContainers", [])
    )


def only_measures(template):
    return json.loads(template["metadata"]["annotations"][names.CONFIG_ANNOTATION]).get("observeOnly", False)


@pytest.mark.parametrize(
    ("leader", "worker"), [(LEADER, HEADLESS), (LEADER, RAY), (LEADER, EITHER), (None, EITHER)]
)
def test_every_pod_of_a_group_joins_and_drains(leader, worker):
    templates, report = injected(group(leader, worker))
    assert "only measured" not in report
    for template in templates:
        assert joins(template["spec"])
        assert not only_measures(template)
        assert "preStop" in template["spec"]["containers"][0]["lifecycle"]
    assert len({each["spec"]["terminationGracePeriodSeconds"] for each in templates}) == 1


def test_only_the_leader_is_probed_and_takes_a_rewarm():
    templates, _ = injected(group(), "--drift-action=Rewarm")
    assert [m.is_gated(each["spec"]) for each in templates] == [True, False]
    assert [names.DRIFT_ACTION_ANNOTATION in each["metadata"]["annotations"] for each in templates] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("given", "flags", "words"),
    [
        (group(), ["--observe-only"], "gets the agent"),
        (group(m.shell("vllm serve m --grpc")), [], "only measured"),
        (group(UNKNOWN), [], "only measured"),
        (group(None, HEADLESS), [], "only measured"),
        (group(worker=UNKNOWN), [], "its worker pods get no agent"),
        (group(worker=m.shell("vllm serve m --grpc $ROLE")), [], "only measured"),
        (group(worker=m.shell("PYTHONPATH=/a vllm serve m --headless")), [], "the plugin will not load"),
    ],
)
def test_no_pod_joins_unless_all_can(given, flags, words):
    templates, report = injected(given, *flags)
    assert not any(joins(each["spec"]) for each in templates)
    assert "lifecycle" not in templates[-1]["spec"]["containers"][0]
    assert words in report


def test_naming_the_workers_container_lets_a_group_that_has_the_agent_join():
    given = group(worker=UNKNOWN)
    [result] = m.load(m.output(m.output(given), "--container=m/other"))
    held = result["spec"]["leaderWorkerTemplate"]
    assert joins(held["leaderTemplate"]["spec"])
    assert joins(held["workerTemplate"]["spec"])
    assert json.loads(m.output(result, "--remove")) == given


def test_a_group_from_a_release_that_only_measured_workers_is_updated_or_restored():
    old, original = m.sample("319c7c5-group"), m.sample("group")
    assert m.output(old, "--remove") == original
    assert m.output(old) == m.output(original, "--agent-image=agent:1") != old


@pytest.mark.parametrize(
    ("fields", "warns"),
    [
        ({"restartPolicy": "None"}, True),
        ({"restartPolicy": "Default"}, True),
        ({"restartPolicy": "None", "size": 1}, False),
        ({"restartPolicy": "RecreateGroupAfterStart"}, False),
        ({}, False),
    ],
)
def test_a_group_that_would_not_heal_gets_a_warning(fields, warns):
    assert injected(group(**fields))[1].count("Use RecreateGroupOnPodRestart") == warns


def test_kserves_leader_and_workers_join_and_a_prefill_on_one_node_does_not():
    spec = m.injected(m.inference_service(worker={}, prefill={}))["spec"]
    assert [joins(pod) for pod in (spec["template"], spec["worker"], spec["prefill"]["template"])] == [
        True,
        True,
        False,
    ]


def test_a_workload_that_is_no_group_does_not_join():
    assert not joins(m.pod_of(m.injected(m.deployment(LEADER))))
    assert not joins(admit(m.labelled_pod(LEADER), "agent:1").pod["spec"])


def admitted(container, *, leads, **fields):
    """As the pod is before LeaderWorkerSet's webhook, which adds the indexes that are missing here."""
    pod = m.labelled_pod(container, owner=("StatefulSet", "m" if leads else "m-0"), **fields)
    index = owners.WORKER_INDEX_LABEL if leads else owners.GROUP_INDEX_LABEL
    pod["metadata"]["labels"] |= {owners.GROUP_LABEL: "m", index: "0"}
    return admit(pod, "agent:1")


@pytest.mark.parametrize(("container", "leads"), [(LEADER, True), (HEADLESS, False), (RAY, False)])
def test_the_webhook_lets_each_pod_join_under_the_name_of_its_set(container, leads):
    pod = admitted(container, leads=leads).pod
    assert (joins(pod["spec"]), only_measures(pod), m.is_gated(pod["spec"])) == (True, False, leads)
    assert pod["metadata"]["labels"][names.WORKLOAD_LABEL] == "m"
    assert "only measured" not in pod["metadata"]["annotations"].get(names.WARNINGS_ANNOTATION, "")


def test_the_webhook_keeps_out_a_pod_that_is_only_measured():
    assert not joins(admitted(HEADLESS, leads=True).pod["spec"])
    assert not joins(admitted(HEADLESS, leads=False, annotations={"observe-only": "true"}).pod["spec"])


def test_the_agent_has_the_groups_variables_if_leader_worker_sets_webhook_came_first():
    given = {"LWS_LEADER_ADDRESS": "m-0.m.ns", "LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1"}
    env = [{"name": name, "value": value} for name, value in given.items()]
    [agent] = admitted(HEADLESS | {"env": env}, leads=False).pod["spec"]["initContainers"]
    assert agent["env"][:3] == env
