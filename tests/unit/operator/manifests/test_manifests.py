import json

import pytest

from glowplug_agent.api.config import AgentConfig
from glowplug_agent.api.errors import InputError
from glowplug_operator import manifests
from glowplug_operator.api import types
from glowplug_operator.controller.redact import without_values
from tests.unit.operator.specs import document, template

SECRET = {"secretKeyRef": {"name": "s", "key": "k"}}
PLUGIN = "/run/glowplug/plugin"


def engine(**spec):
    return template(**spec)["spec"]["containers"][0]


def agent(**spec):
    return template(**spec)["spec"]["initContainers"][0]


def variables(container):
    found = {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in container["env"]}
    assert len(found) == len(container["env"])
    return found


def containers(*items):
    return {"spec": {"containers": list(items)}}


def vllm(**fields):
    return containers({"name": "vllm", **fields})


@pytest.mark.parametrize(
    ("gpus", "args", "passed"),
    [
        (1, ["--max-num-seqs", 64], ["--max-num-seqs", "64"]),
        (2, [], ["--tensor-parallel-size=2"]),
        (4, ["-tp=2", "-pp=2"], ["-tp=2", "-pp=2"]),
        (0, ["$(DIR)", '--x={"a":1}'], ["$(DIR)", '--x={"a":1}']),
    ],
)
def test_args_follow_the_model_and_the_entry_point_is_kept(gpus, args, passed):
    container = engine(gpus=gpus, args=args)
    assert container["args"] == ["acme/m", *passed]
    assert "command" not in container
    assert container.get("resources", {}).get("limits") == ({"nvidia.com/gpu": gpus} if gpus else None)


@pytest.mark.parametrize("place", ["env", "podTemplate"])
@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ({"name": "PYTHONPATH", "value": "/mine"}, f"{PLUGIN}:/mine"),
        ({"name": "PYTHONPATH", "value": ""}, PLUGIN),
        ({"name": "PYTHONPATH", "valueFrom": SECRET}, f"{PLUGIN}:$(GLOWPLUG_USER_PYTHONPATH)"),
        ({"name": "VLLM_PLUGINS", "value": "a,b"}, "a,b,glowplug"),
        ({"name": "VLLM_PLUGINS"}, "glowplug"),
        ({"name": "VLLM_PLUGINS", "value": "glowplug,a"}, "glowplug,a"),
        ({"name": "HF_HOME", "value": "/models"}, "/models"),
    ],
)
def test_users_own_variable_is_kept(place, own, wanted):
    container = engine(env=[own]) if place == "env" else engine(podTemplate=vllm(env=[own]))
    assert variables(container)[own["name"]] == wanted


def test_no_allowlist_is_invented_and_a_path_from_env_from_is_kept():
    found = variables(engine(podTemplate=vllm(envFrom=[{"configMapRef": {"name": "c"}}])))
    assert "VLLM_PLUGINS" not in found
    assert found["PYTHONPATH"] == f"{PLUGIN}:$(PYTHONPATH)"


def test_variables_keep_the_order_in_which_they_refer_to_each_other():
    own = [{"name": "DIR", "value": "/d"}, {"name": "HF_HOME", "value": "$(DIR)"}]
    own += [{"name": "PYTHONPATH", "valueFrom": SECRET}]
    order = list(variables(engine(env=own)))
    assert order[-4:] == ["DIR", "HF_HOME", "GLOWPLUG_USER_PYTHONPATH", "PYTHONPATH"]


def test_agent_gets_the_api_key_and_no_other_secret():
    own = [{"name": name, "valueFrom": SECRET} for name in ("HF_TOKEN", "PART")]
    found = variables(agent(env=[*own, {"name": "VLLM_API_KEY", "value": "k-$(PART)"}]))
    assert (found["PART"], found["VLLM_API_KEY"]) == (SECRET, "k-$(PART)")
    assert "HF_TOKEN" not in found


PROXY = {"name": "proxy", "image": "p", "ports": [{"name": "http", "containerPort": 8000}]}


@pytest.mark.parametrize(
    ("spec", "target", "url"),
    [
        ({}, ("vllm", 8000), "http://127.0.0.1:8000"),
        ({"args": ["--port", 8200, "--ssl-certfile=c"]}, ("vllm", 8200), "https://127.0.0.1:8200"),
        (
            {"args": ["--port=$(P)"], "env": [{"name": "P", "value": "81"}]},
            ("vllm", 81),
            "http://127.0.0.1:81",
        ),
        (
            {"podTemplate": vllm(ports=[{"name": "http", "containerPort": 82}])},
            ("vllm", 82),
            "http://127.0.0.1:82",
        ),
        ({"podTemplate": vllm(ports=[{"containerPort": 8000}])}, ("vllm", 8000), "http://127.0.0.1:8000"),
        (
            {"args": ["--port=8200"], "podTemplate": containers(PROXY)},
            ("proxy", 8000),
            "http://127.0.0.1:8200",
        ),
    ],
)
def test_service_and_agent_find_the_engine(spec, target, url):
    pod = template(**spec)["spec"]
    ports = [(each["name"], port) for each in pod["containers"] for port in each.get("ports", [])]
    assert ports == [(target[0], {"name": "http", "containerPort": target[1]})]
    assert variables(pod["initContainers"][0])["GLOWPLUG_ENGINE_URL"] == url


def test_agent_can_read_its_config():
    request = {"path": "/v1/completions", "body": {"prompt": "$(HOME) é", "stop": None}, "count": 3}
    own = {"timeoutSeconds": 5, "onFailure": "Serve", "skip": ["chat"], "requests": [request]}
    source = {"configMapKeyRef": {"name": "c", "key": "k"}}
    text = template(warmup=own | {"requestsFrom": source})["metadata"]["annotations"][
        "glowplug.dev/agent-config"
    ]
    config = AgentConfig.model_validate_json(text).model_dump(mode="json", include={"warmup"})
    assert (config["warmup"].pop("headers"), config["warmup"]["requests"][0].pop("file")) == (None, None)
    assert (config["warmup"]["requests"][0].pop("expect"), "expect" in text) == (None, False)
    assert "file" not in text.replace("requestsFile", "")
    assert config == {"warmup": own | {"requestsFile": "/etc/glowplug/requests/requests.jsonl"}}


def test_replicas_and_thresholds_do_not_change_the_pod():
    assert template(replicas=9, drift={"maxGrowth": "2Gi", "forSeconds": 1}) == template()


def test_images_share_weights_and_no_compile_cache():
    old, new = (variables(engine(image=f"{host}/vllm:1")) for host in ("a.example", "b.example"))
    cached = [name for name, value in old.items() if str(value).startswith("/var/cache/glowplug/")]
    assert [name for name in cached if old[name] == new[name]] == ["HF_HOME"]
    assert {"VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"} < set(cached)


def test_pod_template_merges_containers_and_keeps_what_it_does_not_name():
    container = engine(
        podTemplate=vllm(resources={"limits": {"memory": "1Gi"}}, startupProbe={"periodSeconds": 9})
    )
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 1, "memory": "1Gi"}}
    assert container["startupProbe"] == engine()["startupProbe"] | {"periodSeconds": 9}


def test_pod_template_never_leaves_two_sources_in_one_thing():
    overlay = vllm(
        env=[{"name": "A", "valueFrom": SECRET}],
        readinessProbe={"exec": {"command": ["true"]}},
        volumeMounts=[{"name": "mine", "mountPath": "/dev/shm"}],
    )
    overlay["spec"]["volumes"] = [{"name": "glowplug-cache", "hostPath": {"path": "/nvme"}}]
    pod = template(env=[{"name": "A", "value": "1"}], podTemplate=overlay)["spec"]
    [container] = pod["containers"]
    assert container["env"][-1] == {"name": "A", "valueFrom": SECRET}
    assert "httpGet" not in container["readinessProbe"]
    assert [m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm"] == ["mine"]
    assert overlay["spec"]["volumes"][0] in pod["volumes"]


@pytest.mark.parametrize("field", ["containers", "initContainers"])
def test_agent_is_found_in_either_list(field):
    pod = template(podTemplate={"spec": {field: [{"name": "glowplug", "image": "mine"}]}})["spec"]
    assert [each["image"] for each in pod["initContainers"]] == ["mine"]
    assert len(pod["containers"]) == 1


def test_null_removes_a_field_but_not_the_pods_parts():
    overlay = {"metadata": {"labels": None}, "spec": {"tolerations": None, "containers": None}}
    merged = template(podTemplate=overlay)
    assert "tolerations" not in merged["spec"]
    assert merged["spec"]["containers"] == template()["spec"]["containers"]
    assert merged["metadata"]["labels"]["glowplug.dev/name"] == "m"


def test_null_for_something_that_is_not_there_changes_nothing():
    nulls = vllm(
        readinessProbe={"exec": None},
        resources={"requests": {"cpu": None}},
        ports=[{"containerPort": 8000, "name": None}],
    )
    found, usual = engine(podTemplate=nulls), engine()
    assert found["resources"].pop("requests") == {}
    assert found == usual


def test_agent_is_not_root_in_a_pod_that_is():
    context = agent(podTemplate={"spec": {"securityContext": {"runAsUser": 0}}})["securityContext"]
    assert (context["runAsNonRoot"], context["runAsUser"]) == (True, 65532)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"podTemplate": {"containers": []}}, "spec.podTemplate.containers: unknown field"),
        ({"podTemplate": {"spec": {"containers": {"name": "vllm"}}}}, "spec.podTemplate.spec.containers: "),
        ({"podTemplate": containers({"image": "x"})}, "containers[0].name"),
        ({"podTemplate": containers({"name": "main"})}, "name it vllm or glowplug"),
        ({"podTemplate": {"spec": {"initContainers": [{"name": "vllm"}]}}}, "move vllm to containers"),
        ({"podTemplate": vllm(args=[1])}, "args[0]: YAML reads this as a number"),
        ({"podTemplate": vllm(image=5)}, "containers[0].image"),
        ({"podTemplate": vllm(ports=[{"name": "api", "containerPort": 8000}])}, "to be called http"),
        ({"podTemplate": {"metadata": {"labels": {"glowplug.dev/name": "x"}}}}, "set by glowplug"),
        ({"args": ["--port=$(UNKNOWN)"]}, "container port named http"),
        ({"args": ["--port=9480"]}, "the agent's"),
        ({"warmup": {"requests": [{"path": "/a", "body": {"prompt": "x" * 200_000}}]}}, "requestsFrom"),
    ],
)
def test_spec_that_cannot_make_a_pod_is_refused_with_the_remedy(spec, words):
    with pytest.raises(InputError) as refusal:
        template(**spec)
    assert words in str(refusal.value)


def test_rendering_leaves_the_resource_as_it_was():
    resource = types.parse(document(podTemplate=vllm(env=[{"name": "PYTHONPATH", "value": "/a"}], ports=[])))
    before = resource.model_dump()
    assert manifests.render(resource, "a") == manifests.render(resource, "a")
    assert resource.model_dump() == before


def test_api_servers_complaint_loses_the_values_that_it_quotes():
    spec = document(
        args=["--api-key=first-key", "--hf-token", "second-key"], env=[{"name": "K", "value": "third-key"}]
    )
    deployment, *_ = manifests.render(types.parse(spec), "a")
    message = without_values(f"dnsPolicy is invalid in {json.dumps(deployment)}", deployment)
    assert message.startswith("dnsPolicy is invalid")
    assert not any(f"{word}-key" in message for word in ("first", "second", "third"))
