"""The agent's container, and what connects it to an engine's container."""

import copy
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from glowplug_agent.api import names as agent
from glowplug_agent.api.config import ENGINE_START_SECONDS as ENGINE_START_SECONDS
from glowplug_agent.api.config import AgentConfig, Header, Lifecycle, Warmup
from glowplug_agent.api.errors import InputError
from glowplug_operator.api import names
from glowplug_operator.api.types import Json, WarmupSpec
from glowplug_operator.manifests import hooks, vllm_flags
from glowplug_plugin import startup_errors

SHARED = "/run/glowplug"
CONFIG = "/etc/glowplug/config"
REQUESTS = "/etc/glowplug/requests"
REQUESTS_FILE = "requests.jsonl"
# The user that the Containerfile names.
USER_ID = 65532
# A pod's annotations may total 256 KiB.
MAX_CONFIG_BYTES = 128 << 10
START_PROBE_SECONDS = 2
# For vLLM and then the agent to exit, after the drain.
EXIT_SECONDS = 30
# The shell's `$0`, and so the last word in front of a hook of the user's.
HOOK_NAME = "glowplug"
TERMINATION_LOG = "/dev/termination-log"
# With a header's index after it, the sidecar's variable that holds its value.
HEADER_ENV = "GLOWPLUG_HEADER_"
# Restarts the agent inside its container. An exited sidecar makes its pod unready even with no probe, and
# a container restart makes a LeaderWorkerSet recreate the whole group.
KEEP_RUNNING = """trap 'kill $!; wait $!; exit 0' TERM; while :; do "$0" "$@" & wait $!; sleep 1; done"""
_SOURCES = {"secretKeyRef", "configMapKeyRef", "fieldRef", "resourceFieldRef", "fileKeyRef"}


def config(
    warmup: WarmupSpec, lifecycle: Lifecycle, *, observe_only: bool = False, prefix: str = "spec."
) -> str:
    """Returns the agent's config as JSON for an annotation. `prefix` starts the field paths in an error."""
    headers = []
    for index, header in enumerate(warmup.headers or ()):
        if header.value_from is not None and not (
            len(header.value_from) == 1 and header.value_from.keys() <= _SOURCES
        ):
            raise InputError.at(
                f"{prefix}warmup.headers[{index}].valueFrom",
                f"should be one of {', '.join(sorted(_SOURCES))}.",
            )
        headers.append(Header(name=header.name, value_from={"env": f"{HEADER_ENV}{index}"}))
    _check_files(warmup, prefix)
    options = Warmup(
        **{name: value for name, value in warmup if name not in ("requests_from", "headers")},
        headers=headers,
        requests_file=f"{REQUESTS}/{REQUESTS_FILE}" if warmup.requests_from else None,
    )
    settings = AgentConfig(warmup=options, lifecycle=lifecycle, observe_only=observe_only)
    text = settings.model_dump_json(exclude_defaults=True)
    if (size := len(text.encode())) > MAX_CONFIG_BYTES:
        raise InputError.at(
            f"{prefix}warmup.requests",
            f"{size >> 10} KiB is over the limit of {MAX_CONFIG_BYTES >> 10} KiB. "
            f"Move the requests to a ConfigMap, and name it in {prefix}warmup.requestsFrom.",
        )
    return text


def _mounted_files(warmup: WarmupSpec) -> list[str]:
    return list(dict.fromkeys(warmup.requests_from.files or ())) if warmup.requests_from else []


def _check_files(warmup: WarmupSpec, prefix: str) -> None:
    """Checks that each file of an inline request will be there. Only the agent sees the other requests."""
    mounted, field = _mounted_files(warmup), f"{prefix}warmup.requestsFrom.files"
    if REQUESTS_FILE in mounted:
        raise InputError.at(field, f"the requests are mounted as {REQUESTS_FILE}. List only other keys.")
    for index, request in enumerate(warmup.requests):
        if request.file and request.file.content is None and request.file.name not in mounted:
            raise InputError.at(
                f"{prefix}warmup.requests[{index}].file",
                f"has no `content`. Give it, or put the file in a ConfigMap and list its key in {field}.",
            )


def _header_env(warmup: WarmupSpec) -> Iterator[Json]:
    """Yields the variables that carry the headers' values, which must stay out of the config annotation."""
    for index, header in enumerate(warmup.headers or ()):
        name = f"{HEADER_ENV}{index}"
        if header.value is None:
            yield {"name": name, "valueFrom": copy.deepcopy(header.value_from)}
        else:
            # Kubernetes would expand `$(NAME)`, and reads `$$` as `$`.
            yield {"name": name, "value": header.value.replace("$", "$$")}


def volumes(warmup: WarmupSpec) -> list[Json]:
    # A file, because Kubernetes would expand a `$(NAME)` in a prompt that came as an argument or a variable.
    files = [
        {"path": path, "fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}
        for path, annotation in (
            ("agent.json", names.CONFIG_ANNOTATION),
            ("order.json", names.ORDER_ANNOTATION),
            ("siblings.json", names.SIBLINGS_ANNOTATION),
        )
    ]
    found: list[Json] = [
        {"name": "glowplug", "emptyDir": {}},
        {"name": "glowplug-config", "downwardAPI": {"items": files}},
    ]
    if warmup.requests_from:
        source = warmup.requests_from.config_map_key_ref
        items = [{"key": source.key, "path": REQUESTS_FILE}]
        items += [{"key": key, "path": key} for key in _mounted_files(warmup)]
        found.append({"name": "glowplug-requests", "configMap": {"name": source.name, "items": items}})
    return found


def shared_mount() -> Json:
    return {"name": "glowplug", "mountPath": SHARED}


def _probe(path: str, period: int, failures: int) -> Json:
    return {
        # A number: a probe cannot name another container's port.
        "httpGet": {"path": path, "port": agent.PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def engine_probes(budget_seconds: int) -> Json:
    """Returns the probes for vLLM's container. Some routers read its status, and not the pod's."""
    return {
        "startupProbe": _probe("/readyz", START_PROBE_SECONDS, -(-budget_seconds // START_PROBE_SECONDS)),
        "readinessProbe": _probe("/readyz", 2, 2),
        # It fails only if the agent has asked for that, so a dead agent cannot restart vLLM. The agent
        # also tells vLLM itself to stop, so this is the last resort, and can afford long timeouts.
        "livenessProbe": {
            "exec": {"command": ["sh", "-c", f"test ! -e {SHARED}/{agent.RESTART_FILE}"]},
            "periodSeconds": 10,
            "timeoutSeconds": 60,
            "failureThreshold": 3,
            "terminationGracePeriodSeconds": 10,
        },
    }


def engine_hooks(lifecycle: Lifecycle, first: Sequence[str] = ()) -> Json:
    """Returns the preStop hook that drains vLLM. `first` is the user's hook, which gives the exit code."""
    script = hooks.pre_stop(SHARED, lifecycle.drain_seconds)
    words = [f'("$@"); code=$?; {script}; exit $code', HOOK_NAME, *first] if first else [script]
    return {"lifecycle": {"preStop": _shell(*words)}}


def _shell(*words: str) -> Json:
    # Kubernetes expands nothing in a hook's command.
    return {"exec": {"command": ["sh", "-c", *words]}}


def grace_seconds(lifecycle: Lifecycle) -> int:
    return lifecycle.drain_seconds + EXIT_SECONDS


def container(image: str, warmup: WarmupSpec) -> Json:
    mounts = [shared_mount(), {"name": "glowplug-config", "mountPath": CONFIG, "readOnly": True}]
    if warmup.requests_from:
        mounts.append({"name": "glowplug-requests", "mountPath": REQUESTS, "readOnly": True})
    return {
        "name": names.AGENT_CONTAINER,
        "image": image,
        "restartPolicy": "Always",
        "args": ["agent", "--config", f"{CONFIG}/agent.json"],
        "env": [
            {"name": agent.DIR_ENV, "value": SHARED},
            {"name": agent.ORDER_FILE_ENV, "value": f"{CONFIG}/order.json"},
            {"name": agent.SIBLINGS_FILE_ENV, "value": f"{CONFIG}/siblings.json"},
            {"name": agent.POD_UID_ENV, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            *_header_env(warmup),
        ],
        "ports": [{"name": names.AGENT_PORT_NAME, "containerPort": agent.PORT}],
        "lifecycle": {"postStart": _shell(hooks.post_start(SHARED))},
        # No CPU limit: a throttled agent could not fill the engine's batch.
        "resources": {"requests": {"cpu": "50m", "memory": "96Mi"}, "limits": {"memory": "512Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": mounts,
    }


def env_list(values: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in values.items()]


def add_defaults(target: Json, defaults: list[Json]) -> None:
    """Adds the variables that are not set. They go first, so that the user's own can refer to them."""
    own = target.get("env", [])
    taken = {entry["name"] for entry in own}
    target["env"] = [entry for entry in defaults if entry["name"] not in taken] + own


def _own_value(env: list[Json], name: str) -> str | None:
    """Returns text for the value of a user's variable. One with `valueFrom` is renamed and referred to."""
    for index, entry in enumerate(env):
        if entry["name"] == name:
            if entry.get("valueFrom") is None:
                return str(entry.get("value") or "")
            renamed = f"GLOWPLUG_USER_{name}"
            env[index : index + 1] = [entry | {"name": renamed}, {"name": name}]
            return f"$({renamed})"
    return None


def _set(env: list[Json], name: str, value: str) -> None:
    env[:] = [{"name": name, "value": value} if entry["name"] == name else entry for entry in env]


def _pod_ips() -> Json:
    return {"name": agent.POD_IPS_ENV, "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}}


def _is_behind_proxy(pod: Json, engine_url: str) -> bool:
    """Whether the pod declares ports, and vLLM's is not among them."""
    ports = [port["containerPort"] for each in pod["containers"] for port in each.get("ports") or []]
    return bool(ports) and urlsplit(engine_url).port not in ports


def _load_plugin(engine: Json) -> None:
    # Kubernetes fills this in from envFrom. Otherwise it stays as it is, a folder that Python does not find.
    inherited = "$(PYTHONPATH)" if engine.get("envFrom") else ""
    defaults = {
        agent.DIR_ENV: SHARED,
        startup_errors.FILE_ENV: engine.get("terminationMessagePath", TERMINATION_LOG),
        "PYTHONPATH": inherited,
    }
    add_defaults(engine, [*env_list(defaults), _pod_ips()])
    env = engine["env"]
    path = [f"{SHARED}/{agent.PLUGIN_SUBDIR}", _own_value(env, "PYTHONPATH")]
    _set(env, "PYTHONPATH", ":".join(filter(None, path)))
    allowed = _own_value(env, "VLLM_PLUGINS")
    if allowed is not None and agent.PLUGIN_NAME not in allowed.split(","):
        _set(env, "VLLM_PLUGINS", ",".join(filter(None, [allowed, agent.PLUGIN_NAME])))


def api_key(engine: Json) -> list[Json]:
    """Returns the `env` entry of the API key, and the entries that its value refers to."""
    wanted, found = {agent.API_KEY_ENV}, []
    for entry in reversed(engine.get("env", [])):
        if entry["name"] in wanted:
            found.append(dict(entry))
            wanted.update(vllm_flags.VARIABLE.findall(entry.get("value") or ""))
    return found[::-1]


def scheme(words: Sequence[str]) -> str:
    return "https" if vllm_flags.has(words, "--ssl-certfile") else "http"


def connect(pod: Json, sidecar: Json, engine: Json, engine_url: str, key: list[Json]) -> None:
    """Makes vLLM load the plugin, and tells the agent where vLLM is. Call it after the user's changes."""
    _load_plugin(engine)
    add_defaults(sidecar, [{"name": agent.ENGINE_URL_ENV, "value": engine_url}, *key])
    if not _is_behind_proxy(pod, engine_url):
        # The agent then warns if vLLM cannot be reached at the pod's address.
        add_defaults(sidecar, [_pod_ips()])
    if (probe := sidecar.get("startupProbe")) and not probe.keys() & {"exec", "httpGet", "tcpSocket", "grpc"}:
        # The user gave only timings, which is no valid probe.
        probe |= _shell(f"test -d {SHARED}/{agent.PLUGIN_SUBDIR}")
    if (pod.get("securityContext") or {}).get("runAsUser") == 0:
        sidecar.setdefault("securityContext", {}).setdefault("runAsUser", USER_ID)
