"""Specs that are valid, and do not mean what they seem to."""

import json

import pytest
from click.testing import CliRunner

from glowplug_agent.api.errors import InputError
from glowplug_cli.main import main
from glowplug_operator import manifests
from glowplug_operator.api import names, types
from tests.unit.operator.specs import document, template
from tests.unit.operator.world import World

MODULE = ["python3", "-m", "vllm.entrypoints.openai.api_server"]
HEALTH = {"httpGet": {"path": "/health", "port": 8000}}
OWN_PROBES = {"startupProbe": HEALTH, "readinessProbe": HEALTH}
SERVE = {"onFailure": "Serve"}
HTTP = {"name": "http", "containerPort": 8100}


def vllm(*others, pod=None, **fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "vllm", **fields}, *others], **(pod or {})}}}


def warnings(**spec):
    template(**spec)
    return [f"{each.reason}: {each.message}" for each in manifests.notices(types.parse(document(**spec)))]


def engine(**spec):
    return template(**spec)["spec"]["containers"][0]


def only_measures(**spec):
    config = template(**spec)["metadata"]["annotations"][names.CONFIG_ANNOTATION]
    return json.loads(config).get("observeOnly", False)


def env(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


def mounted(path, source="persistentVolumeClaim"):
    return vllm(volumeMounts=[{"name": "w", "mountPath": path}], pod={"volumes": [{"name": "w", source: {}}]})


@pytest.mark.parametrize(
    ("spec", "start"),
    [
        ({"args": ["--grpc"]}, "spec.args: `--grpc`"),
        ({"args": ["--uds", "/s"]}, "spec.args: `--uds`"),
        ({"args": ["--ssl-certfile=c", "--ssl_cert_reqs", 2]}, "spec.args: `--ssl-cert-reqs`"),
        ({"args": ["--jit-monitor-mode=$(M)"], **env(M="error")}, "spec.args: `--jit-monitor-mode"),
        (
            vllm(command=["bash", "-eo", "pipefail", "-c", "vllm serve acme/m \\\n --grpc"]),
            "spec.podTemplate: `--grpc`",
        ),
        (vllm(command=["sh", "-c", "vllm serve acme/m 2>&1 --grpc"]), "spec.podTemplate: `--grpc`"),
        (vllm(command=["sh", "-c", "vllm serve acme/m --x 'a; b' --grpc"]), "spec.podTemplate: `--grpc`"),
        (vllm(command=["sh", "-c", 'vllm serve m --grpc; echo "vllm serve"']), "spec.podTemplate: `--grpc`"),
        (vllm(command=["sh", "-c", "vllm serve m $X"]) | env(X="-tp 1 --grpc"), "spec.podTemplate: `--grpc`"),
        (vllm(command=["sh", "-c", 'vllm serve "$@"', "sh"]) | {"args": ["--grpc"]}, "spec.args: `--grpc`"),
        (vllm(command=["python3", "-m", "vllm.entrypoints.grpc_server"]), "spec.podTemplate: `vllm.entry"),
        ({"args": ["--grpc"], **vllm(readinessProbe={"grpc": {"port": 8000}})}, "spec.args: `--grpc`"),
    ],
)
def test_pod_that_could_never_be_ready_is_refused_by_its_flag(spec, start):
    with pytest.raises(InputError) as refusal:
        template(**spec)
    assert str(refusal.value).startswith(start)


@pytest.mark.parametrize(
    ("spec", "measured"),
    [
        ({"args": ["--grpc"], **vllm(**OWN_PROBES)}, True),
        ({"args": ["--uds=/s"], **vllm(**OWN_PROBES)}, True),
        ({"args": ["--jit-monitor-mode=error"], "warmup": SERVE}, False),
    ],
)
def test_vllm_that_serves_without_a_whole_warm_up_keeps_its_probes_and_gets_a_warning(spec, measured):
    [warning] = warnings(**spec)
    assert warning.startswith(f"CannotWarm: `{spec['args'][0].removesuffix('=/s')}`")
    assert only_measures(**spec) == measured
    assert engine(**spec)["readinessProbe"] == engine(**spec | {"args": []})["readinessProbe"]


def test_grpc_server_that_may_serve_cold_is_ready_when_it_listens():
    spec = {"args": ["--grpc", "--port=7070"], "warmup": SERVE}
    for kind in OWN_PROBES:
        timing = {key: value for key, value in engine()[kind].items() if key != "httpGet"}
        assert engine(**spec)[kind] == timing | {"tcpSocket": {"port": 7070}}
    assert only_measures(**spec)


@pytest.mark.parametrize(
    ("spec", "args"),
    [
        (vllm(command=MODULE), ["--model", "acme/m"]),
        (vllm(command=["sh", "-c", f'exec {" ".join(MODULE)} "$@"', "sh"]), ["--model", "acme/m"]),
        ({"image": "vllm/vllm-openai:v0.11.0"}, ["--model", "acme/m"]),
        ({"image": "vllm/vllm-openai:v0.11.0", **vllm(command=["vllm", "serve"])}, ["acme/m"]),
        ({"args": ["--model=acme/m"], **vllm(command=MODULE)}, ["acme/m", "--model=acme/m"]),
        ({"image": "registry.redhat.io/rhaiis/vllm-cuda-rhel9:3.2"}, ["--model", "acme/m"]),
        ({"image": "quay.io/modh/vllm@sha256:" + "0" * 64}, ["--model", "acme/m"]),
        ({"args": ["--dtype=half"], **vllm(command=["vllm", "serve", "acme/m"])}, ["--dtype=half"]),
        (vllm(command=["python3", "-m", "vllm.entrypoints.cli.main", "serve"]), ["acme/m"]),
    ],
)
def test_model_is_passed_as_the_command_takes_it(spec, args):
    assert engine(**spec)["args"] == args
    assert warnings(**spec) == []


def limits(**fields):
    return vllm(resources={"limits": fields})


def claim(name, source):
    sources = [{"name": name, "resourceClaimTemplateName": source}]
    return vllm(resources={"claims": [{"name": name}]}, pod={"resourceClaims": sources})


NVIDIA = "nvidia.com/gpu"


@pytest.mark.parametrize(
    ("name", "taint"),
    [
        *((name, name) for name in ("google.com/tpu", "amd.com/gpu", "habana.ai/gaudi", "gpu.intel.com/xe")),
        *((name, name) for name in ("aws.amazon.com/neuroncore", "huawei.com/Ascend910")),
        *((name, name) for name in ("cambricon.com/mlu370", "furiosa.ai/rngd", "ibm.com/aiu_pf")),
        *((f"nvidia.com/{name}", NVIDIA) for name in ("mig-3g.40gb", "gpu.shared", "A100_PCIE_40GB")),
    ],
)
def test_pod_asks_only_for_the_users_accelerator(name, taint):
    pod = template(gpus=2, **limits(**{name: 2}))["spec"]
    assert pod["containers"][0]["resources"] == {"limits": {name: 2}}
    assert pod["containers"][0]["args"] == ["acme/m", "--tensor-parallel-size=2"]
    assert [each["key"] for each in pod["tolerations"]] == [taint]


def test_claim_for_a_device_replaces_the_gpus():
    assert engine(**claim("device", "one-h100"))["resources"] == {"claims": [{"name": "device"}]}


@pytest.mark.parametrize(
    "spec",
    [
        *(limits(**{name: 1}) for name in ("rdma/ib", "vpc.amazonaws.com/efa", "nvidia.com/gpumem")),
        limits(**{"nvidia.com/hostdev": 1, "amd.com/gpu": 0}),
        claim("fabric", "compute-domain-channel"),
        claim("rdma0", "fast"),
    ],
)
def test_device_that_goes_with_a_gpu_does_not_replace_it(spec):
    assert engine(**spec)["resources"]["limits"][NVIDIA] == 1
    assert [each["key"] for each in template(**spec)["spec"]["tolerations"]] == [NVIDIA]


WARNED = [
    ({"image": "vllm/vllm-openai:v0.6.3"}, "OldVLLM", "vLLM 0.6.3"),
    (vllm(**OWN_PROBES), "OwnProbes", "warm-up has failed"),
    (vllm(readinessProbe={"tcpSocket": {"port": 8000}}), "OwnProbes", "drains or sleeps"),
    (vllm(readinessProbe=None), "OwnProbes", "readinessProbe"),
    (vllm(args=["--enforce-eager"]), "SpecNotPassed", "get spec.model."),
    (vllm(command=MODULE, args=["acme/m"]), "SpecNotPassed", "get spec.model."),
    (vllm(command=["sh", "-c"]), "SpecNotPassed", "get spec.model."),
    (vllm(command=["sh", "-c", "vllm serve acme/other"]), "SpecNotPassed", "get spec.model."),
    (vllm(command=["sh", "-c", 'vllm serve "$@"']), "SpecNotPassed", "get spec.model."),
    ({"args": ["--api-key=k"], **vllm(args=["acme/m"])}, "SpecNotPassed", "get spec.args."),
    ({"gpus": 2, **vllm(args=["acme/m"])}, "SpecNotPassed", "tensor-parallel size"),
    ({"args": ["--host=127.0.0.1"]}, "LoopbackHost", "--host"),
    ({"args": ["--host", "$(H)"], **env(H="::1")}, "LoopbackHost", "--host"),
    (vllm(command=["sh", "-c", "vllm serve acme/m --host localhost"]), "LoopbackHost", "--host"),
    (vllm(command=["sh", "-c", "vllm serve acme/m --port 8100"]), "ScriptPort", "port 8100"),
    (vllm(command=["sh", "-c", "vllm serve acme/m --port ${P}"]) | env(P="8100"), "ScriptPort", "port 8100"),
    (mounted("/root/.cache/huggingface"), "UnusedVolume", "HF_HOME=/root/.cache/huggingface "),
    (mounted("/root/.cache/huggingface/hub/"), "UnusedVolume", "HF_HOME=/root/.cache/huggingface "),
    (mounted("/root") | env(HF_HUB_OFFLINE="1"), "UnusedVolume", "HF_HOME=/root/.cache/huggingface "),
    (mounted("/root/.cache") | env(HOME="/root"), "UnusedVolume", "HF_HOME=/root/.cache/huggingface "),
    (mounted("/data") | env(HOME="/data"), "UnusedVolume", "HF_HOME=/data/.cache/huggingface "),
    (mounted("/data") | env(XDG_CACHE_HOME="/data"), "UnusedVolume", "HF_HOME=/data/huggingface "),
    (mounted("/.cache"), "UnusedVolume", "HF_HOME=/.cache/huggingface "),
    (mounted("/home/vllm/.cache/vllm"), "UnusedVolume", "VLLM_CACHE_ROOT=/home/vllm/.cache/vllm "),
    (mounted("/root/.triton"), "UnusedVolume", "TRITON_CACHE_DIR=/root/.triton/cache "),
    (mounted("/tmp/torchinductor_root"), "UnusedVolume", "TORCHINDUCTOR_CACHE_DIR=/tmp/torchinductor_root "),
    (mounted("/root/.aws", "secret"), "UnusedVolume", "HOME=/root "),
    (env(HF_HUB_OFFLINE="1"), "UnusedVolume", "also if the image sets it"),
    (vllm(pod={"terminationGracePeriodSeconds": 10}), "ShortDrain", "terminationGracePeriodSeconds is 10"),
    (vllm(lifecycle={"preStop": {"sleep": {"seconds": 5}}}), "ShortDrain", "preStop"),
    (limits(**{"google.com/tpu": 4}), "DeviceCount", "Set spec.gpus to 4"),
    ({"gpus": 4, **limits(**{"amd.com/gpu": "2"})}, "DeviceCount", "Set spec.gpus to 2"),
]


@pytest.mark.parametrize(("spec", "reason", "words"), WARNED)
def test_pitfall_gets_one_warning_with_its_cause(spec, reason, words):
    [warning] = warnings(**spec)
    assert warning.startswith(f"{reason}: ")
    assert words in warning


@pytest.mark.parametrize(
    ("spec", "remedy"), [(spec, words) for spec, _, words in WARNED if words.endswith(" ") and "=" in words]
)
def test_remedy_for_an_unused_volume_ends_the_warning(spec, remedy):
    name, value = remedy.strip().split("=")
    assert warnings(**spec | {"env": spec.get("env", []) + env(**{name: value})["env"]}) == []


def test_credentials_in_a_home_folder_are_not_sent_to_the_cache_claim():
    [warning] = warnings(**mounted("/root/.aws", "secret"))
    assert warning.endswith("Set HOME=/root in spec.env.")


PROXY = {"name": "proxy", "image": "p", "ports": [{"name": "http", "containerPort": 80}]}
GATE = {"name": "glowplug", "readinessProbe": {"httpGet": {"path": "/readyz", "port": 9480}}}


@pytest.mark.parametrize(
    "spec",
    [
        {},
        vllm(readinessProbe={"periodSeconds": 9}, startupProbe=HEALTH, livenessProbe=HEALTH),
        vllm(GATE, **OWN_PROBES),
        {"args": ["--x=a b"], **vllm(command=["sh", "-c", 'ulimit -n 9999; vllm serve "$@"', "sh"])},
        vllm(command=["sh", "-c", 'vllm serve "$0" "$@"']),
        vllm(command=["sh", "-c", "# not --grpc\nvllm serve $M --port ${P:-8000}"], **env(M="acme/m")),
        vllm(command=["sh", "-c", "vllm serve acme/m  # --grpc is off"]),
        vllm(command=["sh", "-c", "if [ $H ]; then vllm serve acme/m; else vllm serve acme/m --grpc; fi"]),
        vllm(command=["sh", "-c", "vllm serve acme/m --port 8100"], ports=[HTTP]),
        vllm(command=["sh", "-c", "nginx & vllm serve acme/m --port 8100"]),
        vllm(command=["/start.sh"]),
        {"args": ["-cc", "{}"], **vllm(command=["bash", "/start.sh"])},
        vllm(command=["sh", "-c", "M=acme/m; proxy --uds /s --host localhost & vllm serve $M"]),
        {"model": "$(DIR)/m", **env(DIR="/models")},
        {"args": ["--host=127.0.0.1"], **vllm(PROXY)},
        {"args": ["--host=127.0.0.1", "--host=::"]},
        mounted("/root/models"),
        mounted("/root/.pyenv/versions/3.11"),
        mounted("/root/.cache/own/venv"),
        mounted("/home/glowplug/.aws", "secret"),
        mounted("/root/.cache", "emptyDir"),
        {"model": "/root/.cache/huggingface/m", **mounted("/root/.cache/huggingface")},
        {"args": ["--download-dir=/root/.cache/w"], **mounted("/root/.cache")},
        mounted("/root/.cache/huggingface") | env(HF_HUB_CACHE="/root/.cache/huggingface/hub"),
        mounted("/var/cache/glowplug/huggingface") | env(HF_HUB_OFFLINE="1"),
        {"cache": {"claimName": "c"}, **env(HF_HUB_OFFLINE="1")},
        {"lifecycle": {"drainSeconds": 10}, **vllm(pod={"terminationGracePeriodSeconds": 10})},
        {"args": ["-tp=4"], **limits(**{"google.com/tpu": 4})},
        {"gpus": 0, **limits(**{"google.com/tpu": 4})},
    ],
)
def test_sound_spec_gets_no_warning(spec):
    assert warnings(**spec) == []


async def test_render_prints_the_warnings_that_the_operator_gives():
    spec = {"args": ["--host=localhost", "--dtype half"], **vllm(pod={"terminationGracePeriodSeconds": 1})}
    world = World(**spec)
    await world.until(lambda: world.reason() == "WarmWithWarnings")
    given = [each["message"] for each in world.objects[names.KIND]["status"]["warnings"]]
    printed = CliRunner().invoke(main, ["render", "-"], input=json.dumps(document(**spec))).stderr
    assert len(given) == 3
    assert printed.splitlines() == [f"Warning: -, m: {message}" for message in given]
