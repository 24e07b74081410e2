"""Pods hand their compile caches on, and no fault of a donor keeps a pod from being Ready.

The engine is simulated. At its start it writes its pod's name to the file `kernel` in Triton's cache, unless
that file is there. So the file tells which pod compiled it. The scenarios run side by side.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from glowplug_operator import manifests
from glowplug_operator.api import types
from tests.cluster import faulty_donor
from tests.cluster.injected import Injected
from tests.cluster.workload import resource, until
from tests.rigs.cluster import engines
from tests.rigs.cluster.control import REPOSITORY, SCRIPT, TAG

SIBLINGS = "glowplug.dev/siblings"
PODS = "/api/v1/namespaces/default/pods"
# No pod has a request to finish.
QUICK = {"lifecycle": {"drainSeconds": 0}}

# Each fault, with the reason and a part of the message that it must give.
FAULTS = {
    "wrong-digest": ("Refused", "digest"),
    "path-outside": ("Refused", "outside"),
    "link": ("Refused", "link"),
    "too-large": ("Refused", "over the limit"),
    "more-than-announced": ("Refused", "more than the size"),
    "rubbish": ("Refused", "tar file"),
    "slow": ("TooSlow", "stalled"),
    "dead": ("DonorFailed", "cannot be reached"),
    "dies": ("DonorFailed", "broke off"),
    "full-cache-disk": ("NoSpace", "/var/cache/glowplug"),
    "full-shared-disk": ("NoSpace", "/run/glowplug"),
    "kills-vllm": ("Dropped", "removed"),
}
SMALL_VOLUME = {"full-cache-disk": "glowplug-cache", "full-shared-disk": "glowplug"}


class Started(NamedTuple):
    """A pod as it was once it was Ready."""

    name: str
    pod: dict
    caches: dict
    # The files in Triton's cache, each with the name of the pod that wrote it.
    kernels: dict


def is_ready(pod):
    return any(
        (each["type"], each["status"]) == ("Ready", "True") for each in pod["status"].get("conditions", [])
    )


def shell(cluster, pod, script):
    container = pod["spec"]["containers"][0]["name"]
    return cluster.kubectl("exec", pod["metadata"]["name"], "-c", container, "--", "sh", "-c", script)


def started(cluster, pod):
    def settled():
        caches = cluster.agent_status(pod)["caches"]
        return caches["source"] != "Pending" and caches

    listing = shell(cluster, pod, 'cd "${TRITON_CACHE_DIR:-$HOME/.triton/cache}" && grep -H . *')
    kernels = dict(line.split(":") for line in listing.splitlines())
    return Started(pod["metadata"]["name"], pod, until(settled, "the caches' source"), kernels)


def offer_of(cluster, pod, *, other_than=None):
    def changed():
        offer = cluster.agent_status(pod)["caches"]["offer"]
        return offer != other_than and offer

    return until(changed, f"a new offer from {pod['metadata']['name']}", pause=1)


def next_pod(workload, *earlier, offers=True):
    """Waits for a Ready pod that is none of the `earlier` ones, and for its offer."""
    known = {each.name for each in earlier}

    def found():
        new = (pod for pod in workload.pods() if pod["metadata"]["name"] not in known)
        return next(filter(is_ready, new), None)

    pod = until(found, f"a new pod of {workload.name}", pause=2)
    if offers:
        offer_of(workload.cluster, pod)
    return started(workload.cluster, pod)


def annotation(cluster, name):
    return json.loads(cluster.read(f"{PODS}/{name}")["metadata"]["annotations"][SIBLINGS])


def scale_up_and_learn(workload):
    first = next_pod(workload)
    workload.apply(replicas=2)
    second = next_pod(workload, first)
    for each in (first, second):
        workload.fault(each.pod, "compile")
    for each in (first, second):
        offer_of(workload.cluster, each.pod, other_than=each.caches["offer"])
    workload.apply(replicas=3)
    return workload, first, second, next_pod(workload, first, second)


def roll_out_and_replace(workload):
    first = next_pod(workload)
    workload.apply(args=["--max-num-seqs=8"])
    rolled = next_pod(workload, first)
    until(workload.is_ready, "the rollout", pause=2)
    workload.cluster.kubectl("annotate", "vllmd", workload.name, "glowplug.dev/repair=Replace")
    return first, rolled, next_pod(workload, first, rolled, offers=False)


def change_the_image_and_stop_sharing(workload):
    cluster, image = workload.cluster, workload.spec["image"]
    cluster._call(SCRIPT, "ctr", "images", "tag", "--force", image, f"{image}-other")
    first = next_pod(workload)
    workload.apply(image=f"{image}-other")
    second = next_pod(workload, first)
    workload.apply(cache={"share": False}, replicas=2)
    return workload, first, second, next_pod(workload, first, second, offers=False)


def restart_an_injected_deployment(cluster):
    own_file = "mkdir -p ~/.triton/cache; hostname > ~/.triton/cache/own"
    script = f"{own_file}; exec python /rigs/cluster/stand_in.py acme/m"
    with Injected(cluster, "injected", engines.simulated(), script) as workload:
        first = next_pod(workload)
        cluster.kubectl("rollout", "restart", "deployment/injected")
        return first, next_pod(workload, first, offers=False)


def bare_pod(name, spec, **metadata):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec}


def ready_pod(cluster, name):
    return until(lambda: is_ready(pod := cluster.read(f"{PODS}/{name}")) and pod, f"pod {name}", pause=3)


@pytest.fixture(scope="module")
def takers(cluster):
    """One pod for each fault, and `sound`. They have no label, so the operator leaves their annotation."""
    server = {
        "name": "donor",
        "image": engines.simulated()["image"],
        "command": ["python", "-c", Path(faulty_donor.__file__).read_text()],
        "readinessProbe": {"tcpSocket": {"port": 9480}, "periodSeconds": 1},
    }
    no_agent = {"name": "donor", "image": "localhost/busybox:1", "command": ["sleep", "3600"]}
    cluster.apply(
        bare_pod("donor", {"containers": [server]}), bare_pod("no-agent", {"containers": [no_agent]})
    )
    addresses = {name: ready_pod(cluster, name)["status"]["podIP"] for name in ("donor", "no-agent")}

    def taker(fault):
        deployment, *_ = manifests.render(
            types.parse(resource(fault, engines.simulated())), f"{REPOSITORY}:{TAG}"
        )
        template = deployment["spec"]["template"]
        for volume in template["spec"]["volumes"]:
            if volume["name"] == SMALL_VOLUME.get(fault):
                volume["emptyDir"] = {"medium": "Memory", "sizeLimit": "8Mi"}
        address = addresses["no-agent" if fault == "dead" else "donor"]
        donor = {"pod": "donor", "address": address, "key": fault, "offer": faulty_donor.offer(fault)}
        annotations = template["metadata"]["annotations"] | {SIBLINGS: json.dumps({"donors": [donor]})}
        return bare_pod(fault, template["spec"], annotations=annotations)

    cluster.apply(*map(taker, ["sound", *FAULTS]))
    return lambda fault: started(cluster, ready_pod(cluster, fault))


@pytest.fixture(scope="module")
def results(cluster, takers, workloads):
    scenarios = {
        "grown": scale_up_and_learn,
        "rolled": roll_out_and_replace,
        "apart": change_the_image_and_stop_sharing,
    }
    with ThreadPoolExecutor(len(scenarios) + 1) as pool:
        yield {"injected": pool.submit(restart_an_injected_deployment, cluster)} | {
            name: pool.submit(scenario, workloads(name, engines.simulated() | QUICK))
            for name, scenario in scenarios.items()
        }


def source(each):
    return each.caches["source"], each.caches["reason"], each.caches["donors"]


@pytest.mark.usefixtures("results")
def test_sound_archive_from_the_faulty_donor_is_taken(takers):
    taker = takers("sound")
    assert (source(taker), taker.kernels) == (("Sibling", "", ["donor"]), {"kernel": "donor"})


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_donor_or_full_disk_gives_a_cold_start_and_the_reason(cluster, takers, fault):
    taker, (reason, words) = takers(fault), FAULTS[fault]
    assert source(taker) == ("None", reason, []), taker.caches
    assert words in taker.caches["message"]
    assert taker.kernels == {"kernel": taker.name}
    assert "escaped" not in shell(cluster, taker.pod, "ls /tmp")
    [agent], [engine] = (taker.pod["status"][key] for key in ("initContainerStatuses", "containerStatuses"))
    assert (agent["restartCount"], engine["restartCount"]) == (0, int(fault == "kills-vllm"))


def test_second_pod_of_a_scale_up_starts_from_the_first_ones_caches(results):
    _, first, second, _ = results["grown"].result()
    assert source(first) == ("None", "NoDonor", [])
    assert (source(second), second.kernels) == (("Sibling", "", [first.name]), {"kernel": first.name})


def test_what_two_siblings_compiled_late_both_reaches_the_next_pod(results):
    _, first, second, third = results["grown"].result()
    late = [pod for name, pod in third.kernels.items() if name.startswith("late-")]
    assert sorted(late) == sorted([first.name, second.name])
    assert source(third) == ("Sibling", "", [second.name, first.name])


def test_only_a_pod_that_was_given_the_donors_key_can_fetch(cluster, results):
    _, first, second, _ = results["grown"].result()
    url = f"http://{first.pod['status']['podIP']}:9480/caches/{first.caches['offer']['base']['digest']}"

    def answer(*options):
        return cluster.run("curl", "-s", "-m", "30", "-o", "/dev/null", "-w", "%{http_code}", *options, url)

    stranger = results["apart"].result()[-1]
    keys = [annotation(cluster, each.name)["key"] for each in (first, second, stranger)]
    assert [answer("--oauth2-bearer", key) for key in keys] == ["200", "401", "401"]
    assert answer() == "401"


def test_settled_pods_keep_only_their_own_keys_and_no_key_is_shown(cluster, results):
    workload, *pods = results["grown"].result()
    until(lambda: not any(annotation(cluster, each.name)["donors"] for each in pods), "the donors to go")
    shown = workload.public_text()
    for each in pods:
        url = f"http://{each.pod['status']['podIP']}:9480"
        shown += cluster.run("curl", "-sSf", "-m", "30", f"{url}/status", f"{url}/metrics")
    assert not [each.name for each in pods if annotation(cluster, each.name)["key"] in shown]


def test_caches_outlive_their_first_pod_through_a_rollout_and_a_replace(results):
    first, rolled, replacement = results["rolled"].result()
    assert (source(rolled), source(replacement)) == tuple(
        ("Sibling", "", [it.name]) for it in (first, rolled)
    )
    assert rolled.kernels == replacement.kernels == {"kernel": first.name}


def test_pod_with_another_image_takes_nothing(results):
    _, _, other, _ = results["apart"].result()
    assert (source(other), other.kernels) == (("None", "NoDonor", []), {"kernel": other.name})


def test_share_false_restarts_no_pod_and_then_none_gives_or_takes(cluster, results):
    workload, _, running, added = results["apart"].result()
    assert (source(added), added.kernels) == (("None", "Off", []), {"kernel": added.name})
    assert {pod["metadata"]["name"] for pod in workload.pods()} == {running.name, added.name}
    until(lambda: cluster.agent_status(running.pod)["caches"]["offer"] is None, "the offer to go")


def test_injected_pod_takes_its_predecessors_caches_and_keeps_the_file_that_it_had(results):
    first, second = results["injected"].result()
    assert source(second) == ("Sibling", "", [first.name])
    assert second.kernels == {"kernel": first.name, "own": second.name}
