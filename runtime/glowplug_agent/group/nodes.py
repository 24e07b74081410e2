"""Where the agents of a group listen, and which of them this one is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from yarl import URL

from glowplug_agent.api import flags, names
from glowplug_agent.api.errors import InputError


@dataclass(frozen=True)
class Group:
    """`agents` are the base URLs of all its agents, the leader's first. `node` is this one's index."""

    agents: tuple[URL, ...]
    node: int

    def host(self, node: int) -> str:
        return self.agents[node].host or ""


def _url(address: str, port: int) -> URL:
    try:
        url = URL(f"http://{address.strip()}")
        if (
            url.host
            and url.path_qs == "/"
            and url.explicit_port != 0
            and not url.user
            and " " not in url.host
        ):
            return url.with_port(url.explicit_port or port)
    except ValueError:
        pass
    raise InputError(
        f"--group: {address[:80]!r} is no address. Write HOST or HOST:PORT for each node, with commas "
        "between them, and an IPv6 address in brackets."
    )


def _of_leader_worker_set(env: Mapping[str, str]) -> tuple[list[str], int]:
    """Worker I of the leader NAME.REST has the DNS name NAME-I.REST."""
    try:
        name, _, rest = env[names.LWS_LEADER_ENV].partition(".")
        size, node = int(env[names.LWS_SIZE_ENV]), int(env[names.LWS_INDEX_ENV])
    except (KeyError, ValueError):
        raise InputError(
            f"The group is {names.LWS_GROUP}, but {names.LWS_LEADER_ENV}, {names.LWS_SIZE_ENV} or "
            f"{names.LWS_INDEX_ENV} is missing. Run this in a pod of LeaderWorkerSet 0.6 or later."
        ) from None
    return [f"{name}.{rest}", *(f"{name}-{index}.{rest}" for index in range(1, size))], node


def rank_in(command: Sequence[str]) -> int | None:
    """Returns the `--node-rank` of vLLM's command, or None if it cannot be told."""
    words = " ".join(command).split()
    rank = flags.setting(words, "--node-rank", "--node-r", "-r")
    if rank is None:
        return None if flags.is_headless(words) else 0
    return int(rank) if rank.isdecimal() else None


def find(given: str | None, node: int | None, port: int, env: Mapping[str, str]) -> Group | None:
    """Reads the value of `--group`. Returns None for no group, or one of a single node."""
    if not given:
        return None
    addresses, node = _of_leader_worker_set(env) if given == names.LWS_GROUP else (given.split(","), node)
    agents = tuple(_url(address, port) for address in addresses)
    if len(set(agents)) < len(agents):
        raise InputError("--group: names an agent twice. Give agents on one host a port each, as HOST:PORT.")
    if node is None:
        raise InputError(
            "--group: the command does not say which node this is. Give --node-rank before `--`."
        )
    if not 0 <= node < len(agents):
        raise InputError(f"--group: has {len(agents)} addresses, and this is node {node}. List every node.")
    return Group(agents, node) if len(agents) > 1 else None
