"""Tells which container runs vLLM, and how."""

import re
from enum import IntEnum

from glowplug_agent.api import flags
from glowplug_agent.api.errors import InputError
from glowplug_operator.api.types import Json

_SERVES = re.compile(r"\bvllm[\s\\]+serve\b|\bvllm\.entrypoints\b(?!\S*run_batch)")
_JOINS = re.compile(r"\bray[\s\\]+start\b(?:[^;&|\n]|\\\n)*--address\b|\.sh[\s\\]+worker\b")
_BRANCHES = re.compile(
    r"\b(if|case)\s|\|\|(?!\s*(exit|true)\b)|\$\{[^}]*headless|\$\([^)]*headless|=\W*--headless"
)
_ENGINE_IMAGE = re.compile(r"vllm|^llm-d(-(cuda|rocm|cpu|xpu|hpu|aws)\b.*)?$")
_OTHER_JOB = re.compile(
    r"router|proxy|gateway|exporter|operator|controller|bench|sim\b|lmcache_|run.batch"
    r"|[-_]ui\b|webui|dashboard|playground|frontend"
)


class Likeness(IntEnum):
    """How confident we are that a container runs vLLM's server."""

    NONE = 0
    # It has vLLM's image or name, and a command that does not look like a server's.
    HINTED = 1
    LIKELY = 2
    SURE = 3


def _script(container: Json) -> str:
    text = " ".join(str(word) for key in ("command", "args") for word in container.get(key) or [])
    return re.sub(r"(?m)^\s*#.*$", "", text)


def words(container: Json) -> list[str]:
    """Splits the command, and any shell script in it, into words. Accurate enough only to find flags."""
    return re.findall(r"""[^\s\\;&|"']+""", _script(container))


def likeness(container: Json) -> Likeness:
    script, name = _script(container), str(container["name"])
    image = re.split("[:@]", str(container.get("image") or "").rpartition("/")[2])[0].lower()
    if _SERVES.search(script):
        return Likeness.SURE
    has_image = bool(_ENGINE_IMAGE.search(image))
    if not (has_image or "vllm" in name) or _OTHER_JOB.search(image):
        return Likeness.NONE
    if has_image and not container.get("command"):
        return Likeness.SURE
    if _OTHER_JOB.search(f"{name} {script}"):
        return Likeness.NONE
    limits = (container.get("resources") or {}).get("limits") or {}
    has_device = any("/" in str(resource) for resource in limits)
    launches = _JOINS.search(script) or re.search(r"\.sh\b|--model\b", script)
    own_image = name == "vllm" and not container.get("command")
    is_likely = launches or own_image or (has_device and "sleep" not in script)
    return Likeness.LIKELY if is_likely else Likeness.HINTED


def find(containers: list[Json]) -> Json | None:
    """Returns the container that most probably runs vLLM, or None. Raises `InputError` for a tie."""
    best = max(map(likeness, containers), default=Likeness.NONE)
    found = [container for container in containers if likeness(container) == best >= Likeness.LIKELY]
    if len(found) > 1:
        listed = " and ".join(repr(container["name"]) for container in found)
        raise InputError(f"the containers {listed} may each be vLLM. Choose one with --container NAME.")
    return found[0] if found else None


def has_no_server(container: Json) -> bool:
    """Whether it is certainly a worker with no API server. A script that branches may be either."""
    script = _script(container)
    if _BRANCHES.search(script):
        return False
    if flags.is_headless(words(container)):
        return len(_SERVES.findall(script)) <= 1
    # Without --block, something else runs after `ray start`.
    waits = "--block" in words(container) or "ray" not in words(container)
    return joins_ray(container) and waits and not _SERVES.search(script)


def joins_ray(container: Json) -> bool:
    return bool(_JOINS.search(_script(container)))


def hides_the_plugin(container: Json) -> str | None:
    """Returns PYTHONPATH or VLLM_PLUGINS if the script overwrites it, so that the plugin cannot load."""
    for name, value in re.findall(r"\b(PYTHONPATH|VLLM_PLUGINS)=(\S*)", _script(container)):
        if name not in value and "glowplug" not in value:
            return str(name)
    return None


def spans_nodes(container: Json) -> bool:
    return flags.spans_nodes(_script(container)) or joins_ray(container)


def is_another_engine(containers: list[Json]) -> bool:
    """Whether the containers replace the vLLM of KServe's presets with another engine."""
    return any(
        re.search("sglang|inference-sim", f"{each.get('image')} {_script(each)}") for each in containers
    )
