"""Where each compile cache lies, and which of its files are handed on. Weights never are."""

import fnmatch
import getpass
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from glowplug_plugin.channel import DIR_ENV


class Cache(NamedTuple):
    """A cache lies at `below`, in the folder that its variable names, or else in the library's default."""

    variable: str
    default: str
    below: str = ""


def _in_vllm(name: str) -> Cache:
    """vLLM's root also holds downloads and facts about one node, so only named folders of it count."""
    return Cache("VLLM_CACHE_ROOT", "{xdg}/vllm", name)


RECORDS, TORCH_COMPILE = "glowplug", "torch-compile"
# By their names in an archive. If not all fit, the first ones win.
CACHES = {
    RECORDS: _in_vllm("glowplug"),
    "model-infos": _in_vllm("modelinfos"),
    "triton": Cache("TRITON_CACHE_DIR", "{triton_home}/.triton/cache"),
    TORCH_COMPILE: _in_vllm("torch_compile_cache"),
    "inductor": Cache("TORCHINDUCTOR_CACHE_DIR", "{tmp}/torchinductor_{user}"),
    "flashinfer-autotune": Cache("VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "{vllm}/flashinfer_autotune_cache"),
    "deep-gemm": Cache("DG_JIT_CACHE_DIR", "{vllm}/deep_gemm"),
    "rocm-attention": _in_vllm("rocm_segmented_attention"),
    "flashinfer": Cache("FLASHINFER_WORKSPACE_BASE", "{home}", ".cache/flashinfer"),
    "flash-attention": Cache(
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "{tmp}/{user}/flash_attention_cute_dsl_cache"
    ),
    "cute-dsl": Cache("CUTE_DSL_CACHE_DIR", "{tmp}/{user}/cutlass_python_cache"),
    "quack": Cache("QUACK_CACHE_DIR", "{tmp}/{user}/quack_cache"),
    "humming": Cache("HUMMING_CACHE_DIR", "{home}/.humming/cache"),
    "tilelang": Cache("TILELANG_CACHE_DIR", "{home}/.tilelang/cache"),
    "tvm-ffi": Cache("TVM_FFI_CACHE_DIR", "{home}/.cache/tvm-ffi"),
    "cuda": Cache("CUDA_CACHE_PATH", "{home}/.nv/ComputeCache"),
    # On a CPU, inductor builds these even for kernels that it has cached, and ignores its variable for them.
    "inductor-headers": Cache("TMPDIR", "{tmp}", "torchinductor_{user}/precompiled_headers"),
}
# A cache's folder that holds one of these is not the cache's own.
_OTHER_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "MODELSCOPE_CACHE",
    "VLLM_ASSETS_CACHE",
    "VLLM_LORA_RESOLVER_CACHE_DIR",
    DIR_ENV,
)
_SCRATCH = ("tmp*", "*.tmp", "*.temp", "lock", "locks", "*.lock", "*.log")
_WEIGHTS = ("models--*", "*.safetensors", "*.gguf", "*.pt", "*.pth", "*.ckpt", "*model*.bin", "*.tensors")
# vLLM writes its variables here for debugging. In 0.22 the API key is among them.
_SECRETS = ("cache_key_factors.json",)
_LEFT_OUT = re.compile("|".join(map(fnmatch.translate, _SCRATCH + _WEIGHTS + _SECRETS)))
# No compiler fills these caches. The files are the CUDA driver's index, and TileLang's unfinished entries.
_NO_KERNELS = (RECORDS, "model-infos")
_NO_KERNEL = re.compile(r"^cuda/index$|/\.staging/")

# torch.compile's cache has a folder for each configuration, at its top and again in this folder.
_AOT = "torch_aot_compile"
MAX_CONFIGURATIONS = 8


class File(NamedTuple):
    """`name` is the file's name in an archive: its cache's name, and its path within that."""

    name: str
    path: Path
    size: int
    mtime: float


def _real(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"


def resolve(env: Mapping[str, str], arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns each cache's folder, and apart from them the folders that hold other things too.

    Call it before vLLM compiles, since it and inductor then point the variables elsewhere.
    """
    home = env.get("HOME") or "~"
    xdg = env.get("XDG_CACHE_HOME") or f"{home}/.cache"
    places = {
        "home": home,
        "xdg": xdg,
        "vllm": env.get("VLLM_CACHE_ROOT") or f"{xdg}/vllm",
        "tmp": env.get("TMPDIR") or tempfile.gettempdir(),
        "triton_home": env.get("TRITON_HOME") or home,
    }
    # A path on vLLM's command line is a model, an adapter, or a folder for downloads that is yet to be made.
    words = (word.rpartition("=")[2] for word in arguments)
    paths = [word for word in words if word.startswith("/") or os.path.lexists(word)]
    named = [*places.values(), *(env.get(name, "") for name in _OTHER_VARIABLES), *paths]
    others = [_real(path) for path in named if path]
    folders, mixed, values = {}, [], {**places, "user": _user()}
    for name, cache in CACHES.items():
        top = env.get(cache.variable) or cache.default.format(**values)
        folder = _real(f"{top}/{cache.below.format(**values)}")
        if any(other.is_relative_to(folder) for other in others):
            mixed.append(f"{folder} ({cache.variable})")
        else:
            folders[name] = str(folder)
    return folders, mixed


def files_of(folders: Mapping[str, str]) -> dict[str, list[File]]:
    """Lists each cache's files. One that lies in two caches' folders counts for the innermost."""
    roots = set(folders.values())
    found, seen = {}, set()
    for name, root in folders.items():
        if root not in seen:
            seen.add(root)
            found[name] = sorted(_walk(name, root, roots))
    if TORCH_COMPILE in found:
        found[TORCH_COMPILE] = _of_newest_configurations(found[TORCH_COMPILE], Path(folders[TORCH_COMPILE]))
    return found


def written_since(folders: Mapping[str, str], since: float) -> Iterator[tuple[str, File]]:
    """Yields the files that compilers have added since that Unix time, each with its cache's name."""
    roots = set(folders.values())
    for root, name in {root: name for name, root in reversed(list(folders.items()))}.items():
        if name not in _NO_KERNELS:
            files = (file for file in _walk(name, root, roots, since) if file.mtime >= since)
            yield from ((name, file) for file in files if not _NO_KERNEL.search(file.name))


def _has_changed(folder: str, since: float) -> bool:
    try:
        return Path(folder).stat().st_mtime >= since
    except OSError:
        return False


def _walk(name: str, root: str, roots: set[str], since: float = 0) -> Iterator[File]:
    """With `since`, it leaves out the folders that have had no new file since then."""
    for parent, folders, files in os.walk(root):
        folders[:] = [f for f in folders if not _LEFT_OUT.match(f) and f"{parent}/{f}" not in roots]
        if since and not _has_changed(parent, since):
            continue
        for file in files:
            path = Path(parent, file)
            try:
                status = path.lstat()
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode) and not _LEFT_OUT.match(file):
                yield File(f"{name}{parent[len(root) :]}/{file}", path, status.st_size, status.st_mtime)


def _of_newest_configurations(files: list[File], root: Path) -> list[File]:
    """Keeps the configuration in use and the newest others, or the cache would grow with every rollout."""

    def configuration(file: File) -> Path:
        parts = file.name.split("/")[1:]
        return root.joinpath(*parts[: 2 if parts[0] == _AOT else 1])

    # vLLM points this variable into the folder of the configuration that it runs.
    in_use = _real(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "/"))
    written = {configuration(file): file.mtime for file in sorted(files, key=lambda file: file.mtime)}
    ranked = sorted(written, key=lambda each: (in_use.is_relative_to(each), written[each]), reverse=True)
    kept: set[Path] = set()
    for level in (root, root / _AOT):
        kept.update([each for each in ranked if each.parent == level][:MAX_CONFIGURATIONS])
    return [file for file in files if configuration(file) in kept]
