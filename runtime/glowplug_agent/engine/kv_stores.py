"""Keeps built-in requests out of external KV stores, where nobody could use their salted blocks."""

import re
from collections.abc import Collection
from typing import Any

from glowplug_agent.engine.plugin_reports import Connector

# The first is read by the offloading and Mooncake Store connectors, and the second by LMCache.
OPT_OUT = {"max_offload_tokens": 0, "lmcache.skip_save": True}
_OBEYS = re.compile(r"OffloadingConnector|MooncakeStoreConnector|LMCache\w*")
_METRICS = {
    "vllm:kv_offload_": "OffloadingConnector",
    "vllm:mooncake_store_": "MooncakeStoreConnector",
    "lmcache:": "LMCacheConnectorV1",
}


def _is_misled(connector: Connector) -> bool:
    """Whether it takes a request with any `kv_transfer_params` for one from a router.

    Bidirectional NIXL then holds the request's blocks for minutes, and a MoRIIO producer keeps its id.
    """
    return connector.bidirectional or connector.name == "MoRIIOConnector"


def opt_out(connectors: Collection[Connector]) -> dict[str, Any]:
    """The `kv_transfer_params` for built-in requests. It is empty unless they help and do no harm.

    An engine with no connector would log a warning for each request.
    """
    helps = any(_OBEYS.fullmatch(connector.name) for connector in connectors)
    return OPT_OUT if helps and not any(map(_is_misled, connectors)) else {}


def connectors_in(metrics: str) -> list[Connector]:
    """The stores that show on vLLM's `/metrics` page, for when no plugin reports them."""
    # The Rust front end, whose page ends so, declares every connector's metrics. There only a sample tells.
    start = "\n" if metrics.rstrip().endswith("# EOF") else "# TYPE "
    return [Connector(name=name) for prefix, name in _METRICS.items() if start + prefix in metrics]
