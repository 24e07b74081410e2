"""The parts of a spec that run each of the rig's engines in a pod."""

import sys
from pathlib import Path
from typing import Any

from tests.rigs.paths import CACHE, MODELS, RIGS


def _spec(rig: str, read: dict[str, Path], write: dict[str, Path]) -> dict[str, Any]:
    """Each path is mounted where it is on this machine, but the rigs, which the entry points look for."""
    volumes = [{"name": "rigs", "hostPath": {"path": str(RIGS)}}]
    mounts = [{"name": "rigs", "mountPath": "/rigs", "readOnly": True}]
    for name, path in (read | write).items():
        volumes.append({"name": name, "hostPath": {"path": str(path)}})
        mounts.append({"name": name, "mountPath": str(path), "readOnly": name in read})
    env = [{"name": "GLOWPLUG_CACHE", "value": str(CACHE)}]
    container = {"name": "vllm", "env": env, "volumeMounts": mounts}
    return {
        "image": f"localhost/vllm-{rig}:1",
        "gpus": int(rig == "gpu"),
        "podTemplate": {"spec": {"containers": [container], "volumes": volumes}},
    }


def _environment(rig: str) -> dict[str, Path]:
    # torch and Triton compile, so they need the machine's compiler and Python's headers.
    paths = {"usr": Path("/usr"), "alternatives": Path("/etc/alternatives")}
    if not Path(sys.base_prefix).is_relative_to("/usr"):
        paths["python"] = Path(sys.base_prefix)
    return paths | {"venv": CACHE / rig / "venv", "models": MODELS}


def cpu() -> dict[str, Any]:
    return _spec("cpu", _environment("cpu"), {})


def cpu_across_pods() -> dict[str, Any]:
    """Undoes run.sh's keeping to loopback, which leaves vLLM with the addresses that its pod is given."""
    spec = cpu()
    undo = ["env", "-u", "GLOO_SOCKET_IFNAME", "-u", "NCCL_SOCKET_IFNAME", "VLLM_HOST_IP=$(VLLM_HOST_IP)"]
    spec["podTemplate"]["spec"]["containers"][0]["command"] = ["/rigs/cpu/run.sh", *undo, "vllm", "serve"]
    return spec


def gpu() -> dict[str, Any]:
    """It shares the rig's compile caches, which take minutes to fill."""
    state = CACHE / "gpu/state"
    spec = _spec("gpu", _environment("gpu"), {"state": state})
    folders = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    spec["podTemplate"]["spec"]["containers"][0]["env"] += [
        {"name": name, "value": str(state / folder)} for name, folder in folders.items()
    ]
    return spec


def cold_gpu() -> dict[str, Any]:
    """Every compile cache is the pod's own and empty, but FlashInfer's, which the official image ships."""
    state = CACHE / "gpu/state"
    driver = {"driver": state / "lib", "toolkit": state / "cuda"}
    spec = _spec("gpu", _environment("gpu") | driver, {"flashinfer": state / ".cache/flashinfer"})
    # run.sh points some caches at this folder, whatever the pod's variables say.
    pod = spec["podTemplate"]["spec"]
    pod["volumes"].append({"name": "state", "emptyDir": {}})
    pod["containers"][0]["volumeMounts"].insert(0, {"name": "state", "mountPath": str(state)})
    return spec


def stand_in() -> dict[str, Any]:
    """Starts in a second, and loads no plugin."""
    return {"model": "acme/m", **_spec("stand-in", {}, {})}


def simulated() -> dict[str, Any]:
    """The stand-in with one pretend CUDA worker, to which `Workload.fault` can give faults."""
    spec = stand_in()
    spec["podTemplate"]["spec"]["containers"][0]["env"].append({"name": "STAND_IN_PLUGIN", "value": "1"})
    return spec


def under_a_shell(*args: str) -> dict[str, Any]:
    """The simulated engine under a shell that stays process 1, and ignores SIGTERM."""
    spec = simulated()
    script = f"python /rigs/cluster/stand_in.py {' '.join([spec['model'], *args])}; exit $?"
    spec["podTemplate"]["spec"]["containers"][0] |= {"command": ["sh", "-c", script], "args": []}
    return spec
