"""Requests and the cache, against a server that gives scripted responses."""

import asyncio
import json

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from glowplug_operator.api import names
from glowplug_operator.api.conditions import Event
from glowplug_operator.kube.cache import INJECTED, Cache, Owner
from glowplug_operator.kube.client import ATTEMPTS, MAX_IN_FLIGHT, ClusterError, Connection, load_credentials
from glowplug_operator.kube.cluster import Cluster
from tests.unit.operator.fleet import at


def thing(version, name="a", owner="m", **fields):
    labels = {names.NAME_LABEL: owner} if owner else {}
    metadata = {"namespace": "ns", "name": name, "resourceVersion": str(version), "labels": labels}
    return {"metadata": metadata, **fields}


def listing(*items, more=""):
    return {"apiVersion": "v1", "kind": "PodList", "items": items, "metadata": {"continue": more}}


def throttled(text="Too many requests, please try again later."):
    return web.Response(status=429, headers={"Retry-After": "0"}, text=text)


class Api:
    def __init__(self, kubeconfig):
        self.kubeconfig, self.answers, self.asked, self.bodies = kubeconfig, [], [], []
        self.cache = Cache()

    async def handle(self, request):
        self.asked.append(request)
        self.bodies.append(await request.text())
        answer = self.answers.pop(0)
        answer = await answer() if asyncio.iscoroutinefunction(answer) else answer
        return web.json_response(answer) if type(answer) is dict else answer

    def give_token(self, token, server=None):
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server or self.url}}],
            "users": [{"name": "u", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def versions(self, owner="m"):
        return [int(pod["metadata"]["resourceVersion"]) for pod in self.cache.pods(Owner("ns", owner))]


@pytest.fixture
async def api(tmp_path, monkeypatch):
    api, app = Api(tmp_path / "kubeconfig"), web.Application()
    app.router.add_route("*", "/{path:.*}", api.handle)
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    async with TestServer(app, host="127.0.0.1") as server:
        api.url = f"http://127.0.0.1:{server.port}"
        api.give_token("first")
        api.connection = await Connection.open()
        assert api.connection.settings.host == api.url
        api.cluster = Cluster(api.connection, api.cache)
        yield api
        await api.connection.close()


async def test_throttled_request_is_sent_again_a_bounded_number_of_times(api):
    api.answers = [throttled(), throttled(), thing(1)]
    assert await api.cluster.patch("Pod", "ns", "a", {}) == thing(1)
    api.answers = [throttled() for _ in range(ATTEMPTS)]
    with pytest.raises(ClusterError, match="HTTP 429"):
        await api.cluster.patch("Pod", "ns", "a", {})
    assert api.answers == []


async def test_eviction_that_a_pdb_forbids_is_not_taken_for_throttling(api):
    refusal = {"message": "Cannot evict", "details": {"causes": [{"reason": "DisruptionBudget"}]}}
    api.answers = [throttled(json.dumps(refusal))]
    with pytest.raises(ClusterError, match="Cannot evict") as caught:
        await api.cluster.try_eviction("ns", "a", "uid")
    assert caught.value.code == 429


@pytest.mark.parametrize(("server", "sent"), [(None, "second"), ("http://127.0.0.1:1", "first")])
async def test_refused_token_is_read_again_unless_it_is_now_another_clusters(api, server, sent):
    api.give_token("second", server)
    api.answers = [web.json_response({}, status=401), listing()]
    assert await api.cluster.find("Pod", "ns") == []
    assert [request.headers["Authorization"] for request in api.asked] == ["Bearer first", f"Bearer {sent}"]


async def test_write_that_waited_while_the_lease_ran_out_is_never_sent(api):
    full, release = asyncio.Barrier(MAX_IN_FLIGHT + 1), asyncio.Event()

    async def slow():
        await full.wait()
        await release.wait()
        return listing()

    api.answers = [slow] * MAX_IN_FLIGHT + [{"kind": "Lease"}]
    reads = asyncio.gather(*(api.cluster.find("Pod", "ns") for _ in range(MAX_IN_FLIGHT)))
    await full.wait()
    write = asyncio.create_task(api.cluster.patch("Pod", "ns", "a", {}))
    assert await api.connection.call_at_once("GET", "/lease") == {"kind": "Lease"}
    api.connection.may_write = lambda: False
    release.set()
    await reads
    with pytest.raises(ClusterError, match="no longer holds the Lease"):
        await write
    assert {request.method for request in api.asked} == {"GET"}


async def test_own_write_is_read_back_at_once_and_an_older_event_does_not_undo_it(api):
    api.answers = [thing(10)]
    await api.cluster.patch("Pod", "ns", "a", {})
    assert api.cache.put("Pod", thing(9)) == set()
    assert await api.cluster.pods("ns", "m") == [await api.cluster.get("Pod", "ns", "a")] == [thing(10)]
    assert len(api.asked) == 1


async def test_slow_answer_to_a_write_does_not_bring_back_what_was_deleted(api):
    api.cache.put("Pod", thing(11), deleted=True)
    api.answers = [thing(10)]
    await api.cluster.patch("Pod", "ns", "a", {})
    assert api.versions() == []


async def test_object_without_our_label_is_still_found(api):
    foreign = thing(1, "m", owner=None)
    api.answers = [foreign, web.json_response({}, status=404)]
    assert await api.cluster.get("Service", "ns", "m") == foreign
    assert await api.cluster.get("Service", "ns", "m") is None


async def test_list_drops_what_was_deleted_and_keeps_what_came_while_it_was_read(api):
    for pod in (thing(1, "a"), thing(2, "deleted", owner="emptied"), thing(90, "restored")):
        api.cache.put("Pod", pod)

    async def second_page():
        api.cache.put("Pod", thing(21, "new"))
        api.cache.put("Pod", thing(22, "late"), deleted=True)
        return listing(thing(4, "late"), thing(3, "restored"))

    api.answers, told = [listing(thing(1, "a"), more="next"), second_page], []
    await api.cluster.refresh("Pod", None, told.append)
    assert (api.versions(), api.versions("emptied")) == ([1, 21, 3], [])
    assert told == [Owner("ns", "m"), Owner("ns", "emptied")]
    assert dict(api.asked[1].query) == {"limit": "200", "labelSelector": names.NAME_LABEL, "continue": "next"}


def test_pod_that_is_relabelled_reconciles_both_owners():
    cache = Cache()
    cache.put("Pod", thing(1))
    assert cache.put("Pod", thing(2, owner="other")) == {Owner("ns", "m"), Owner("ns", "other")}
    assert [len(cache.pods(Owner("ns", name))) for name in ("m", "other")] == [0, 1]


def test_injected_pod_is_kept_apart_from_a_resource_of_its_workloads_name():
    cache, pod, workload = Cache(), thing(1, owner=None), Owner("ns", "m", is_injected=True)
    pod["metadata"]["labels"][names.WORKLOAD_LABEL] = "m"
    assert cache.put(INJECTED, pod) == {workload}
    assert (cache.pods(workload), cache.pods(Owner("ns", "m"))) == ([pod], [])
    cache.put(INJECTED, pod, deleted=True)
    assert not cache.holds(workload)


async def test_applied_text_reads_the_same_as_yaml(api):
    manifest = thing(1, kind="Service", spec={"text": "\U0001f600 é \\ud83d \x7f \x85 \u2028 \x1b\n\t#: 'x"})
    api.answers = [manifest]
    await api.cluster.apply(manifest)
    assert yaml.safe_load(api.bodies[0]) == manifest


async def test_event_is_one_bounded_line(api):
    api.answers = [{}]
    event = Event(reason="R", message="a\nb" + "é" * 5000, warning=True)
    await api.cluster.post_event({"namespace": "ns", "name": "m", "uid": "u"}, event, at(0))
    message = json.loads(api.bodies[0])["message"]
    assert message.startswith("a bé")
    assert len(message.encode()) <= 1024


async def test_of_several_kubeconfigs_the_first_names_the_cluster_as_in_kubectl(api, tmp_path, monkeypatch):
    other = api.kubeconfig.read_text().replace('"c"', '"other"').replace(api.url, "http://127.0.0.1:1")
    (tmp_path / "other").write_text(other)
    monkeypatch.setenv("KUBECONFIG", f"{api.kubeconfig}:{tmp_path / 'other'}")
    assert (await load_credentials()).host == api.url
