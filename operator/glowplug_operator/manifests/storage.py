"""The writable volumes that let vLLM start under any user id and with a read-only root."""

import hashlib
import re

from glowplug_operator.api.types import Json, Spec
from glowplug_operator.manifests import vllm_flags

HOME = "/home/glowplug"
CACHE = "/var/cache/glowplug"

_COMPILE_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    # This cache is off, and is left off. Some of its keys lack the GPU's architecture, and one of vLLM's
    # copies of it writes in place and raises on a file that it cannot load.
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash-attention",
    "CUTE_DSL_CACHE_DIR": "cute-dsl",
    "HUMMING_CACHE_DIR": "humming",
    # It holds the locks of that cache, which the pods on one claim must share.
    "HUMMING_TMP_DIR": "humming-tmp",
    "QUACK_CACHE_DIR": "quack",
    "TILELANG_CACHE_DIR": "tilelang",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "CUDA_CACHE_PATH": "cuda",
    "XDG_CACHE_HOME": "xdg",
}


def _folder_for(image: str) -> str:
    """Names the image's own cache folder, since not every cache is keyed by the version that filled it."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", image.partition("@")[0].rpartition("/")[2])[:48]
    return f"{readable}-{hashlib.sha256(image.encode()).hexdigest()[:10]}"


def environment(image: str) -> dict[str, str]:
    compiled = f"{CACHE}/compiled/{_folder_for(image)}"
    return {
        "HOME": HOME,
        # torch asks for the user's name, and an arbitrary user id is not in /etc/passwd.
        "USER": "vllm",
        "HF_HOME": f"{CACHE}/huggingface",
        **{name: f"{compiled}/{folder}" for name, folder in _COMPILE_CACHES.items()},
    }


def volumes(spec: Spec) -> list[Json]:
    cache: Json = {"emptyDir": {}}
    if spec.cache and spec.cache.claim_name:
        cache = {"persistentVolumeClaim": {"claimName": spec.cache.claim_name}}
    return [
        {"name": "glowplug-cache", **cache},
        {"name": "glowplug-home", "emptyDir": {}},
        {"name": "glowplug-tmp", "emptyDir": {}},
        # The default 64 MiB is too small for vLLM's queues and for NCCL.
        {"name": "glowplug-shm", "emptyDir": {"medium": "Memory"}},
    ]


def mounts() -> list[Json]:
    return [
        {"name": "glowplug-cache", "mountPath": CACHE},
        {"name": "glowplug-home", "mountPath": HOME},
        {"name": "glowplug-tmp", "mountPath": "/tmp"},
        {"name": "glowplug-shm", "mountPath": "/dev/shm"},
    ]


def has_no_weights(spec: Spec, pod: Json) -> bool:
    """Whether the model is a name on the Hub, and the rendered pod certainly starts with an empty cache."""
    engine = pod["containers"][0]
    env = {entry["name"]: entry.get("value") for entry in engine["env"]}
    volumes_at = {mount["name"] for mount in engine.get("volumeMounts") or [] if CACHE in mount["mountPath"]}
    return bool(
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", spec.model)
        and env["HF_HOME"] == environment(engine["image"])["HF_HOME"]
        and not env.keys() & {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"}
        and not vllm_flags.has([str(item) for item in spec.args], "--download-dir")
        and all("emptyDir" in volume for volume in pod["volumes"] if volume["name"] in volumes_at)
        # Another container, or a command of the user's, may fill it.
        and len(pod["containers"] + pod["initContainers"]) == 2
        and not engine.get("command")
    )
