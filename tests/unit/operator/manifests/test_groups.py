import pytest

from glowplug_agent.api.errors import InputError
from glowplug_operator import manifests
from glowplug_operator.api import types
from glowplug_operator.controller.redact import without_values
from glowplug_operator.manifests.pinned_template import spec_hash
from tests.unit.operator.specs import document

NODE_FLAGS = ["--nnodes=2", "--node-rank=$(LWS_WORKER_INDEX)", "--master-addr=$(LWS_LEADER_ADDRESS)"]


def render(**spec):
    return manifests.render(types.parse(document(**{"nodes": 2} | spec)), "agent:1")


def engines(**spec):
    templates = render(**spec)[0]["spec"]["leaderWorkerTemplate"]
    return [templates[f"{role}Template"]["spec"]["containers"][0] for role in ("leader", "worker")]


def own_engine(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "vllm", **fields}]}}}


def test_the_service_holds_the_leaders_and_the_budget_every_pod():
    group, service, budget = render(replicas=3)
    assert (group["kind"], group["spec"]["replicas"]) == ("LeaderWorkerSet", 3)
    assert group["spec"]["leaderWorkerTemplate"]["size"] == 2
    assert group["spec"]["networkConfig"] == {"subdomainPolicy": "UniquePerReplica"}
    assert service["spec"]["selector"]["leaderworkerset.sigs.k8s.io/worker-index"] == "0"
    assert budget["spec"]["selector"] == {"matchLabels": {"glowplug.dev/name": "m"}}


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ({"gpus": 8}, ["--tensor-parallel-size=8", "--pipeline-parallel-size=2"]),
        ({"gpus": 1}, ["--pipeline-parallel-size=2"]),
        ({"gpus": 8, "args": ["-tp", 16]}, ["-tp", "16"]),
        ({"gpus": 8, "args": ["--data-parallel-size=16"]}, ["--data-parallel-size=16"]),
    ],
)
def test_tensor_parallelism_is_within_a_node_unless_args_choose(spec, sizes):
    leader, worker = engines(**spec)
    assert leader["args"] == ["acme/m", *sizes, *NODE_FLAGS]
    assert worker["args"] == [*leader["args"], "--headless"]


def test_a_worker_has_nothing_that_needs_an_api_server():
    probe = {"exec": None, "httpGet": {"path": "/health", "port": 8000}}
    leader, worker = engines(args=["--api-server-count=4"], **own_engine(livenessProbe=probe))
    assert leader["livenessProbe"]["httpGet"]["port"] == leader["ports"][0]["containerPort"]
    assert not worker.keys() & {"livenessProbe", "ports"}
    assert worker["args"][-1] == "--api-server-count=0"
    assert worker["readinessProbe"] == leader["readinessProbe"]


def test_a_decimal_quantity_is_text_since_the_crd_takes_no_other():
    for engine in engines(resources={"requests": {"cpu": 0.5}}):
        assert engine["resources"]["requests"]["cpu"] == "0.5"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"args": ["--nnodes", 2]}, "spec.args: with spec.nodes, glowplug gives each pod its `--nnodes`"),
        ({"args": ["--node_rank=0"]}, "spec.args: .* `--node-rank`. Remove it"),
        ({"args": ["--data-parallel-hybrid-lb"]}, "only the leader serves"),
        ({"args": ["--grpc"], "warmup": {"onFailure": "Serve"}}, "spec.nodes: `--grpc`"),
        (own_engine(command=["sh", "-c", "vllm serve acme/m"]), "spec.podTemplate: its script drops"),
        ({"name": "a" * 47}, "at most 46 characters"),
    ],
)
def test_what_cannot_make_a_group_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        render(**spec)


def test_one_node_is_the_same_as_none():
    assert render(nodes=1) == render(nodes=None)
    assert len({spec_hash(types.parse(document(nodes=nodes)).spec) for nodes in (None, 1)}) == 1


@pytest.mark.parametrize(
    ("spec", "reasons"),
    [({"args": ["--nnodes", 2]}, ["NodesNotSet"]), ({"args": ["--nnodes=1"]}, []), ({"nodes": 2}, [])],
)
def test_nnodes_without_nodes_gets_a_warning(spec, reasons):
    assert [each.reason for each in manifests.notices(types.parse(document(**spec)))] == reasons


def test_a_refusal_does_not_quote_a_groups_secrets():
    group = render(env=[{"name": "HF_TOKEN", "value": "hf_secret"}])[0]
    assert without_values("denied: hf_secret", group) == "denied: ***"
