"""`make demo-drift`: flushes a warm pod's GPU cache under traffic, and watches the operator repair it."""

import subprocess
import time

from scripts.demo import DemoError, follow, run, say
from tests.cluster import probed
from tests.cluster.streams import Streams
from tests.cluster.workload import Workload, until
from tests.rigs.cluster import control
from tests.rigs.paths import RIGS

FOR_SECONDS = 10
# A flush must be reported within `forSeconds` and this.
GRACE_SECONDS = 30


def require(holds: bool, failure: str) -> None:
    if not holds:
        raise DemoError(failure)


def start(cluster: control.Cluster) -> Workload:
    say("Building glowplug's image, and starting a one-node cluster")
    cluster.up(cluster.build_image())
    cluster.give_gpus(1)
    say("helm install glowplug charts/glowplug")
    cluster.helm_install()
    say("kubectl apply: the official vLLM on a pretend GPU, with four layers of Llama-3.1-8B's shape")
    llama = Workload(cluster, "llama", probed.spec(FOR_SECONDS))
    llama.apply()
    follow(lambda: (llama.condition("Ready").get("reason", ""), llama.is_ready()))
    return llama


def show_memory(llama: Workload, when: str) -> tuple[int, int]:
    reserved, allocations = probed.memory(llama)
    say(f"  {when:<24} reserved {reserved:6,} MiB, device allocations {allocations}")
    return reserved, allocations


def show_flat(llama: Workload) -> None:
    before = show_memory(llama, "now")
    for size in probed.rising_batches(llama):
        require(show_memory(llama, f"after {size} at once") == before, "Memory is not flat.")


def show_drifting(llama: Workload, status: str) -> str:
    def reached() -> dict[str, str]:
        found: dict[str, str] = llama.condition("Drifting")
        return found if found.get("status") == status else {}

    found = until(reached, f"Drifting={status}")
    say(f"  Drifting={status}, {found['reason']}: {found['message']}")
    return str(found["reason"])


def flush_and_repair(llama: Workload) -> None:
    say("A warm pod's memory, read from torch by the rig's own probe:")
    show_flat(llama)
    show_drifting(llama, "False")

    say("torch.cuda.empty_cache() in the worker:")
    flushed = time.monotonic()
    probed.flush(llama)
    show_memory(llama, "flushed")
    reason = show_drifting(llama, "True")
    seconds, bound = time.monotonic() - flushed, FOR_SECONDS + GRACE_SECONDS
    say(f"  Reported after {seconds:.0f} s. forSeconds is {FOR_SECONDS}, so the bound is {bound} s.")
    require(reason == "Flushed", f"The verdict was {reason}.")
    require(seconds <= bound, "The report was late.")

    say("Allowing repairs, with drift.action: Rewarm")
    llama.apply(drift=llama.spec["drift"] | {"action": "Rewarm"})
    show_drifting(llama, "False")
    order = llama.agent().get("order") or {}
    say(f"  {order.get('action')} {order.get('state')}. {order.get('message')}")
    require((order.get("action"), order.get("state")) == ("Rewarm", "Succeeded"), "No Rewarm repaired it.")
    show_flat(llama)


def main() -> None:
    if reason := control.why_not():
        raise DemoError(f"This machine cannot run the cluster: {reason}.")
    say("Installing vLLM, the pretend GPU and Kubernetes (10 GB, the first time)")
    require(
        not subprocess.run([RIGS / "gpu/install.sh"]).returncode, "The pretend GPU could not be installed."
    )
    cluster = control.Cluster("drift")
    cluster.install()
    with cluster.owned():
        llama = start(cluster)
        life = probed.life(llama)
        say("Four users stream through the Service from now on")
        with Streams(llama, **probed.REQUEST) as streams:
            flush_and_repair(llama)
        say(f"{streams.finished} streams finished, and {len(streams.lost)} failed or were cut.")
        require(not streams.lost, f"Requests were lost: {streams.lost[:3]}")
        require(probed.life(llama) == life, "The pod restarted, or left the Service.")
        say("The pod never restarted or left the Service. Removing the cluster.")


if __name__ == "__main__":
    run(main)
