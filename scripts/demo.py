"""`make demo`: from nothing to an answer from a warm model, in a cluster if this machine can run one."""

import contextlib
import json
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from glowplug_agent.api.status import Phase, Status
from tests.rigs.cluster import control, engines
from tests.rigs.paths import CACHE, MODELS, REPO, RIGS

QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 32, "temperature": 0}
TIMEOUT_SECONDS = 1200
STARTED = time.monotonic()


class DemoError(Exception):
    pass


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def example() -> Any:
    """examples/cpu.yaml with the rig's engine and model, since the cluster has no route out."""
    resource = yaml.safe_load((REPO / "examples/cpu.yaml").read_text())
    spec = resource["spec"]
    spec["args"].append(f"--served-model-name={spec['model']}")
    spec.update(engines.cpu(), model=str(MODELS / "smol"))
    return resource


def follow(look: Callable[[], tuple[str, bool]]) -> None:
    """Prints each new state that `look` returns, until it says that the model is Ready."""
    shown, deadline = "", time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        state, ready = look()
        if state and state != shown:
            say(f"  {(shown := state)}")
        if ready:
            return
        time.sleep(1)
    raise DemoError(f"The model was not Ready after {TIMEOUT_SECONDS} s.")


def ask(post: Callable[[Any], Any]) -> None:
    answer = post(CHAT)["choices"][0]["message"]["content"]
    say(f"  > {QUESTION}")
    say(f"  < {answer.strip()}")


def print_report(status: Status) -> None:
    assert status.warmup is not None
    print(f"\nThe warm-up took {status.warmup.seconds:.1f} s:\n")
    print(f"  {'STEP':<18} {'OUTCOME':<8} {'SECONDS':>7} {'REQUESTS':>8} {'COMPILES':>8}")
    for step in status.warmup.steps:
        figures = f"{step.seconds:7.2f} {step.requests:8} {step.compiles:8}"
        print(f"  {step.name:<18} {step.outcome:<8} {figures}  {textwrap.shorten(step.detail, 64)}".rstrip())


def in_a_cluster(cluster: control.Cluster) -> None:
    say("Installing Kubernetes")
    cluster.install()
    say("Building glowplug's image")
    image = cluster.build_image()
    say("Starting a one-node cluster")
    cluster.down()
    cluster.up(image)
    say("helm install glowplug charts/glowplug")
    cluster.helm_install()
    say("kubectl apply: SmolLM2-135M-Instruct, on CPU vLLM")
    cluster.apply(example())

    def look() -> tuple[str, bool]:
        found = {item["type"]: item for item in cluster.get("vllmd", "smol")["status"].get("conditions", [])}
        if not found:
            return "", False
        if found["Stalled"]["status"] == "True":
            log = cluster.kubectl(
                "logs", "deployment/smol", "--all-containers", "--ignore-errors", "--tail=20"
            )
            raise DemoError(f"{found['Stalled']['message']}\n{log}")
        return f"{found['Ready']['reason']}: {found['Ready']['message']}", found["Ready"]["status"] == "True"

    follow(look)
    url = "http://smol.default:8000"
    say(f"Asking through the Service, {url}")
    # kube-proxy learns of an endpoint a moment after the API server does.
    cluster.run("curl", "-sSf", "--retry", "5", "--retry-connrefused", f"{url}/health")
    ask(lambda body: cluster.http(f"{url}/v1/chat/completions", body))
    [pod] = cluster.get("pods", "-l", "glowplug.dev/name=smol")["items"]
    print_report(Status.model_validate(cluster.agent_status(pod)))
    print("\n" + textwrap.indent(cluster.kubectl("get", "vllmd"), "  "))
    print("The cluster is still running. Explore it, then remove it:\n")
    print(f"  {control.SCRIPT.relative_to(REPO)} exec kubectl describe vllmd smol\n  make demo-down")


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        return one.getsockname()[1], two.getsockname()[1]


def local(port: int, path: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def without_a_cluster() -> None:
    spec, (agent_port, engine_port) = example()["spec"], free_ports()
    serve = ["vllm", "serve", spec["model"], *spec["args"], "--host=127.0.0.1", f"--port={engine_port}"]
    words = ["run", "--host=127.0.0.1", f"--port={agent_port}", "--", *serve]
    log = CACHE / "demo.log"
    say(f"glowplug {shlex.join(words)}")
    command = [str(RIGS / "cpu/run.sh"), str(Path(sys.executable).with_name("glowplug")), *words]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:

        def look() -> tuple[str, bool]:
            if process.poll() is not None:
                raise DemoError(f"vLLM ended with code {process.returncode}. See {log}.")
            with contextlib.suppress(OSError):
                status = Status.model_validate(local(agent_port, "/status"))
                if status.phase is Phase.FAILED:
                    raise DemoError(f"{status.message} See {log}.")
                return f"{status.phase}: {status.message}", status.ready
            return "", False

        try:
            follow(look)
            ask(lambda body: local(engine_port, "/v1/chat/completions", body))
            print_report(Status.model_validate(local(agent_port, "/status")))
        finally:
            process.terminate()


def main() -> None:
    say("Installing CPU vLLM and the model (3 GB, the first time)")
    if subprocess.run([RIGS / "cpu/install.sh"]).returncode:
        raise DemoError("CPU vLLM could not be installed.")
    if reason := control.why_not():
        say(f"No cluster here: {reason}. The same agent warms vLLM without one.")
        without_a_cluster()
        return
    cluster = control.Cluster("demo")
    try:
        in_a_cluster(cluster)
    except BaseException:
        cluster.down()
        raise


def run(demo: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        demo()
    # The tests' helpers assert when they give up waiting.
    except (DemoError, control.CommandError, AssertionError) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run(main)
