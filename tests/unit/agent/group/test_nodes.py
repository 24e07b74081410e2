import pytest

from glowplug_agent.api.errors import InputError
from glowplug_agent.group import nodes

LWS = {"LWS_LEADER_ADDRESS": "m-0.m-0.ns", "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": "2"}


def test_a_leader_worker_set_names_every_node():
    group = nodes.find("LeaderWorkerSet", None, 9480, LWS)
    assert [str(url) for url in group.agents] == [f"http://m-0{end}.m-0.ns:9480" for end in ("", "-1", "-2")]
    assert group.node == 2


def test_a_list_may_have_spaces_ports_and_ipv6():
    group = nodes.find("a, b:80,[fd00::1]", 1, 9480, {})
    assert [(url.host, url.port) for url in group.agents] == [("a", 9480), ("b", 80), ("fd00::1", 9480)]


@pytest.mark.parametrize("given", [None, "", "a", "LeaderWorkerSet"])
def test_one_node_is_no_group(given):
    assert nodes.find(given, 0, 9480, LWS | {"LWS_GROUP_SIZE": "1", "LWS_WORKER_INDEX": "0"}) is None


@pytest.mark.parametrize(
    ("given", "node", "message"),
    [
        ("a,", 0, "'' is no address"),
        ("a,http://b", 0, "is no address"),
        ("a b", 0, "is no address"),
        ("a,b:99999", 0, "is no address"),
        ("a,fd00::1", 0, "IPv6 address in brackets"),
        ("a,a", 0, "names an agent twice"),
        ("a,b", 2, "has 2 addresses, and this is node 2"),
        ("a,b", None, "Give --node-rank"),
        ("LeaderWorkerSet", 0, "LWS_LEADER_ADDRESS"),
    ],
)
def test_a_wrong_group_is_refused_with_the_remedy(given, node, message):
    with pytest.raises(InputError, match=message):
        nodes.find(given, node, 9480, {})


@pytest.mark.parametrize(
    ("flags", "rank"),
    [("", 0), ("--node-rank 2", 2), ("--node_rank=1", 1), ("-r 3", 3), ("--headless", None), ("-r $R", None)],
)
def test_the_rank_comes_from_vllms_command(flags, rank):
    assert nodes.rank_in(["sh", "-c", f"vllm serve m {flags}"]) == rank
